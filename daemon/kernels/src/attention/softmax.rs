//! The running softmax, in powers of two.

use std::f32::consts::LOG2_E;

use super::Attention;
use crate::simd::{Floats, Simd};

/// What one query has gathered from some of its keys. Its sums are relative to its largest score.
#[derive(Clone, Copy)]
pub(super) struct Partial<'a> {
    pub peak: f32,
    pub total: f32,
    pub values: &'a [f32],
}

/// The peak before any score.
pub(super) const NO_PEAK: f32 = f32::MIN;

impl Attention<'_> {
    /// What queries are multiplied by, so that their products are scores or what a cap needs.
    pub(super) fn query_factor(&self) -> f32 {
        self.scale * self.soft_cap.map_or(LOG2_E, f32::recip)
    }

    #[inline(always)]
    pub(super) fn capped<S: Simd>(&self, products: Floats<S>) -> Floats<S> {
        match self.soft_cap {
            Some(cap) => products.tanh() * (cap * LOG2_E),
            None => products,
        }
    }
}

/// A hidden key's score is minus infinity, whatever its row holds.
#[inline(always)]
pub(super) fn biased<S: Simd>(scores: Floats<S>, biases: Floats<S>) -> Floats<S> {
    (biases.mul_add(Floats::all(LOG2_E), scores)).unless_below(biases, f32::MIN, f32::NEG_INFINITY)
}

/// Very small weights count for nothing, and denormal ones would be slow.
#[inline(always)]
pub(super) fn weight<S: Simd>(scores: Floats<S>, peak: Floats<S>) -> Floats<S> {
    let below = scores - peak;
    below.unless_below(below, -80.0, -127.0).exp2()
}

/// Joins one query's partials into its result. A sink is a score with no value.
#[inline(always)]
pub(super) fn merge<'a>(
    partials: impl Iterator<Item = Partial<'a>> + Clone,
    sink: Option<f32>,
    result: &mut [f32],
) {
    let sink = sink.map(|score| score * LOG2_E);
    let peak = partials
        .clone()
        .fold(sink.unwrap_or(NO_PEAK), |peak, partial| {
            peak.max(partial.peak)
        });
    let fade = |own: f32| {
        if own == peak {
            1.0
        } else {
            (own - peak).exp2()
        }
    };
    let total = partials
        .clone()
        .fold(sink.map_or(0.0, fade), |total, partial| {
            total + partial.total * fade(partial.peak)
        });
    result.fill(0.0);
    for partial in partials.filter(|_| total != 0.0) {
        let weight = fade(partial.peak) / total;
        for (result, value) in result.iter_mut().zip(partial.values) {
            *result += value * weight;
        }
    }
}
