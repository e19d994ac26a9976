//! Slots for experts on a device, and the copies that fill them.

use berth_ggml::{Backend, Buffer, BufferType, Device, sys};
use berth_pin::{Pins, Sink};

use crate::Result;
use crate::arena::Arena;
use crate::weights::{Class, Weights};
use berth_ggml::Tensor;

#[derive(Debug)]
pub(crate) struct Bank {
    /// In the order of the class's parts.
    pub tensors: Vec<Tensor>,
    pub slots: usize,
    buffers: Vec<Buffer>,
    _arena: Arena,
}

impl Bank {
    fn describe(class: &Class, slots: usize) -> Self {
        let arena = Arena::new(class.parts.len());
        let tensors = class
            .parts
            .iter()
            .map(|part| arena.tensor(part.kind, part.shape(slots)))
            .collect();
        Self {
            tensors,
            slots,
            buffers: Vec::new(),
            _arena: arena,
        }
    }

    pub(crate) fn allocate(class: &Class, slots: usize, buffer_type: BufferType) -> Result<Self> {
        let mut bank = Self::describe(class, slots);
        for tensor in &bank.tensors {
            let buffer = buffer_type.allocate(tensor.room(buffer_type))?;
            // Kernels read past an expert's end, and NaN there would spoil its result.
            buffer.zero();
            tensor.place_in(&buffer, 0);
            bank.buffers.push(buffer);
        }
        Ok(bank)
    }

    /// A bank in a buffer that must outlive it, from `offset` on.
    pub(crate) fn within(
        class: &Class,
        slots: usize,
        buffer_type: BufferType,
        buffer: &Buffer,
        mut offset: usize,
    ) -> Self {
        let bank = Self::describe(class, slots);
        for tensor in &bank.tensors {
            tensor.place_in(buffer, offset);
            offset += tensor.room(buffer_type);
        }
        bank
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.buffers.iter().map(|buffer| buffer.size() as u64).sum()
    }

    /// The name of a matrix type that `device` cannot multiply by, if the class has one.
    pub(crate) fn unsupported(class: &Class, device: Device) -> Option<String> {
        let refused = class
            .parts
            .iter()
            .filter(|part| part.is_matrix())
            .find(|part| {
                let (arena, [columns, rows, _]) = (Arena::new(4), part.shape(1));
                let operands = [
                    arena.tensor(part.kind, part.shape(1)),
                    arena.tensor(sys::GGML_TYPE_F32, [columns, 1, 1]),
                    arena.tensor(sys::GGML_TYPE_I32, [1, 1, 1]),
                ];
                let product = arena.node(sys::GGML_OP_MUL_MAT_ID, &[], [rows, 1, 1], &operands);
                !device.supports(product)
            })?;
        // SAFETY: ggml returns a static C string for a type that it has loaded.
        let kind = unsafe { std::ffi::CStr::from_ptr(sys::ggml_type_name(refused.kind)) };
        Some(format!(
            "{} of type {}",
            refused.role,
            kind.to_string_lossy()
        ))
    }
}

/// Copies each expert to its slot in the bank with these tensors, and waits until all are whole.
/// With a `queue`, one piece is copied while the next is staged.
pub(crate) fn upload(
    weights: &Weights,
    experts: &[(usize, usize)],
    bank: &[Tensor],
    pins: &mut Pins,
    queue: Option<&Backend>,
) -> Result<()> {
    let (mut sources, mut targets) = (Vec::new(), Vec::new());
    for &(expert, slot) in experts {
        for (bytes, &tensor) in weights.bytes(expert).zip(bank) {
            sources.push(bytes);
            targets.push((tensor, slot * bytes.len()));
        }
    }
    Ok(pins.upload(&sources, &mut Slots { targets, queue })?)
}

struct Slots<'q> {
    targets: Vec<(Tensor, usize)>,
    queue: Option<&'q Backend>,
}

impl Sink for Slots<'_> {
    fn put(&mut self, source: usize, offset: usize, bytes: &[u8]) {
        let (tensor, start) = self.targets[source];
        match self.queue {
            // SAFETY: the tensor lies on the queue's device, and the bytes stay valid until `drain`.
            Some(queue) => unsafe {
                sys::ggml_backend_tensor_set_async(
                    *queue.lock(),
                    tensor.raw(),
                    bytes.as_ptr().cast(),
                    start + offset,
                    bytes.len(),
                )
            },
            None => tensor.write(start + offset, bytes),
        }
    }

    fn drain(&mut self) {
        self.queue.inspect(|queue| queue.synchronize());
    }
}
