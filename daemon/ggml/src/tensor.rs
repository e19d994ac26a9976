//! A handle to a tensor in a graph.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr::NonNull;

use crate::{BufferType, sys};

/// Does not keep its tensor alive. Only unsafe code makes one, and answers for how long it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor(NonNull<sys::ggml_tensor>);

// SAFETY: a description changes only before it is shared: as it is made, and as it gets its memory.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// # Safety
    /// `raw` is null, or a tensor that, with its memory, outlives every use of the handle.
    pub unsafe fn from_raw(raw: *const sys::ggml_tensor) -> Option<Self> {
        NonNull::new(raw.cast_mut()).map(Self)
    }

    pub fn raw(self) -> *mut sys::ggml_tensor {
        self.0.as_ptr()
    }

    /// A copy of its description, since the engine changes those in place.
    pub fn info(self) -> sys::ggml_tensor {
        // SAFETY: the tensor is live.
        unsafe { *self.raw() }
    }

    pub fn op(self) -> sys::ggml_op {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).op }
    }

    pub fn kind(self) -> sys::ggml_type {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).type_ }
    }

    /// Whether this node of a graph has values, and is on the branch that the step takes.
    pub fn is_computed(self) -> bool {
        self.bytes() > 0 && self.info().flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 != 0
    }

    pub fn source(self, index: usize) -> Option<Self> {
        // SAFETY: the tensor is live, and its sources live at least as long.
        unsafe { Self::from_raw((*self.raw()).src[index]) }
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        (0..sys::GGML_MAX_SRC as usize).filter_map(move |index| self.source(index))
    }

    pub fn size(self, dimension: usize) -> usize {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).ne[dimension] as usize }
    }

    /// In bytes.
    pub fn stride(self, dimension: usize) -> usize {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).nb[dimension] }
    }

    /// From its first byte to its last, gaps included.
    pub fn bytes(self) -> usize {
        // SAFETY: the tensor is live.
        unsafe { sys::ggml_nbytes(self.raw()) }
    }

    pub fn is_contiguous(self) -> bool {
        // SAFETY: the tensor is live.
        unsafe { sys::ggml_is_contiguous(self.raw()) }
    }

    pub fn is_dense_f32(self) -> bool {
        self.kind() == sys::GGML_TYPE_F32 && self.is_contiguous()
    }

    pub fn address(self) -> usize {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).data as usize }
    }

    pub fn addresses(self) -> Range<usize> {
        self.address()..self.address() + self.bytes()
    }

    /// Whether it has memory on the host, in the plain layout.
    pub fn is_on_host(self) -> bool {
        // SAFETY: a tensor's buffer is null or live.
        !self.buffer().is_null() && unsafe { sys::ggml_backend_buffer_is_host(self.buffer()) }
    }

    pub fn is_weight(self) -> bool {
        // SAFETY: a tensor's buffer is null or live.
        let buffer = unsafe { self.buffer().as_ref() };
        buffer.is_some_and(|buffer| buffer.usage == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
    }

    pub fn buffer(self) -> sys::ggml_backend_buffer_t {
        // SAFETY: the tensor is live, and so is what it views.
        unsafe { (*Self::from_raw((*self.raw()).view_src).unwrap_or(self).raw()).buffer }
    }

    pub fn name(&self) -> &str {
        // SAFETY: the tensor is live, and its name is a C string that is set once.
        unsafe { CStr::from_ptr(sys::ggml_get_name(self.raw())) }
            .to_str()
            .unwrap_or_default()
    }

    pub fn operation_name(self) -> String {
        // SAFETY: the tensor is live, and ggml returns a static C string.
        unsafe { crate::owned(sys::ggml_op_desc(self.raw())) }
    }

    /// Whether running it does nothing.
    pub fn is_view(self) -> bool {
        use sys::*;
        matches!(
            self.op(),
            GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE
        )
    }

    /// # Safety
    /// It lies in host memory, which outlives the result and is not written meanwhile.
    pub unsafe fn host_bytes<'m>(self) -> &'m [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.address() as *const u8, self.bytes()) }
    }

    /// # Safety
    /// It lies in host memory, which outlives the result and is not otherwise used meanwhile.
    pub unsafe fn host_bytes_mut<'m>(self) -> &'m mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address() as *mut u8, self.bytes()) }
    }

    /// Copies from its memory, on any device, and waits.
    pub fn read(self, to: &mut [u8]) {
        // SAFETY: the tensor has memory, and ggml checks the bounds.
        unsafe { sys::ggml_backend_tensor_get(self.raw(), to.as_mut_ptr().cast(), 0, to.len()) }
    }

    /// Copies to its memory, on any device, and waits. Any thread may call this.
    pub fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: the tensor has memory, and ggml checks the bounds.
        unsafe {
            sys::ggml_backend_tensor_set(self.raw(), bytes.as_ptr().cast(), offset, bytes.len())
        }
    }

    /// The bytes that it takes in a buffer of this type, with the padding that kernels read into.
    pub fn alloc_size(self, buffer_type: BufferType) -> usize {
        // SAFETY: both are live.
        let bytes = unsafe { sys::ggml_backend_buft_get_alloc_size(buffer_type.raw(), self.raw()) };
        bytes.next_multiple_of(buffer_type.alignment())
    }

    /// # Safety
    /// The tensor has no memory yet, and `address` lies in `buffer`, which outlives its use.
    pub unsafe fn place(self, buffer: sys::ggml_backend_buffer_t, address: usize) {
        // SAFETY: the caller's promise; ggml checks the bounds.
        let status =
            unsafe { sys::ggml_backend_tensor_alloc(buffer, self.raw(), address as *mut _) };
        assert_eq!(
            status,
            sys::GGML_STATUS_SUCCESS,
            "the device refused a tensor"
        );
    }

    /// The nodes of a graph, in order.
    ///
    /// # Safety
    /// The graph and its tensors outlive every use of the handles.
    pub unsafe fn nodes(graph: *mut sys::ggml_cgraph) -> Vec<Self> {
        // SAFETY: the caller's promise; each index is in range.
        unsafe {
            (0..(*graph).n_nodes)
                .filter_map(|index| Self::from_raw(sys::ggml_graph_node(graph, index)))
                .collect()
        }
    }
}
