//! Prefill through a device: the host's experts pass through two banks there, one being filled
//! while the other is used. Nothing in the cache is evicted.

use std::sync::Arc;
use std::time::Duration;

use berth_ggml::{Backend, Buffer, Device};

use crate::Result;
use crate::bank::Bank;
use crate::slots::Sizes;
use crate::weights::Weights;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Streaming {
    /// An expert is streamed when that is measured to be quicker than the host.
    #[default]
    Measured,
    /// Every expert of the host's is, to check or to time the path.
    Always,
}

pub(crate) struct Stream {
    pub station: usize,
    pub costs: Costs,
    /// A queue of its own, so that copies overlap the device's work.
    pub copier: Arc<Backend>,
    /// For each class, its two banks, if an expert fits. All classes lie over the same memory.
    banks: Vec<Option<[Bank; 2]>>,
    last_class: Option<usize>,
    buffer: Buffer,
}

impl Stream {
    pub(crate) fn new(
        weights: &Weights,
        station: usize,
        device: Device,
        bytes: u64,
    ) -> Result<Self> {
        let buffer_type = device.buffer_type();
        let buffer = buffer_type.allocate(bytes as usize)?;
        let half = bytes as usize / 2 / buffer_type.alignment() * buffer_type.alignment();
        let banks = (weights.classes.iter())
            .map(|class| {
                let slots = Sizes::of(class, Vec::new()).slots_in(half);
                (slots > 0 && Bank::unsupported(class, device).is_none()).then(|| {
                    [0, half].map(|offset| Bank::within(class, slots, buffer_type, &buffer, offset))
                })
            })
            .collect();
        Ok(Self {
            station,
            costs: Costs::default(),
            copier: Arc::new(Backend::new(device, 1)?),
            banks,
            last_class: None,
            buffer,
        })
    }

    pub(crate) fn banks(&self, class: usize) -> Option<&[Bank; 2]> {
        self.banks[class].as_ref()
    }

    /// Call while the device is idle. Another class's bytes, read as this one's, could be NaN.
    pub(crate) fn switch_to(&mut self, class: usize) {
        if self.last_class.replace(class) != Some(class) {
            self.buffer.zero();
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
    pub(crate) fn favour_stream(&self, tokens: usize, earlier: usize, bank_slots: usize) -> bool {
        if self.mode == Streaming::Always {
            true
        } else if self.host.samples < TRIALS {
            false
        } else if self.stream.samples < TRIALS {
            earlier < 2 * bank_slots
        } else {
            tokens as f64 * self.host.seconds > self.stream.seconds
        }
    }

    pub(crate) fn record_host(&mut self, time: Duration, pairs: usize, expert_bytes: usize) {
        self.host.record(time, pairs * expert_bytes);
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
