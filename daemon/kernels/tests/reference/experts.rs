//! The fused pass against float64.

use berth_kernels::{Activation, ActivationValue, Assignment, ExpertLayer, Format, Kernels};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::products::Matrix;
use crate::{UNTOUCHED, every_set, floats, relative_error, widened};

const EXPERTS: usize = 3;
const USED: usize = 2;
const GATE: ActivationValue = Activation::GATE;
const UP: ActivationValue = Activation::UP;

/// An activation, and its definition for a gate and an up.
type Defined = (fn(&mut Activation) -> ActivationValue, fn(f64, f64) -> f64);

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

const SWIGLU: Defined = (
    |ops| {
        let gate = ops.silu(GATE);
        ops.multiply(gate, UP)
    },
    |gate, up| gate * sigmoid(gate) * up,
);
const CLAMPED: Defined = (
    |ops| {
        let [gate, up] = [
            ops.clamp(GATE, f32::NEG_INFINITY, 2.0),
            ops.clamp(UP, -2.0, 2.0),
        ];
        let [gate, up] = [ops.swish(gate, 1.702), ops.affine(up, 1.0, 1.0)];
        ops.multiply(gate, up)
    },
    |gate, up| gate.min(2.0) * sigmoid(1.702 * gate.min(2.0)) * (up.clamp(-2.0, 2.0) + 1.0),
);
const GELU_AND_TANH: Defined = (
    |ops| {
        let [gate, up] = [ops.gelu(GATE), ops.tanh(UP)];
        ops.multiply(gate, up)
    },
    |gate, up| {
        let inner = std::f64::consts::FRAC_2_PI.sqrt() * (gate + 0.044_715 * gate.powi(3));
        0.5 * gate * (1.0 + inner.tanh()) * up.tanh()
    },
);
const SQUARED_RELU: Defined = (
    |ops| {
        let up = ops.relu(UP);
        ops.multiply(up, up)
    },
    |_, up| up.max(0.0).powi(2),
);

struct Case {
    /// Absent where it is the first half of `up`'s rows, or where the activation has no gate.
    gate: Option<Matrix>,
    up: Matrix,
    down: Matrix,
    activation: Defined,
    input: Vec<f32>,
    /// Each output row that is computed, with its expert.
    rows: Vec<(usize, usize)>,
}

impl Case {
    /// With `extras`, it has biases, scales and clamps, and gate and up share a tensor if they can.
    fn new(
        [gate, up, down]: [Format; 3],
        [width, hidden, outputs]: [usize; 3],
        tokens: usize,
        extras: bool,
    ) -> Self {
        let random = &mut SmallRng::seed_from_u64((width + hidden + tokens) as u64);
        let mut input = floats(tokens * width, -2.0..2.0, random);
        input[..32].fill(0.0);
        let mut matrix = |format, columns, rows| {
            let mut matrix = Matrix::random(format, [columns, rows, EXPERTS], random);
            matrix.biases = extras.then(|| floats(EXPERTS * rows, -1.0..1.0, random));
            matrix.scales = extras.then(|| floats(EXPERTS, 0.5..2.0, random));
            matrix
        };
        let is_merged = extras && gate == up;
        Self {
            gate: (!is_merged).then(|| matrix(gate, width, hidden)),
            up: matrix(up, width, if is_merged { 2 * hidden } else { hidden }),
            down: matrix(down, hidden, outputs),
            activation: if extras { CLAMPED } else { SWIGLU },
            input,
            // Most go to expert 0, so that it can fill more than one tile. Some are another tier's.
            rows: (0..tokens * USED)
                .filter(|row| row % 5 != 3)
                .map(|row| (row, row % USED * random.random_range(1..EXPERTS)))
                .collect(),
        }
    }

    /// The gate's matrix, and the row at which up starts in its own.
    fn layout(&self) -> (Option<&Matrix>, usize) {
        let first = self.up.rows - self.down.columns;
        (
            self.gate.as_ref().or((first > 0).then_some(&self.up)),
            first,
        )
    }

    fn run(&self, kernels: &mut Kernels, rows: &[(usize, usize)]) -> Vec<f32> {
        let ((gate, first), mut activation) = (self.layout(), Activation::default());
        self.activation.0(&mut activation);
        let layer = ExpertLayer {
            gate: gate.map(|gate| gate.projection(0)),
            up: self.up.projection(first),
            activation: &activation,
            down: self.down.projection(0),
        };
        let mut output =
            vec![UNTOUCHED; self.input.len() / self.up.columns * USED * self.down.rows];
        kernels.take_input(&layer, &self.input);
        let assignments = rows.iter().map(|&(output, expert)| Assignment {
            expert,
            input: output / USED,
            output,
        });
        kernels.run(&layer, assignments, &mut output);
        output
    }

