//! Prefill through a device: the host's experts pass through two slot buffers there, one being
//! filled while the other is used. Nothing in the cache is evicted.

use std::sync::Arc;
use std::time::Duration;

use berth_ggml::{Backend, Buffer, Device};

use crate::Result;
use crate::slot_buffer::SlotBuffer;
use crate::slot_sizes::LayoutSizes;
use crate::weights::ExpertWeights;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Streaming {
    /// An expert is streamed when that is measured to be quicker than the host.
    #[default]
    Measured,
    /// Every expert of the host's is, to check or to time the path.
    Always,
}

pub(crate) struct Stream {
    /// An index into the dispatcher's queues.
    pub queue: usize,
    pub costs: Costs,
    /// A back end of its own, so that copies overlap the device's work.
    pub copier: Arc<Backend>,
    /// For each layout, its two slot buffers, if an expert fits. All layouts lie over the same memory.
    buffers: Vec<Option<[SlotBuffer; 2]>>,
    last_layout: Option<usize>,
    memory: Buffer,
}

impl Stream {
    pub(crate) fn new(
        weights: &ExpertWeights,
        queue: usize,
        device: Device,
        bytes: u64,
    ) -> Result<Self> {
        let buffer_type = device.buffer_type();
        let memory = buffer_type.allocate(bytes as usize)?;
        let half = bytes as usize / 2 / buffer_type.alignment() * buffer_type.alignment();
        let buffers = (weights.layouts.iter())
            .map(|layout| {
                let slots = LayoutSizes::of(layout, Vec::new()).slots_in(half);
                (slots > 0 && SlotBuffer::unsupported(layout, device).is_none()).then(|| {
                    [0, half].map(|offset| {
                        SlotBuffer::within(layout, slots, buffer_type, &memory, offset)
                    })
                })
            })
            .collect();
        Ok(Self {
            queue,
            costs: Costs::default(),
            copier: Arc::new(Backend::new(device, 1)?),
            buffers,
            last_layout: None,
            memory,
        })
    }

    pub(crate) fn buffers(&self, layout: usize) -> Option<&[SlotBuffer; 2]> {
        self.buffers[layout].as_ref()
    }

    /// Call while the device is idle. Another layout's bytes, read as this one's, could be NaN.
    pub(crate) fn switch_to(&mut self, layout: usize) {
        if self.last_layout.replace(layout) != Some(layout) {
            self.memory.zero();
        }
    }
}

/// Both ways are tried this many times before they are compared, as a first run is always slow.
const TRIALS: u32 = 3;

/// Seconds for each byte of weights.
#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    seconds: f64,
    samples: u32,
}

impl Cost {
    fn record(&mut self, time: Duration, bytes: usize) {
        let seconds = time.as_secs_f64() / bytes as f64;
        self.seconds = match self.samples {
            0 => seconds,
            1..TRIALS => self.seconds.min(seconds),
            _ => 0.9 * self.seconds + 0.1 * seconds,
        };
        self.samples = self.samples.saturating_add(1);
    }
}

/// The host pays for an expert once for each token that uses it, and the stream only once.
#[derive(Debug, Default)]
pub(crate) struct Costs {
    pub mode: Streaming,
    host: Cost,
    stream: Cost,
}

impl Costs {
    /// Whether to stream an expert that this many tokens use, after `earlier` others of its layer.
    pub(crate) fn favour_stream(&self, tokens: usize, earlier: usize, buffer_slots: usize) -> bool {
        if self.mode == Streaming::Always {
            true
        } else if self.host.samples < TRIALS {
            false
        } else if self.stream.samples < TRIALS {
            earlier < 2 * buffer_slots
        } else {
            tokens as f64 * self.host.seconds > self.stream.seconds
        }
    }

    pub(crate) fn record_host(&mut self, time: Duration, assignments: usize, expert_bytes: usize) {
        self.host.record(time, assignments * expert_bytes);
    }

    pub(crate) fn record_stream(&mut self, time: Duration, experts: usize, expert_bytes: usize) {
        self.stream.record(time, experts * expert_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_are_tried_and_then_only_busy_experts_are_streamed() {
        let mut costs = Costs::default();
        for milliseconds in [900, 100, 100] {
            assert!(!costs.favour_stream(500, 0, 8));
            costs.record_host(Duration::from_millis(milliseconds), 100, 1 << 20);
        }
        for milliseconds in [5000, 168, 168] {
            assert!(costs.favour_stream(1, 15, 8) && !costs.favour_stream(500, 16, 8));
            costs.record_stream(Duration::from_millis(milliseconds), 16, 1 << 20);
        }
        // A millisecond for each token against 10.5 for the expert; the slow first runs are left out.
        assert!(!costs.favour_stream(10, 0, 8) && costs.favour_stream(11, 99, 8));
    }
}
