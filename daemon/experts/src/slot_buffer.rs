//! Slots for experts on a device, and the copies that fill them.

use berth_ggml::{Backend, Buffer, BufferType, Device, Tensor, sys};
use berth_pin::{Pins, UploadSink};

use crate::Result;
use crate::arena::{Arena, place_in};
use crate::weights::{ExpertLayout, ExpertWeights};

/// One tensor for each of an expert's, with a slice for each slot.
#[derive(Debug)]
pub(crate) struct SlotBuffer {
    /// In the order of the layout's tensors.
    pub tensors: Vec<Tensor>,
    pub slots: usize,
    memory: Vec<Buffer>,
    _arena: Arena,
}

impl SlotBuffer {
    fn describe(layout: &ExpertLayout, slots: usize) -> Self {
        let arena = Arena::new(layout.tensors.len());
        let tensors = layout
            .tensors
            .iter()
            .map(|tensor| arena.tensor(tensor.kind, tensor.shape(slots)))
            .collect();
        Self {
            tensors,
            slots,
            memory: Vec::new(),
            _arena: arena,
        }
    }

    pub(crate) fn allocate(
        layout: &ExpertLayout,
        slots: usize,
        buffer_type: BufferType,
    ) -> Result<Self> {
        let mut buffer = Self::describe(layout, slots);
        for tensor in &buffer.tensors {
            let memory = buffer_type.allocate(tensor.alloc_size(buffer_type))?;
            // Kernels read past an expert's end, and NaN there would spoil its result.
            memory.zero();
            place_in(*tensor, &memory, 0);
            buffer.memory.push(memory);
        }
        Ok(buffer)
    }

    /// Slots in memory that must outlive it, from `offset` on.
    pub(crate) fn within(
        layout: &ExpertLayout,
        slots: usize,
        buffer_type: BufferType,
        memory: &Buffer,
        mut offset: usize,
    ) -> Self {
        let buffer = Self::describe(layout, slots);
        for tensor in &buffer.tensors {
            place_in(*tensor, memory, offset);
            offset += tensor.alloc_size(buffer_type);
        }
        buffer
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.memory.iter().map(|memory| memory.size() as u64).sum()
    }

    /// The name of a matrix type that `device` cannot multiply by, if the layout has one.
    pub(crate) fn unsupported(layout: &ExpertLayout, device: Device) -> Option<String> {
        let mut matrices = layout.tensors.iter().filter(|tensor| tensor.is_matrix());
        let refused = matrices.find(|matrix| {
            let (arena, [columns, rows, _]) = (Arena::new(4), matrix.shape(1));
            let operands = [
                arena.tensor(matrix.kind, matrix.shape(1)),
                arena.tensor(sys::GGML_TYPE_F32, [columns, 1, 1]),
                arena.tensor(sys::GGML_TYPE_I32, [1, 1, 1]),
            ];
            !device.supports(arena.node(sys::GGML_OP_MUL_MAT_ID, &[], [rows, 1, 1], &operands))
        })?;
        // SAFETY: ggml returns a static C string for a type that it has loaded.
        let kind = unsafe { std::ffi::CStr::from_ptr(sys::ggml_type_name(refused.kind)) };
        let kind = kind.to_string_lossy();
        Some(format!("{} of type {kind}", refused.role))
    }
}

/// Copies each expert to its slot in `slots`, the tensors of a slot buffer, and waits until all are
/// whole. With a `backend`, one copy runs while the next is staged.
pub(crate) fn upload(
    weights: &ExpertWeights,
    experts: &[(usize, usize)],
    slots: &[Tensor],
    pins: &mut Pins,
    backend: Option<&Backend>,
) -> Result<()> {
    let (mut sources, mut targets) = (Vec::new(), Vec::new());
    for &(expert, slot) in experts {
        for (bytes, &tensor) in weights.bytes(expert).zip(slots) {
            sources.push(bytes);
            targets.push((tensor, slot * bytes.len()));
        }
    }
    Ok(pins.upload(&sources, &mut SlotWriter { targets, backend })?)
}

struct SlotWriter<'q> {
    targets: Vec<(Tensor, usize)>,
    backend: Option<&'q Backend>,
}

impl UploadSink for SlotWriter<'_> {
    fn put(&mut self, source: usize, offset: usize, bytes: &[u8]) {
        let (tensor, start) = self.targets[source];
        match self.backend {
            // SAFETY: the tensor lies on the back end's device, and the bytes stay valid until `drain`.
            Some(backend) => unsafe { backend.write_async(tensor, start + offset, bytes) },
            None => tensor.write(start + offset, bytes),
        }
    }

    fn drain(&mut self) {
        self.backend.inspect(|backend| backend.synchronize());
    }
}
