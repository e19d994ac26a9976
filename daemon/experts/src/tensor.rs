//! A handle to a tensor, and the arena in which the executor makes its own.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr::NonNull;

use berth_ggml::sys;

/// Does not keep its tensor alive. Handles stay inside this crate, where each is stored beside
/// its [`Arena`], or belongs to the model or to a graph that the engine is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tensor(NonNull<sys::ggml_tensor>);

// SAFETY: another thread gets only tensors of banks, whose descriptions no longer change.
unsafe impl Send for Tensor {}

impl Tensor {
    /// # Safety
    /// `raw` is null, or a tensor that outlives every use of the handle.
    pub(crate) unsafe fn from_raw(raw: *const sys::ggml_tensor) -> Option<Self> {
        NonNull::new(raw.cast_mut()).map(Self)
    }

    pub(crate) fn raw(self) -> *mut sys::ggml_tensor {
        self.0.as_ptr()
    }

    /// A copy of its description, since the engine changes those in place.
    pub(crate) fn info(self) -> sys::ggml_tensor {
        // SAFETY: the tensor is live.
        unsafe { *self.raw() }
    }

    pub(crate) fn op(self) -> sys::ggml_op {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).op }
    }

    pub(crate) fn kind(self) -> sys::ggml_type {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).type_ }
    }

    /// Whether this node of a graph has values, and is on the branch that the step takes.
    pub(crate) fn is_wanted(self) -> bool {
        self.bytes() > 0 && self.info().flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 != 0
    }

    pub(crate) fn source(self, index: usize) -> Option<Self> {
        // SAFETY: the tensor is live, and its sources live at least as long.
        unsafe { Self::from_raw((*self.raw()).src[index]) }
    }

    pub(crate) fn sources(self) -> impl Iterator<Item = Self> {
        (0..sys::GGML_MAX_SRC as usize).filter_map(move |index| self.source(index))
    }

    pub(crate) fn size(self, dimension: usize) -> usize {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).ne[dimension] as usize }
    }

    /// In bytes.
    pub(crate) fn stride(self, dimension: usize) -> usize {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).nb[dimension] }
    }

    /// From its first byte to its last, gaps included.
    pub(crate) fn bytes(self) -> usize {
        // SAFETY: the tensor is live.
        unsafe { sys::ggml_nbytes(self.raw()) }
    }

    pub(crate) fn is_contiguous(self) -> bool {
        // SAFETY: the tensor is live.
        unsafe { sys::ggml_is_contiguous(self.raw()) }
    }

    pub(crate) fn is_dense_f32(self) -> bool {
        self.kind() == sys::GGML_TYPE_F32 && self.is_contiguous()
    }

    pub(crate) fn address(self) -> usize {
        // SAFETY: the tensor is live.
        unsafe { (*self.raw()).data as usize }
    }

    pub(crate) fn addresses(self) -> Range<usize> {
        self.address()..self.address() + self.bytes()
    }

    /// Whether it has memory on the host, in the plain layout.
    pub(crate) fn is_on_host(self) -> bool {
        // SAFETY: a tensor's buffer is null or live.
        !self.buffer().is_null() && unsafe { sys::ggml_backend_buffer_is_host(self.buffer()) }
    }

    pub(crate) fn is_weight(self) -> bool {
        // SAFETY: a tensor's buffer is null or live.
        let buffer = unsafe { self.buffer().as_ref() };
        buffer.is_some_and(|buffer| buffer.usage == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
    }

    pub(crate) fn buffer(self) -> sys::ggml_backend_buffer_t {
        // SAFETY: the tensor is live, and so is what it views.
        unsafe {
            (*(*self.raw())
                .view_src
                .as_ref()
                .map_or(self.raw().cast_const(), std::ptr::from_ref))
            .buffer
        }
    }

    pub(crate) fn name(&self) -> &str {
        // SAFETY: the tensor is live, and its name is a C string that is set once.
        unsafe { CStr::from_ptr(sys::ggml_get_name(self.raw())) }
            .to_str()
            .unwrap_or_default()
    }

    pub(crate) fn operation_name(self) -> String {
        // SAFETY: the tensor is live, and ggml returns a static C string.
        unsafe { CStr::from_ptr(sys::ggml_op_desc(self.raw())) }
            .to_string_lossy()
            .into_owned()
    }

    /// Whether running it does nothing.
    pub(crate) fn is_view(self) -> bool {
        use sys::{
            GGML_OP_NONE, GGML_OP_PERMUTE, GGML_OP_RESHAPE, GGML_OP_TRANSPOSE, GGML_OP_VIEW,
        };
        matches!(
            self.op(),
            GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE
        )
    }

    /// # Safety
    /// It lies in host memory, which outlives the result and is not written meanwhile.
    pub(crate) unsafe fn host_bytes<'m>(self) -> &'m [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.address() as *const u8, self.bytes()) }
    }

    /// # Safety
    /// It lies in host memory, which outlives the result and is not otherwise used meanwhile.
    pub(crate) unsafe fn host_bytes_mut<'m>(self) -> &'m mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address() as *mut u8, self.bytes()) }
    }

    /// Copies from its memory, on any device, and waits.
    pub(crate) fn read(self, to: &mut [u8]) {
        // SAFETY: the tensor has memory, and ggml checks the bounds.
        unsafe { sys::ggml_backend_tensor_get(self.raw(), to.as_mut_ptr().cast(), 0, to.len()) }
    }

    /// Copies to its memory, on any device, and waits. Any thread may call this.
    pub(crate) fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: the tensor has memory, and ggml checks the bounds.
        unsafe {
            sys::ggml_backend_tensor_set(self.raw(), bytes.as_ptr().cast(), offset, bytes.len())
        }
    }

    /// The bytes that it takes in a buffer of this type, with the padding that kernels read into.
    pub(crate) fn room(self, buffer_type: berth_ggml::BufferType) -> usize {
        // SAFETY: both are live.
        let bytes = unsafe { sys::ggml_backend_buft_get_alloc_size(buffer_type.raw(), self.raw()) };
        bytes.next_multiple_of(buffer_type.alignment())
    }

    /// # Safety
    /// The tensor has no memory yet, and `address` lies in `buffer`, which outlives its use.
    pub(crate) unsafe fn place(self, buffer: sys::ggml_backend_buffer_t, address: usize) {
        // SAFETY: the caller's promise; ggml checks the bounds.
        let status =
            unsafe { sys::ggml_backend_tensor_alloc(buffer, self.raw(), address as *mut _) };
        assert_eq!(
            status,
            sys::GGML_STATUS_SUCCESS,
            "the device refused a tensor"
        );
    }

    /// Places it `offset` bytes into `buffer`, which must be stored beside its arena.
    pub(crate) fn place_in(self, buffer: &berth_ggml::Buffer, offset: usize) {
        // SAFETY: the buffer is live, and ggml checks that the tensor has no memory and fits.
        unsafe {
            self.place(
                buffer.raw(),
                sys::ggml_backend_buffer_get_base(buffer.raw()) as usize + offset,
            )
        }
    }
}

