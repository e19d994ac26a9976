//! What joins gate and up, in plain arithmetic that the compiler turns into vector code.

use crate::quantized::{GROUP, ROUNDER};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`
    SwiGlu,
    /// That of gpt-oss: both are clamped, the sigmoid is steeper by `alpha`, and `up` gains 1.
    ClampedSwiGlu { alpha: f32, limit: f32 },
}

impl Activation {
    /// Leaves the result in `gate`.
    #[inline(always)]
    pub(crate) fn apply(self, gate: &mut [f32; GROUP], up: &[f32; GROUP]) {
        match self {
            Self::SwiGlu => {
                for (gate, up) in gate.iter_mut().zip(up) {
                    *gate = *gate / (1.0 + exp(-*gate)) * up;
                }
            }
            Self::ClampedSwiGlu { alpha, limit } => {
                for (gate, &up) in gate.iter_mut().zip(up) {
                    let clamped = clamp(*gate, f32::NEG_INFINITY, limit);
                    *gate =
                        clamped / (1.0 + exp(-alpha * clamped)) * (clamp(up, -limit, limit) + 1.0);
                }
            }
        }
    }
}

/// As `f32::clamp`, without its panic, which would keep the loops from being vectorised.
#[inline(always)]
fn clamp(value: f32, low: f32, high: f32) -> f32 {
    let raised = if value < low { low } else { value };
    if raised > high { high } else { raised }
}

/// As a power of two times a Taylor series, which is exact to about a unit in the last place.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    use std::f32::consts::{LN_2, LOG2_E};
    /// What `LN_2` lacks of the true value.
    const LN_2_REST: f32 = -1.904_654_3e-9;

    let x = clamp(x, -87.0, 87.0);
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    let rest = power.mul_add(-LN_2_REST, power.mul_add(-LN_2, x));
    let mut series: f32 = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_exact_to_two_units_in_the_last_place() {
        for x in (-8600..8600).map(|step| step as f32 / 100.0) {
            let error = f64::from(super::exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
    }
}
