//! Each kernel against a float64 reference, on every instruction set that this CPU has.

mod attention;
mod block_sizes;
mod blocks;
mod delta_net;
mod experts;
mod products;

use berth_kernels::{Heads, Instructions, Kernels};
use rand::Rng;
use rand::rngs::SmallRng;

/// Marks output that must be left alone.
const UNTOUCHED: f32 = 12345.0;

fn floats(count: usize, range: std::ops::Range<f32>, random: &mut SmallRng) -> Vec<f32> {
    (0..count)
        .map(|_| random.random_range(range.clone()))
        .collect()
}

/// Rows of `length` elements, head after head.
fn heads<T>(data: &[T], count: usize, width: usize, length: usize) -> Heads<'_, T> {
    Heads {
        width,
        count,
        head_stride: length,
        ..Heads::rows(data, count * length)
    }
}

fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn relative_error(got: &[f32], reference: &[f64]) -> f64 {
    assert_eq!(got.len(), reference.len());
    let squares: f64 = got
        .iter()
        .zip(reference)
        .map(|(&got, reference)| (f64::from(got) - reference).powi(2))
        .sum();
    (squares / reference.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

fn every_set(threads: usize) -> Vec<(&'static str, Kernels)> {
    let sets = Instructions::available().into_iter();
    sets.map(|set| (set.name(), Kernels::new(set, threads)))
        .collect()
}
