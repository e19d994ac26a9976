//! Each kernel against a float64 reference, on every instruction set that this CPU has.

mod attention;
mod blocks;

use berth_kernels::{Activation, Format, Instructions, Kernels, Layer, Projection};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const EXPERTS: usize = 3;
const USED: usize = 2;
/// Marks output that must be left alone.
const UNTOUCHED: f32 = 12345.0;

struct Matrix {
    format: Format,
    columns: usize,
    rows: usize,
    bytes: Vec<u8>,
    values: Vec<f64>,
    biases: Option<Vec<f32>>,
    scales: Option<Vec<f32>>,
}

fn floats(count: usize, range: std::ops::Range<f32>, random: &mut SmallRng) -> Vec<f32> {
    (0..count)
        .map(|_| random.random_range(range.clone()))
        .collect()
}

impl Matrix {
    fn new(
        format: Format,
        columns: usize,
        rows: usize,
        extras: bool,
        random: &mut SmallRng,
    ) -> Self {
        let bytes = blocks::random(
            format,
            EXPERTS * rows * columns,
            2.0 / (columns as f32).sqrt(),
            random,
        );
        let biases = extras.then(|| floats(EXPERTS * rows, -1.0..1.0, random));
        let scales = extras.then(|| floats(EXPERTS, 0.5..2.0, random));
        Self {
            format,
            columns,
            rows,
            values: blocks::values(format, &bytes),
            bytes,
            biases,
            scales,
        }
    }

    fn projection(&self, first_row: usize) -> Projection<'_> {
        let Self {
            format,
            columns,
            rows,
            ..
        } = *self;
        Projection {
            format,
            weights: &self.bytes,
            columns,
            rows,
            first_row,
            biases: self.biases.as_deref(),
            scales: self.scales.as_deref(),
        }
    }

    fn times(&self, expert: usize, input: &[f64]) -> Vec<f64> {
        let row = |row: usize| {
            let product: f64 = self.values[row * self.columns..]
                .iter()
                .zip(input)
                .map(|(weight, value)| weight * value)
                .sum();
            let scale = self.scales.as_ref().map_or(1.0, |scales| scales[expert]);
            product * f64::from(scale)
                + f64::from(self.biases.as_ref().map_or(0.0, |biases| biases[row]))
        };
        (expert * self.rows..(expert + 1) * self.rows)
            .map(row)
            .collect()
    }
}

fn to_8_bits(values: &[f64]) -> Vec<f64> {
    let group = |group: &[f64]| {
        let step = group
            .iter()
            .fold(f64::MIN_POSITIVE, |peak, value| peak.max(value.abs()))
            / 127.0;
        group
            .iter()
            .map(|value| (value / step).round() * step)
            .collect::<Vec<_>>()
    };
    values.chunks(32).flat_map(group).collect()
}

/// Gate and up share a tensor, gate first.
struct Case {
    gate_up: Matrix,
    down: Matrix,
    activation: Activation,
    input: Vec<f32>,
    /// Each output row that is computed, with its expert.
    rows: Vec<(usize, usize)>,
}

impl Case {
    fn new(
        formats: [Format; 2],
        [width, hidden, outputs]: [usize; 3],
        tokens: usize,
        extras: bool,
    ) -> Self {
        let random = &mut SmallRng::seed_from_u64((width + hidden + tokens) as u64);
        let mut input = floats(tokens * width, -2.0..2.0, random);
        input[..32].fill(0.0);
        Self {
            gate_up: Matrix::new(formats[0], width, 2 * hidden, extras, random),
            down: Matrix::new(formats[1], hidden, outputs, extras, random),
            activation: if extras {
                Activation::ClampedSwiGlu {
                    alpha: 1.702,
                    limit: 2.0,
                }
            } else {
                Activation::SwiGlu
            },
            input,
            // Most go to expert 0, so that it fills more than one tile. Some are another tier's.
            rows: (0..tokens * USED)
                .filter(|row| row % 5 != 3)
                .map(|row| (row, row % USED * random.random_range(1..EXPERTS)))
                .collect(),
        }
    }

