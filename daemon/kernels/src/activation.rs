//! What joins gate and up. Every activation is a short list of four kinds of step, so a new one
//! needs no kernel of its own.

use crate::input::GROUP;
use crate::product::Products;
use crate::simd::{Floats, Simd, compiled};

/// More than any activation needs.
const MOST_VALUES: usize = 24;

/// A value in an [`Activation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value(usize);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Sigmoid(Value),
    Clamp(Value, f32, f32),
    Affine(Value, f32, f32),
    Multiply(Value, Value),
}

/// A function of gate and up. Each method adds to it, and the last value made is its result.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activation(Vec<Step>);

impl Activation {
    pub const GATE: Value = Value(0);
    pub const UP: Value = Value(1);

    fn push(&mut self, step: Step) -> Value {
        self.0.push(step);
        Value(self.0.len() + 1)
    }

    pub fn sigmoid(&mut self, x: Value) -> Value {
        self.push(Step::Sigmoid(x))
    }

    pub fn clamp(&mut self, x: Value, low: f32, high: f32) -> Value {
        self.push(Step::Clamp(x, low, high))
    }

    /// `x * factor + term`
    pub fn affine(&mut self, x: Value, factor: f32, term: f32) -> Value {
        self.push(Step::Affine(x, factor, term))
    }

    pub fn multiply(&mut self, x: Value, y: Value) -> Value {
        self.push(Step::Multiply(x, y))
    }

    pub fn relu(&mut self, x: Value) -> Value {
        self.clamp(x, 0.0, f32::INFINITY)
    }

    pub fn silu(&mut self, x: Value) -> Value {
        let share = self.sigmoid(x);
        self.multiply(x, share)
    }

    /// `x * sigmoid(slope * x)`
    pub fn swish(&mut self, x: Value, slope: f32) -> Value {
        let steeper = self.affine(x, slope, 0.0);
        let share = self.sigmoid(steeper);
        self.multiply(x, share)
    }

    pub fn tanh(&mut self, x: Value) -> Value {
        let twice = self.affine(x, 2.0, 0.0);
        let share = self.sigmoid(twice);
        self.affine(share, 2.0, -1.0)
    }

    /// In the form with a hyperbolic tangent.
    pub fn gelu(&mut self, x: Value) -> Value {
        let slope = (8.0 / std::f32::consts::PI).sqrt();
        let square = self.multiply(x, x);
        let factor = self.affine(square, slope * 0.044_715, slope);
        let cubic = self.multiply(x, factor);
        let share = self.sigmoid(cubic);
        self.multiply(x, share)
    }

    pub(crate) fn is_supported(&self) -> bool {
        self.0.len() + 2 <= MOST_VALUES
    }

    /// Leaves the results in `ups`.
    pub(crate) fn apply<S: Simd>(&self, gates: &[Products], ups: &mut [Products]) {
        let mut values = [Products([0.0; GROUP]); MOST_VALUES];
        compiled!(
            S,
            for (gate, up) in gates.iter().zip(ups) {
                (values[0], values[1]) = (*gate, *up);
                for (index, &step) in self.0.iter().enumerate() {
                    let (earlier, later) = values.split_at_mut(index + 2);
                    for first in (0..GROUP).step_by(S::LANES) {
                        let get = |value: Value| &earlier[value.0].0[first..];
                        match step {
                            Step::Sigmoid(x) => Floats::<S>::load(get(x)).sigmoid(),
                            Step::Clamp(x, low, high) => Floats::load(get(x)).clamp(low, high),
                            Step::Affine(x, factor, term) => Floats::load(get(x)) * factor + term,
                            Step::Multiply(x, y) => Floats::load(get(x)) * Floats::load(get(y)),
                        }
                        .store(&mut later[0].0[first..]);
                    }
                }
                *up = values[self.0.len() + 1];
            }
        )
    }
}
