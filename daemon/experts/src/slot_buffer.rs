//! Slots for experts on a device, and the copies that fill them.

use berth_ggml::{Backend, Buffer, BufferType, Tensor};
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
}

/// Copies each expert to its slot in `slots`, the tensors of a slot buffer. With a `backend` the
/// copies are only queued, and the pins stay locked until it has finished them.
pub(crate) fn start_upload(
    weights: &ExpertWeights,
    experts: impl Iterator<Item = (usize, usize)>,
    slots: &[Tensor],
    pins: &mut Pins,
    backend: Option<&Backend>,
) -> Result<()> {
    let (mut sources, mut targets) = (Vec::new(), Vec::new());
    for (expert, slot) in experts {
        for (bytes, &tensor) in weights.bytes(expert).zip(slots) {
            sources.push(bytes);
            targets.push((tensor, slot * bytes.len()));
        }
    }
    Ok(pins.start_upload(&sources, &mut SlotWriter { targets, backend })?)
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