/// Holds descriptions of tensors, and at most one graph of them.
#[derive(Debug)]
pub(crate) struct Arena(NonNull<sys::ggml_context>);

impl Arena {
    pub(crate) fn new(tensors: usize) -> Self {
        // SAFETY: plain values go in; ggml allocates the memory and aborts if it cannot.
        let raw = unsafe {
            let mem_size = tensors * sys::ggml_tensor_overhead()
                + sys::ggml_graph_overhead_custom(tensors, false);
            sys::ggml_init(sys::ggml_init_params {
                mem_size,
                mem_buffer: std::ptr::null_mut(),
                no_alloc: true,
            })
        };
        Self(NonNull::new(raw).expect("ggml_init does not fail"))
    }

    pub(crate) fn raw(&self) -> *mut sys::ggml_context {
        self.0.as_ptr()
    }

    pub(crate) fn tensor(&self, kind: sys::ggml_type, [a, b, c]: [usize; 3]) -> Tensor {
        // SAFETY: the arena is live, and aborts when it is full.
        let raw =
            unsafe { sys::ggml_new_tensor_3d(self.raw(), kind, a as i64, b as i64, c as i64) };
        Tensor(NonNull::new(raw).expect("ggml aborts rather than return null"))
    }

    /// A tensor that is the result of `op` on `sources`.
    pub(crate) fn node(
        &self,
        op: sys::ggml_op,
        parameters: &[i32],
        shape: [usize; 3],
        sources: &[Tensor],
    ) -> Tensor {
        let node = self.tensor(sys::GGML_TYPE_F32, shape);
        // SAFETY: the tensor is new, so nothing else refers to it.
        let info = unsafe { &mut *node.raw() };
        info.op = op;
        info.op_params[..parameters.len()].copy_from_slice(parameters);
        info.src
            .iter_mut()
            .zip(sources)
            .for_each(|(to, source)| *to = source.raw());
        node
    }

