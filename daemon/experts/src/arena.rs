//! Where the executor describes tensors of its own. Each handle is stored beside its arena.

use std::ptr::NonNull;

use berth_ggml::{Tensor, sys};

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

    pub(crate) fn tensor(&self, kind: sys::ggml_type, [a, b, c]: [usize; 3]) -> Tensor {
        // SAFETY: the arena is live, and aborts when it is full.
        unsafe {
            Tensor::from_raw(sys::ggml_new_tensor_3d(
                self.raw(),
                kind,
                a as i64,
                b as i64,
                c as i64,
            ))
        }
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