    fn run(&self, kernels: &mut Kernels, rows: &[(usize, usize)]) -> Vec<f32> {
        let (gate, up) = (
            self.gate_up.projection(0),
            self.gate_up.projection(self.down.columns),
        );
        let layer = Layer {
            gate,
            up,
            activation: self.activation,
            down: self.down.projection(0),
        };
        let mut output = vec![UNTOUCHED; self.input.len() / gate.columns * USED * self.down.rows];
        kernels.take_input(&gate, &self.input);
        kernels.run(&layer, rows.iter().copied(), USED, &mut output);
        output
    }

    fn reference(&self, (row, expert): (usize, usize), round: fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
        let input: Vec<f64> = self
            .input
            .chunks(self.gate_up.columns)
            .nth(row / USED)
            .unwrap()
            .iter()
            .map(|&value| value.into())
            .collect();
        let both = self.gate_up.times(expert, &round(&input));
        let (gates, ups) = both.split_at(self.down.columns);
        let activate = |(&gate, &up): (&f64, &f64)| match self.activation {
            Activation::SwiGlu => gate / (1.0 + (-gate).exp()) * up,
            Activation::ClampedSwiGlu { alpha, limit } => {
                let (alpha, limit) = (f64::from(alpha), f64::from(limit));
                gate.min(limit) / (1.0 + (-alpha * gate.min(limit)).exp())
                    * (up.clamp(-limit, limit) + 1.0)
            }
        };
        self.down.times(
            expert,
            &round(&gates.iter().zip(ups).map(activate).collect::<Vec<_>>()),
        )
    }
}