    /// `of`, which has memory, in another shape of the same number of values.
    pub(crate) fn reshape(&self, of: Tensor, [a, b, c]: [usize; 3]) -> Tensor {
        // SAFETY: the arena and the tensor are live; ggml checks the shape.
        unsafe {
            Self::viewing(sys::ggml_reshape_3d(
                self.raw(),
                of.raw(),
                a as i64,
                b as i64,
                c as i64,
            ))
        }
    }

    /// `width` values of each row of `of`, which has memory, from `offset` bytes into the row.
    pub(crate) fn columns(&self, of: Tensor, width: usize, offset: usize) -> Tensor {
        let info = of.info();
        // SAFETY: the arena and the tensor are live; ggml checks the bounds.
        unsafe {
            let (rows, planes) = (info.ne[1], info.ne[2]);
            Self::viewing(sys::ggml_view_3d(
                self.raw(),
                of.raw(),
                width as i64,
                rows,
                planes,
                info.nb[1],
                info.nb[2],
                offset,
            ))
        }
    }

    /// The operation that writes each of `rows` into `target`, which has memory, at its index.
    pub(crate) fn scatter(&self, target: Tensor, rows: Tensor, indices: Tensor) -> Tensor {
        // SAFETY: the arena and the tensors are live; ggml checks the shapes.
        unsafe {
            Self::viewing(sys::ggml_set_rows(
                self.raw(),
                target.raw(),
                rows.raw(),
                indices.raw(),
            ))
        }
    }

    /// # Safety
    /// `raw` is a new view of a tensor that has memory.
    unsafe fn viewing(raw: *mut sys::ggml_tensor) -> Tensor {
        // SAFETY: the caller's promise.
        unsafe {
            (*raw).buffer = std::ptr::null_mut();
            assert_eq!(
                sys::ggml_backend_view_init(raw),
                sys::GGML_STATUS_SUCCESS,
                "the device refused a view"
            );
        }
        Tensor(NonNull::new(raw).expect("ggml aborts rather than return null"))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: we own the context.
        unsafe { sys::ggml_free(self.raw()) }
    }
}

/// The nodes of a graph, in order.
///
/// # Safety
/// The graph and its tensors outlive every use of the handles.
pub(crate) unsafe fn nodes(graph: *mut sys::ggml_cgraph) -> Vec<Tensor> {
    // SAFETY: the caller's promise; each index is in range.
    unsafe {
        (0..(*graph).n_nodes)
            .filter_map(|index| Tensor::from_raw(sys::ggml_graph_node(graph, index)))
            .collect()
    }
}
