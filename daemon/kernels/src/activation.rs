//! What joins gate and up. Every activation is a short list of four kinds of op, so a new one
//! needs no kernel of its own.

use crate::product::Products;
use crate::rows::GROUP;
use crate::simd::{Floats, Simd, compiled};

/// More than any activation needs.
const MOST_OPS: usize = 24;
/// Each op is done for this many tokens, so that none waits for the op before it.
const TOKENS: usize = 16;

/// Room for each op's results.
pub(crate) type OpResults = [[Products; TOKENS]; MOST_OPS];

/// A value in an [`Activation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActivationValue(usize);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Op {
    Sigmoid(ActivationValue),
    Clamp(ActivationValue, f32, f32),
    Affine(ActivationValue, f32, f32),
    Multiply(ActivationValue, ActivationValue),
}

/// A function of gate and up. Each method adds to it, and the last value made is its result.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activation(Vec<Op>);

impl Activation {
    pub const GATE: ActivationValue = ActivationValue(0);
    pub const UP: ActivationValue = ActivationValue(1);

    fn push(&mut self, op: Op) -> ActivationValue {
        self.0.push(op);
        ActivationValue(self.0.len() + 1)
    }

    pub fn sigmoid(&mut self, x: ActivationValue) -> ActivationValue {
        self.push(Op::Sigmoid(x))
    }

    pub fn clamp(&mut self, x: ActivationValue, low: f32, high: f32) -> ActivationValue {
        self.push(Op::Clamp(x, low, high))
    }

    /// `x * factor + term`
    pub fn affine(&mut self, x: ActivationValue, factor: f32, term: f32) -> ActivationValue {
        self.push(Op::Affine(x, factor, term))
    }

    pub fn multiply(&mut self, x: ActivationValue, y: ActivationValue) -> ActivationValue {
        self.push(Op::Multiply(x, y))
    }

    pub fn relu(&mut self, x: ActivationValue) -> ActivationValue {
        self.clamp(x, 0.0, f32::INFINITY)
    }

    pub fn silu(&mut self, x: ActivationValue) -> ActivationValue {
        let sigmoid = self.sigmoid(x);
        self.multiply(x, sigmoid)
    }

    /// `x * sigmoid(slope * x)`
    pub fn swish(&mut self, x: ActivationValue, slope: f32) -> ActivationValue {
        let steeper = self.affine(x, slope, 0.0);
        let sigmoid = self.sigmoid(steeper);
        self.multiply(x, sigmoid)
    }

    pub fn tanh(&mut self, x: ActivationValue) -> ActivationValue {
        let twice = self.affine(x, 2.0, 0.0);
        let sigmoid = self.sigmoid(twice);
        self.affine(sigmoid, 2.0, -1.0)
    }

    /// In the form with a hyperbolic tangent.
    pub fn gelu(&mut self, x: ActivationValue) -> ActivationValue {
        let slope = (8.0 / std::f32::consts::PI).sqrt();
        let square = self.multiply(x, x);
        let factor = self.affine(square, slope * 0.044_715, slope);
        let cubic = self.multiply(x, factor);
        let sigmoid = self.sigmoid(cubic);
        self.multiply(x, sigmoid)
    }

    pub(crate) fn is_supported(&self) -> bool {
        self.0.len() <= MOST_OPS
    }

    /// Leaves the results in `ups`.
    pub(crate) fn apply<S: Simd>(
        &self,
        gates: &[Products],
        ups: &mut [Products],
        values: &mut OpResults,
    ) {
        for (gates, ups) in gates.chunks(TOKENS).zip(ups.chunks_mut(TOKENS)) {
            for (index, &op) in self.0.iter().enumerate() {
                let (earlier, later) = values.split_at_mut(index);
                let get = |value: ActivationValue| match value {
                    Self::GATE => gates,
                    Self::UP => &*ups,
                    ActivationValue(index) => &earlier[index - 2][..ups.len()],
                };
                let to = &mut later[0];
                match op {
                    Op::Sigmoid(x) => map::<S>(
                        [get(x); 2],
                        to,
                        #[inline(always)]
                        |x, _| x.sigmoid(),
                    ),
                    Op::Clamp(x, low, high) => map::<S>(
                        [get(x); 2],
                        to,
                        #[inline(always)]
                        |x, _| x.clamp(low, high),
                    ),
                    Op::Affine(x, factor, term) => map::<S>(
                        [get(x); 2],
                        to,
                        #[inline(always)]
                        |x, _| x * factor + term,
                    ),
                    Op::Multiply(x, y) => map::<S>(
                        [get(x), get(y)],
                        to,
                        #[inline(always)]
                        |x, y| x * y,
                    ),
                }
            }
            if let Some(last) = values[..self.0.len()].last() {
                ups.copy_from_slice(&last[..ups.len()]);
            }
        }
    }
}

fn map<S: Simd>(
    [xs, ys]: [&[Products]; 2],
    to: &mut [Products],
    function: impl Fn(Floats<S>, Floats<S>) -> Floats<S>,
) {
    compiled!(
        S,
        for ((x, y), to) in xs.iter().zip(ys).zip(to) {
            for vector in 0..GROUP / S::LANES {
                let first = vector * S::LANES;
                function(Floats::load(&x.0[first..]), Floats::load(&y.0[first..]))
                    .store(&mut to.0[first..]);
            }
        }
    )
}