    fn reference(&self, (row, expert): (usize, usize), rounds: bool) -> Vec<f64> {
        let times = |matrix: &Matrix, input: &[f64]| {
            matrix.times(
                expert,
                &if rounds {
                    matrix.rounded(input)
                } else {
                    input.to_vec()
                },
            )
        };
        let input = widened(self.input.chunks(self.up.columns).nth(row / USED).unwrap());
        let ((gate, first), ups) = (self.layout(), times(&self.up, &input));
        let gates = gate.map_or_else(|| vec![0.0; ups.len()], |gate| times(gate, &input));
        let hidden = gates
            .iter()
            .zip(&ups[first..])
            .map(|(&gate, &up)| self.activation.1(gate, up));
        times(&self.down, &hidden.collect::<Vec<_>>())
    }

    fn check(&self) {
        let references = [true, false]
            .map(|rounds| Vec::from_iter(self.rows.iter().map(|&row| self.reference(row, rounds))));
        for (name, mut kernels) in every_set(2) {
            let output = self.run(&mut kernels, &self.rows);
            let mut rows: Vec<Option<&[f32]>> = output.chunks(self.down.rows).map(Some).collect();
            let computed: Vec<&[f32]> = self
                .rows
                .iter()
                .filter_map(|&(row, _)| rows[row].take())
                .collect();
            assert!(
                rows.into_iter()
                    .flatten()
                    .flatten()
                    .all(|&value| value == UNTOUCHED)
            );

            // With the same rounding of activations, a row differs only by float32's, unless that
            // tips a value on the edge between two steps.
            let mut errors: Vec<f64> = computed
                .iter()
                .zip(&references[0])
                .map(|(got, rounded)| relative_error(got, rounded))
                .collect();
            errors.sort_by(f64::total_cmp);
            let [rounded, exact] = references
                .each_ref()
                .map(|reference| relative_error(&computed.concat(), &reference.concat()));
            let (median, formats) = (errors[errors.len() / 2], [self.up.format, self.down.format]);
            println!(
                "{name} {formats:?}: median {median:.1e}, rounded {rounded:.1e}, exact {exact:.1e}"
            );
            assert!(median < 1e-5 && rounded < 1e-3 && exact < 0.02);
        }
    }
}

/// The least sizes from these on that the formats allow, so mostly no whole tiles or vectors.
fn shape(formats: [Format; 3], [width, hidden, outputs]: [usize; 3]) -> [usize; 3] {
    let [gate, up, down] = formats.map(|format| format.block().0);
    [
        width.next_multiple_of(gate.max(up)),
        hidden.next_multiple_of(down),
        outputs,
    ]
}

#[test]
fn each_format_agrees_with_float64() {
    for formats in Format::ALL.iter().map(|&format| [format; 3]) {
        Case::new(formats, shape(formats, [91, 27, 5]), 41, false).check();
        Case::new(formats, shape(formats, [345, 281, 43]), 3, true).check();
    }
}

#[test]
fn gate_up_and_down_may_each_have_any_format() {
    for index in 0..Format::ALL.len() {
        let formats = [0, 7, 12].map(|step| Format::ALL[(index + step) % Format::ALL.len()]);
        Case::new(formats, shape(formats, [91, 59, 19]), 5, index % 2 == 0).check();
    }
}

#[test]
fn each_activation_agrees_with_float64() {
    // Unquantised, so that no rounding hides an error.
    let case = || Case::new([Format::F32; 3], [64, 75, 19], 6, false);
    for activation in [SWIGLU, CLAMPED, GELU_AND_TANH] {
        Case {
            activation,
            ..case()
        }
        .check();
        let input = case().input.iter().map(|value| value * 100.0).collect();
        Case {
            activation,
            input,
            ..case()
        }
        .check();
    }
    Case {
        activation: SQUARED_RELU,
        gate: None,
        ..case()
    }
    .check();
}

#[test]
fn a_pair_gives_the_same_bits_alone_in_a_batch_and_on_any_threads() {
    for ((_, mut single), (_, mut several)) in every_set(1).into_iter().zip(every_set(3)) {
        for &format in Format::ALL {
            let case = Case::new([format; 3], shape([format; 3], [600, 32, 43]), 170, true);
            let together = case.run(&mut several, &case.rows);
            for &(row, expert) in case.rows.iter().step_by(37) {
                let alone = case.run(&mut single, &[(row, expert)]);
                assert_eq!(
                    alone[row * 43..][..43],
                    together[row * 43..][..43],
                    "{format:?}"
                );
            }
        }
    }
}

#[test]
fn a_nan_reaches_its_own_token_and_no_later_one() {
    for (_, mut kernels) in every_set(1) {
        for format in [Format::Q8_0, Format::Q4_0, Format::F16] {
            let mut case = Case::new([format; 3], [256, 256, 8], 1, false);
            case.input[200] = f32::NAN;
            assert!(
                case.run(&mut kernels, &case.rows)
                    .iter()
                    .all(|value| value.is_nan())
            );
            // Its shorter rows leave some of the buffers unused.
            let case = Case::new([format; 3], shape([format; 3], [91, 27, 8]), 1, false);
            assert!(
                case.run(&mut kernels, &case.rows)
                    .iter()
                    .all(|value| value.is_finite())
            );
        }
    }
}
