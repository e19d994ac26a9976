//! ggml's buffer types and buffers: a device's memory.

use std::ptr::NonNull;

use crate::runtime::failure;
use crate::{Result, owned, sys};

/// A kind of memory that tensors can lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferType(sys::ggml_backend_buffer_type_t);

// SAFETY: a buffer type is immutable once it is complete, and its queries may come from any thread.
unsafe impl Send for BufferType {}
// SAFETY: as above.
unsafe impl Sync for BufferType {}

impl BufferType {
    /// # Safety
    /// `raw` is a complete buffer type that outlives every use of the handle.
    pub unsafe fn from_raw(raw: sys::ggml_backend_buffer_type_t) -> Self {
        Self(raw)
    }

    /// A type of berth's own, which is never freed. `owner` makes the device that it belongs to.
    ///
    /// # Safety
    /// `functions` keep to ggml-backend-impl.h, and `owner` calls none of them.
    pub unsafe fn custom(
        functions: sys::ggml_backend_buffer_type_i,
        owner: impl FnOnce(Self) -> sys::ggml_backend_dev_t,
    ) -> Self {
        let raw = Box::into_raw(Box::new(sys::ggml_backend_buffer_type {
            iface: functions,
            ..Default::default()
        }));
        // SAFETY: the type is our own, and complete after this write.
        unsafe { (*raw).device = owner(Self(raw)) };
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
        let raw = unsafe { sys::ggml_backend_buft_alloc_buffer(self.0, bytes) };
        let refused = || {
            failure(format!(
                "cannot allocate {bytes} bytes of {} memory",
                self.name()
            ))
        };
        NonNull::new(raw).map(Buffer).ok_or_else(refused)
    }
}

/// Memory on a device, freed on drop.
#[derive(Debug)]
pub struct Buffer(NonNull<sys::ggml_backend_buffer>);

// SAFETY: no back end ties its memory to the thread that allocated it.
unsafe impl Send for Buffer {}

impl Buffer {
    pub fn raw(&self) -> sys::ggml_backend_buffer_t {
        self.0.as_ptr()
    }

    pub fn size(&self) -> usize {
        // SAFETY: the buffer is live.
        unsafe { sys::ggml_backend_buffer_get_size(self.raw()) }
    }

    pub fn address(&self) -> usize {
        // SAFETY: the buffer is live.
        unsafe { sys::ggml_backend_buffer_get_base(self.raw()) as usize }
    }

    pub fn buffer_type(&self) -> BufferType {
        // SAFETY: the buffer is live, and its type outlives it.
        unsafe { BufferType::from_raw(sys::ggml_backend_buffer_get_type(self.raw())) }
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
