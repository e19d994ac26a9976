//! A ggml back end: one queue of work on a device.

use std::ops::Deref;
use std::sync::{Mutex, PoisonError};

use crate::runtime::failure;
use crate::{Device, Result, Tensor, sys};

/// Runs its work in order. ggml lets one thread at a time use it.
#[derive(Debug)]
pub struct Backend(Mutex<sys::ggml_backend_t>);

// SAFETY: no back end is tied to the thread that made it, and the lock lets one in at a time.
unsafe impl Send for Backend {}
// SAFETY: as above.
unsafe impl Sync for Backend {}

impl Backend {
    /// `threads` matters only on the CPU.
    pub fn new(device: Device, threads: u32) -> Result<Self> {
        // SAFETY: the device is live, and so is a back end that it gives.
        unsafe {
            let backend = sys::ggml_backend_dev_init(device.raw(), std::ptr::null());
            if backend.is_null() {
                return Err(failure(format_args!("cannot start {}", device.name())));
            }
            sys::berth_set_threads(backend, threads as i32);
            Ok(Self(Mutex::new(backend)))
        }
    }

    /// The pointer is for use while the guard lives.
    pub fn lock(&self) -> impl Deref<Target = sys::ggml_backend_t> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a copy of `bytes` to `offset` within `tensor`.
    ///
    /// # Safety
    /// The tensor lies on this device, and the bytes stay as they are until [`Self::synchronize`].
    pub unsafe fn write_async(&self, tensor: Tensor, offset: usize, bytes: &[u8]) {
        let (from, size) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the caller's promise; ggml checks the bounds.
        unsafe {
            sys::ggml_backend_tensor_set_async(*self.lock(), tensor.raw(), from, offset, size)
        }
    }

    /// Queues a copy of the start of `tensor` to `to`.
    ///
    /// # Safety
    /// The tensor lies on this device, and `to` stays valid and untouched until the copy has ended.
    pub unsafe fn read_async(&self, tensor: Tensor, to: *mut [u8]) {
        // SAFETY: the caller's promise; ggml checks the bounds.
        unsafe {
            sys::ggml_backend_tensor_get_async(*self.lock(), tensor.raw(), to.cast(), 0, to.len())
        }
    }

    /// Waits until all queued work is done.
    pub fn synchronize(&self) {
        // SAFETY: the back end is live.
        unsafe { sys::ggml_backend_synchronize(*self.lock()) }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        // SAFETY: we own the back end.
        unsafe { sys::ggml_backend_free(*self.lock()) }
    }
}