fn relative_error(got: &[f32], reference: &[f64]) -> f64 {
    let squares: f64 = got
        .iter()
        .zip(reference)
        .map(|(&got, reference)| (f64::from(got) - reference).powi(2))
        .sum();
    (squares / reference.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

fn every_set(threads: usize) -> Vec<(&'static str, Kernels)> {
    let sets = Instructions::available();
    println!(
        "instruction sets: {:?}",
        sets.iter().map(|set| set.name()).collect::<Vec<_>>()
    );
    sets.into_iter()
        .map(|set| (set.name(), Kernels::new(set, threads)))
        .collect()
}

/// Sizes that are not whole blocks, tiles or vectors, as far as the format allows.
fn shapes(format: Format) -> [[usize; 3]; 2] {
    if format.block().0 == 32 {
        [[96, 32, 1], [352, 288, 43]]
    } else {
        [[256, 256, 1], [512, 768, 43]]
    }
}

#[test]
fn each_format_agrees_with_float64() {
    let mut sets = every_set(2);
    let formats = Format::ALL
        .map(|format| [format; 2])
        .into_iter()
        .chain([[Format::Q4K, Format::Q6K]]);
    for (formats, shape) in
        formats.flat_map(|formats| shapes(formats[0]).map(|shape| (formats, shape)))
    {
        let (tokens, extras) = if shape[2] == 1 {
            (41, false)
        } else {
            (3, true)
        };
        let case = Case::new(formats, shape, tokens, extras);
        let references = [to_8_bits, <[f64]>::to_vec].map(|round| {
            case.rows
                .iter()
                .map(|&row| case.reference(row, round))
                .collect::<Vec<_>>()
        });
        for (name, kernels) in &mut sets {
            let output = case.run(kernels, &case.rows);
            let mut rows: Vec<Option<&[f32]>> = output.chunks(shape[2]).map(Some).collect();
            let computed: Vec<&[f32]> = case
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
            let median = errors[errors.len() / 2];
            println!(
                "{name} {formats:?} {shape:?}: median {median:.1e}, rounded {rounded:.1e}, exact {exact:.1e}"
            );
            assert!(median < 1e-5 && rounded < 1e-3 && exact < 0.02);
        }
    }
}

#[test]
fn a_pair_gives_the_same_bits_alone_in_a_batch_and_on_any_threads() {
    for ((_, mut single), (_, mut several)) in every_set(1).into_iter().zip(every_set(3)) {
        for format in Format::ALL {
            let case = Case::new([format; 2], [256, 256, 43], 140, true);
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
fn a_plain_matrix_agrees_with_float64() {
    let (mut sets, random) = (every_set(2), &mut SmallRng::seed_from_u64(1));
    for (format, tokens) in Format::ALL.into_iter().zip([1, 35, 2, 67, 1]) {
        let columns = 9 * format.block().0;
        let (matrix, input) = (
            Matrix::new(format, columns, 77, false, random),
            floats(tokens * columns, -2.0..2.0, random),
        );
        let rounded = to_8_bits(&input.iter().map(|&value| value.into()).collect::<Vec<_>>());
        // Already on the 8-bit steps, so that no value can be tipped to the other side of one.
        let input: Vec<f32> = rounded.iter().map(|&value| value as f32).collect();
        let reference: Vec<f64> = rounded
            .chunks(columns)
            .flat_map(|row| matrix.times(0, row))
            .collect();
        for (name, kernels) in &mut sets {
            let mut output = vec![UNTOUCHED; tokens * 77];
            kernels.take_input(&matrix.projection(0), &input);
            kernels.multiply(&matrix.projection(0), &mut output);
            let error = relative_error(&output, &reference);
            assert!(error < 1e-5, "{name} {format:?}: {error}");
        }
    }
}

#[test]
fn each_row_gets_its_own_factor() {
    let random = &mut SmallRng::seed_from_u64(2);
    for (_, kernels) in every_set(2) {
        for count in [0, 3, 70] {
            let (mut rows, factors) = (
                floats(count * 13, -1.0..1.0, random),
                floats(count, 0.0..1.0, random),
            );
            let expected: Vec<f32> = rows
                .iter()
                .enumerate()
                .map(|(index, value)| value * factors[index / 13])
                .collect();
            kernels.scale_rows(&mut rows, &factors);
            assert_eq!(rows, expected);
        }
    }
}

#[test]
fn the_largest_values_do_not_overflow() {
    for (format, sign) in Format::ALL
        .into_iter()
        .flat_map(|format| [(format, 1.0), (format, -1.0)])
    {
        let mut case = Case::new([format; 2], [256, 256, 8], 2, false);
        case.input.fill(sign / 8.0);
        let (values, largest) = match format {
            Format::Q4K => (16..144, 0xff),
            Format::Q5K => (16..176, 0xff),
            Format::Q6K => (0..192, 0xff),
            Format::Q8_0 => (2..34, 0x80),
            Format::Mxfp4 => (1..17, 0x77),
        };
        case.gate_up
            .bytes
            .chunks_mut(format.block().1)
            .for_each(|block| block[values.clone()].fill(largest));
        case.gate_up.values = blocks::values(format, &case.gate_up.bytes);
        for (name, mut kernels) in every_set(1) {
            let error = relative_error(
                &case.run(&mut kernels, &case.rows)[..8],
                &case.reference(case.rows[0], to_8_bits),
            );
            assert!(error < 1e-3, "{name} {format:?} {sign}: {error}");
        }
    }
}

#[test]
fn a_nan_reaches_its_own_token_and_no_later_one() {
    for (_, mut kernels) in every_set(1) {
        let mut case = Case::new([Format::Q8_0; 2], [256, 256, 8], 1, false);
        case.input[200] = f32::NAN;
        assert!(
            case.run(&mut kernels, &case.rows)
                .iter()
                .all(|value| value.is_nan())
        );
        // Its shorter rows leave the end of each block unused.
        let case = Case::new([Format::Q8_0; 2], [96, 32, 8], 1, false);
        assert!(
            case.run(&mut kernels, &case.rows)
                .iter()
                .all(|value| value.is_finite())
        );
    }
}
