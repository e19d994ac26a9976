//! One of a model's tensors, borrowed from the model so that safe code can look at it.

use std::marker::PhantomData;

use crate::{BufferType, Tensor, sys};

#[derive(Clone, Copy, Debug)]
pub struct Weight<'m>(pub(crate) Tensor, pub(crate) PhantomData<&'m ()>);

impl Weight<'_> {
    /// # Safety
    /// The model outlives every use of the handle.
    pub unsafe fn tensor(self) -> Tensor {
        self.0
    }

    pub fn name(self) -> String {
        self.0.name().to_owned()
    }

    pub fn bytes(self) -> u64 {
        self.0.bytes() as u64
    }

    pub fn rows(self) -> usize {
        self.0.size(1)
    }

    pub fn kind(self) -> sys::ggml_type {
        self.0.kind()
    }

    pub fn buffer_type(self) -> BufferType {
        // SAFETY: after loading, even in a dry run, every weight has a buffer.
        unsafe { BufferType::from_raw((*self.0.buffer()).buft) }
    }

    /// The engine keeps the tables that it reads lazily in a buffer of their own.
    pub fn shares_buffer_with(self, other: Self) -> bool {
        self.0.buffer() == other.0.buffer()
    }
}
