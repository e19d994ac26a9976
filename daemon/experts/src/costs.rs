//! Divides a prefill's misses between the host and the stream, so that both finish together.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Streaming {
    /// As many experts are streamed as is measured to be quickest.
    #[default]
    Measured,
    /// Every expert of the host's is, to check or to time the path.
    Always,
}

/// Both ways are tried this many times before they are compared, as a first run is always slow.
const TRIALS: u32 = 3;
/// The host takes as long to read an expert as to apply it to this many tokens.
const TOKENS_PER_READ: usize = 4;
/// A row of the host's reaches the device from pageable memory, this much slower than an expert.
const ROW_PENALTY: f64 = 3.0;
/// A way that was not taken seems this much cheaper next time, so that no bad sample lasts.
const DOUBT: f64 = 0.98;

/// Seconds for each byte.
#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    seconds: f64,
    samples: u32,
}

impl Cost {
    fn record(&mut self, time: Duration, bytes: usize) {
        if bytes == 0 {
            self.seconds *= DOUBT;
            return;
        }
        let seconds = time.as_secs_f64() / bytes as f64;
        self.seconds = match self.samples {
            0 => seconds,
            1..TRIALS => self.seconds.min(seconds),
            _ => 0.8 * self.seconds + 0.2 * seconds,
        };
        self.samples = self.samples.saturating_add(1);
    }

    fn of(self, bytes: usize) -> f64 {
        self.seconds * bytes as f64
    }
}

/// One layer's misses.
#[derive(Clone, Debug, Default)]
pub(crate) struct Misses {
    /// The tokens of each expert, fewest first.
    pub tokens: Vec<usize>,
    pub expert_bytes: usize,
    pub input_bytes: usize,
    pub row_bytes: usize,
}

/// What a layer's shares took.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Times {
    /// To bring the input to the host.
    pub fetch: Duration,
    pub host: Duration,
    pub stream: Duration,
}

/// The host pays for an expert once for each token that uses it, and the stream only once.
#[derive(Debug, Default)]
pub(crate) struct Costs {
    fetch: Cost,
    host: Cost,
    stream: Cost,
}

impl Misses {
    fn host_work(&self, experts: usize, tokens: usize) -> usize {
        (tokens + experts * TOKENS_PER_READ) * self.expert_bytes
    }
}

impl Costs {
    /// How many of the least used experts the host takes. A `trial` streams at most that many.
    pub(crate) fn host_share(&self, misses: &Misses, trial: usize) -> usize {
        let all = misses.tokens.len();
        if self.host.samples.min(self.stream.samples) < TRIALS {
            return all - trial.min(all / 2);
        }
        let mut tokens = 0;
        let times = (0..=all).map(|share| {
            let fetch = self.fetch.of(misses.input_bytes * share.min(1));
            let host = fetch + self.host.of(misses.host_work(share, tokens));
            let stream = self.stream.of((all - share) * misses.expert_bytes);
            let rows = ROW_PENALTY * self.stream.of(tokens * misses.row_bytes);
            tokens += misses.tokens.get(share).unwrap_or(&0);
            (host.max(stream) + rows, share)
        });
        times
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0, |it| it.1)
    }

    pub(crate) fn record(&mut self, misses: &Misses, share: usize, times: Times) {
        let (on_host, streamed) = misses.tokens.split_at(share);
        (self.fetch).record(times.fetch, misses.input_bytes * share.min(1));
        (self.host).record(times.host, misses.host_work(share, on_host.iter().sum()));
        (self.stream).record(times.stream, streamed.len() * misses.expert_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host's share in each of `layers`, where a token takes it a millisecond.
    fn shares(costs: &mut Costs, layers: usize, upload: Duration) -> Vec<usize> {
        let misses = Misses {
            tokens: (1..=40).collect(),
            expert_bytes: 1 << 20,
            input_bytes: 1 << 20,
            row_bytes: 0,
        };
        let layer = |_| {
            let share = costs.host_share(&misses, 16);
            let work = misses.tokens[..share].iter().map(|it| it + TOKENS_PER_READ);
            let times = Times {
                fetch: Duration::ZERO,
                host: Duration::from_millis(work.sum::<usize>() as u64),
                stream: upload * (40 - share as u32),
            };
            costs.record(&misses, share, times);
            share
        };
        (0..layers).map(layer).collect()
    }

    #[test]
    fn both_ways_are_tried_and_then_finish_together() {
        let mut costs = Costs::default();
        shares(&mut costs, 1, Duration::from_secs(1));
        // 17 experts take the host 221 ms, and 23 the stream 230. The slow first run is left out.
        assert_eq!(
            shares(&mut costs, 4, Duration::from_millis(10)),
            [24, 24, 17, 17]
        );
    }

    #[test]
    fn a_way_that_was_slow_is_tried_again() {
        let mut costs = Costs::default();
        assert_eq!(shares(&mut costs, 4, Duration::from_secs(2))[3], 40);
        assert_eq!(shares(&mut costs, 100, Duration::from_millis(10))[99], 17);
    }
}
