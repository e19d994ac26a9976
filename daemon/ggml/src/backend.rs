//! A device's memory and its queue of work.

use std::ffi::c_int;
use std::ptr::NonNull;

use crate::runtime::failure;
use crate::{Device, Result, owned, sys};

/// A kind of memory that tensors can lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferType(sys::ggml_backend_buffer_type_t);

impl BufferType {
    /// # Safety
    /// `raw` is a complete buffer type that outlives every use of the handle.
    pub unsafe fn from_raw(raw: sys::ggml_backend_buffer_type_t) -> Self {
        Self(raw)
    }

    pub fn raw(self) -> sys::ggml_backend_buffer_type_t {
        self.0
    }

    pub fn name(self) -> String {
        // SAFETY: the type is live and returns a C string.
        unsafe { owned(sys::ggml_backend_buft_name(self.0)) }
    }

    /// Host memory in which tensors keep the file's layout, unlike that for repacked ones.
    pub fn is_plain_host_memory(self) -> bool {
        // SAFETY: the type is live.
        unsafe { sys::ggml_backend_buft_is_host(self.0) }
    }

    pub fn alignment(self) -> usize {
        // SAFETY: the type is live.
        unsafe { sys::ggml_backend_buft_get_alignment(self.0) }
    }

    /// The largest single buffer.
    pub fn max_size(self) -> usize {
        // SAFETY: the type is live.
        unsafe { sys::ggml_backend_buft_get_max_size(self.0) }
    }

    pub fn allocate(self, bytes: usize) -> Result<Buffer> {
        // SAFETY: the type is live, and the new buffer is ours alone.
        unsafe { Buffer::from_raw(sys::ggml_backend_buft_alloc_buffer(self.0, bytes)) }.ok_or_else(
            || {
                failure(format_args!(
                    "cannot allocate {bytes} bytes of {} memory",
                    self.name()
                ))
            },
        )
    }
}

/// Memory on a device, freed on drop.
#[derive(Debug)]
pub struct Buffer(NonNull<sys::ggml_backend_buffer>);

impl Buffer {
    /// # Safety
    /// `raw` is null, or a buffer that nothing else frees.
    pub unsafe fn from_raw(raw: sys::ggml_backend_buffer_t) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    pub fn raw(&self) -> sys::ggml_backend_buffer_t {
        self.0.as_ptr()
    }

    pub fn size(&self) -> usize {
        // SAFETY: the buffer is live.
        unsafe { sys::ggml_backend_buffer_get_size(self.raw()) }
    }

    pub fn zero(&self) {
        // SAFETY: the buffer is live.
        unsafe { sys::ggml_backend_buffer_clear(self.raw(), 0) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: we own the buffer.
        unsafe { sys::ggml_backend_buffer_free(self.raw()) }
    }
}

/// A queue of work on a device, run in order.
#[derive(Debug)]
pub struct Backend(NonNull<sys::ggml_backend>);

impl Backend {
    /// `threads` matters only on the CPU.
    pub fn new(device: Device, threads: u32) -> Result<Self> {
        // SAFETY: the device is live, and the function that is looked up has this signature in
        // ggml-backend.h.
        unsafe {
            let backend = NonNull::new(sys::ggml_backend_dev_init(device.raw(), std::ptr::null()))
                .ok_or_else(|| failure(format_args!("cannot start {}", device.name())))?;
            let registry = sys::ggml_backend_dev_backend_reg(device.raw());
            let set_threads: Option<unsafe extern "C" fn(sys::ggml_backend_t, c_int)> =
                std::mem::transmute(sys::ggml_backend_reg_get_proc_address(
                    registry,
                    c"ggml_backend_set_n_threads".as_ptr(),
                ));
            if let Some(set_threads) = set_threads {
                set_threads(backend.as_ptr(), threads as c_int);
            }
            Ok(Self(backend))
        }
    }

    pub fn raw(&self) -> sys::ggml_backend_t {
        self.0.as_ptr()
    }

    /// Waits until all queued work is done.
    pub fn synchronize(&self) {
        // SAFETY: the back end is live.
        unsafe { sys::ggml_backend_synchronize(self.raw()) }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        // SAFETY: we own the back end.
        unsafe { sys::ggml_backend_free(self.raw()) }
    }
}
