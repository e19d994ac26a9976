//! One of a model's tensors.

use std::marker::PhantomData;

use crate::{BufferType, owned, sys};

#[derive(Clone, Copy, Debug)]
pub struct Weight<'m> {
    pub(crate) raw: *mut sys::ggml_tensor,
    pub(crate) model: PhantomData<&'m ()>,
}

impl Weight<'_> {
    pub fn raw(self) -> *mut sys::ggml_tensor {
        self.raw
    }

    pub fn name(self) -> String {
        // SAFETY: the model owns the tensor, whose name is a C string.
        unsafe { owned(sys::ggml_get_name(self.raw)) }
    }

    pub fn bytes(self) -> u64 {
        // SAFETY: the model owns the tensor.
        unsafe { sys::ggml_nbytes(self.raw) as u64 }
    }

    pub fn shape(self) -> [i64; 4] {
        // SAFETY: the model owns the tensor.
        unsafe { (*self.raw).ne }
    }

    pub fn buffer_type(self) -> BufferType {
        // SAFETY: after loading, even in a dry run, every weight has a buffer.
        unsafe { BufferType::from_raw(sys::ggml_backend_buffer_get_type((*self.raw).buffer)) }
    }

    /// The engine keeps the tables that it reads lazily in a buffer of their own.
    pub fn shares_buffer_with(self, other: Self) -> bool {
        // SAFETY: the model owns both tensors.
        unsafe { (*self.raw()).buffer == (*other.raw()).buffer }
    }

    /// The engine's number for the type of its values.
    pub fn type_id(self) -> u32 {
        // SAFETY: the model owns the tensor.
        unsafe { (*self.raw()).type_ }
    }
}
