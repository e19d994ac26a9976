//! A `ggml_context` for the executor's own tensors and graphs. Whoever keeps one of its tensors
//! keeps the arena beside it.

use std::ptr::NonNull;

use berth_ggml::{Buffer, Tensor, sys};

/// Holds descriptions of tensors, and at most one graph of them.
#[derive(Debug)]
pub(crate) struct Arena(NonNull<sys::ggml_context>);

// SAFETY: an arena is plain memory.
unsafe impl Send for Arena {}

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

    pub(crate) fn tensor(&self, kind: sys::ggml_type, shape: [usize; 3]) -> Tensor {
        let [a, b, c] = shape.map(|size| size as i64);
        // SAFETY: the arena is live, and aborts when it is full.
        unsafe { Tensor::from_raw(sys::ggml_new_tensor_3d(self.raw(), kind, a, b, c)) }
            .expect("ggml aborts rather than return null")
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

    /// The rows of a table at some indices. They have the table's type, which is F32 or I32.
    pub(crate) fn get_rows(&self, sources: [Tensor; 2], shape: [usize; 3]) -> Tensor {
        let rows = self.node(sys::GGML_OP_GET_ROWS, &[], shape, &sources);
        // SAFETY: the tensor is new, and both types have the same size.
        unsafe { (*rows.raw()).type_ = sources[0].kind() };
        rows
    }

    /// Integers, with these strides in bytes for the second and third dimension.
    pub(crate) fn strided(&self, shape: [usize; 3], strides: [usize; 2]) -> Tensor {
        let tensor = self.tensor(sys::GGML_TYPE_I32, shape);
        // SAFETY: the tensor is new, so nothing else refers to it.
        unsafe { &mut *tensor.raw() }.nb[1..3].copy_from_slice(&strides);
        tensor
    }

    /// The first rows of `of`, which has memory and no gaps.
    pub(crate) fn first_rows(&self, of: Tensor, count: usize) -> Tensor {
        let (width, stride) = (of.size(0) as i64, of.stride(1));
        // SAFETY: the arena and the tensor are live; ggml checks the bounds.
        unsafe {
            Self::viewing(sys::ggml_view_2d(
                self.raw(),
                of.raw(),
                width,
                count as i64,
                stride,
                0,
            ))
        }
    }

    /// `of`, which has memory, in another shape of the same number of values.
    pub(crate) fn reshape(&self, of: Tensor, shape: [usize; 3]) -> Tensor {
        let [a, b, c] = shape.map(|size| size as i64);
        // SAFETY: the arena and the tensor are live; ggml checks the shape.
        unsafe { Self::viewing(sys::ggml_reshape_3d(self.raw(), of.raw(), a, b, c)) }
    }

    /// `width` values of each row of `of`, which has memory, from `offset` bytes into the row.
    pub(crate) fn columns(&self, of: Tensor, width: usize, offset: usize) -> Tensor {
        let ([_, ne1, ne2, _], [_, nb1, nb2, _]) = (of.info().ne, of.info().nb);
        let ne0 = width as i64;
        // SAFETY: the arena and the tensor are live; ggml checks the bounds.
        unsafe {
            let view = sys::ggml_view_3d(self.raw(), of.raw(), ne0, ne1, ne2, nb1, nb2, offset);
            Self::viewing(view)
        }
    }

    /// The operation that writes each of `rows` into `target`, which has memory, at its index.
    pub(crate) fn scatter(&self, target: Tensor, rows: Tensor, indices: Tensor) -> Tensor {
        let [target, rows, indices] = [target, rows, indices].map(Tensor::raw);
        // SAFETY: the arena and the tensors are live; ggml checks the shapes.
        unsafe { Self::viewing(sys::ggml_set_rows(self.raw(), target, rows, indices)) }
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
            Tensor::from_raw(raw).expect("ggml aborts rather than return null")
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: we own the context.
        unsafe { sys::ggml_free(self.raw()) }
    }
}

/// Places a tensor `offset` bytes into `buffer`, which must be stored beside the tensor's arena.
pub(crate) fn place_in(tensor: Tensor, buffer: &Buffer, offset: usize) {
    // SAFETY: the buffer is live, and ggml checks that the tensor has no memory and fits.
    unsafe { tensor.place(buffer.raw(), buffer.address() + offset) }
}
