//! Attention against float64.

use berth_kernels::{Attention, Format, KvCache};
use half::f16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{UNTOUCHED, blocks, every_set, floats, heads, relative_error};

fn reference(attention: &Attention) -> Vec<f64> {
    let Attention {
        queries,
        keys,
        values,
        ..
    } = attention;
    // By position, and then by head.
    let [key_rows, value_rows] = [keys, values].map(|KvCache { format, heads }| {
        let rows = heads.data.chunks(heads.head_stride);
        Vec::from_iter(
            rows.map(|row| blocks::values(*format, &row[..format.row_bytes(heads.width)])),
        )
    });
    let result = |(index, query): (usize, &[f32])| {
        let (token, head) = (index / queries.count, index % queries.count);
        let row = |key: usize| key * keys.heads.count + head / (queries.count / keys.heads.count);
        let weight = |(key, bias): (usize, f64)| {
            let product: f64 = key_rows[row(key)]
                .iter()
                .zip(query)
                .map(|(key, &query)| key * f64::from(query))
                .sum();
            let score = f64::from(attention.scale) * product;
            let score = attention
                .soft_cap
                .map(f64::from)
                .map_or(score, |cap| cap * (score / cap).tanh());
            (key, (score + bias).exp())
        };
        let mask = attention.mask[token * attention.mask_stride..][..keys.heads.positions].iter();
        let biases = mask.map(|&bits| f16::from_bits(bits).to_f64()).enumerate();
        let weights: Vec<(usize, f64)> = biases
            .filter(|(_, bias)| bias.is_finite())
            .map(weight)
            .collect();
        let total = weights.iter().map(|(_, weight)| weight).sum::<f64>()
            + attention
                .sinks
                .map_or(0.0, |sinks| f64::from(sinks[head]).exp());
        let mut result = vec![0.0; values.heads.width];
        for (key, weight) in weights {
            (result.iter_mut().zip(&value_rows[row(key)]))
                .for_each(|(result, value)| *result += weight / total * value);
        }
        result
    };
    queries
        .data
        .chunks(queries.width)
        .enumerate()
        .flat_map(result)
        .collect()
}

#[derive(Clone, Copy, Debug)]
enum Mask {
    /// Any key is hidden, biased or plain.
    Random,
    /// Two sequences, whose keys lie in turns. Each token sees a window of its own.
    Causal,
}

struct Case {
    format: Format,
    /// Tokens, keys, heads, heads with keys of their own, and the widths of keys and values.
    shape: [usize; 6],
    queries: Vec<f32>,
    keys: Vec<u8>,
    /// Absent where they are the first columns of the keys.
    values: Option<Vec<u8>>,
    mask: Vec<u16>,
    sinks: Option<Vec<f32>>,
    soft_cap: Option<f32>,
}

impl Case {
    fn new(format: Format, shape: [usize; 6], mask: Mask, random: &mut SmallRng) -> Self {
        let [tokens, positions, count, shared, key_width, value_width] = shape;
        let mut rows = |width: usize| {
            let mut bytes = blocks::random(format, positions * shared * width, 1.0, random);
            // The first key is always hidden, and holds the NaN that an unused cell may hold.
            bytes[..format.row_bytes(shared * width)].fill(0xff);
            bytes
        };
        let (keys, values) = (rows(key_width), Some(rows(value_width)));
        let stride = positions + 3;
        let mut bias = |token: usize, key: usize| match (mask, random.random_range(0..4)) {
            _ if key == 0 => f16::NEG_INFINITY,
            (Mask::Random, 0) => f16::NEG_INFINITY,
            (Mask::Random, 1) => f16::from_f32(-1.5),
            (Mask::Random, _) => f16::ZERO,
            (Mask::Causal, _) => {
                let age = (positions + token).checked_sub(tokens + key);
                let is_own = key.is_multiple_of(5) == (token < tokens / 4);
                if is_own && age.is_some_and(|age| age < 190) {
                    f16::ZERO
                } else {
                    f16::NEG_INFINITY
                }
            }
        };
        let mask = (0..tokens * stride)
            .map(|cell| bias(cell / stride, cell % stride).to_bits())
            .collect();
        let queries = floats(tokens * count * key_width, -2.0..2.0, random);
        Self {
            format,
            shape,
            queries,
            keys,
            values,
            mask,
            sinks: None,
            soft_cap: None,
        }
    }

    fn attention(&self) -> Attention<'_> {
        let ([_, positions, count, shared, key_width, value_width], format) =
            (self.shape, self.format);
        let cache = |data, width, length| KvCache {
            format,
            heads: heads(data, shared, width, format.row_bytes(length)),
        };
        Attention {
            queries: heads(&self.queries, count, key_width, key_width),
            keys: cache(&self.keys, key_width, key_width),
            values: match &self.values {
                Some(values) => cache(values, value_width, value_width),
                None => cache(&self.keys, value_width, key_width),
            },
            mask: &self.mask,
            mask_stride: positions + 3,
            scale: 0.4,
            soft_cap: self.soft_cap,
            sinks: self.sinks.as_deref(),
        }
    }

    /// Where the reference is NaN, the result must be too.
    fn check(&self) {
        let attention = self.attention();
        let mut expected = reference(&attention);
        let spoilt: Vec<bool> = expected.iter().map(|value| value.is_nan()).collect();
        expected.retain(|value| !value.is_nan());
        for (name, mut kernels) in [1, 3].into_iter().flat_map(every_set) {
            let mut output = vec![UNTOUCHED; spoilt.len()];
            kernels.attend(&attention, &mut output);
            let case = format!("{name}, {:?}, {:?}", self.format, self.shape);
            assert!(
                output
                    .iter()
                    .map(|value| value.is_nan())
                    .eq(spoilt.iter().copied()),
                "{case}"
            );
            output.retain(|value| !value.is_nan());
            let error = relative_error(&output, &expected);
            assert!(error < 1e-5, "{case}: {error}");
        }
    }
}

#[test]
fn attention_agrees_with_float64() {
    let shapes: [[usize; 6]; _] = [
        [1, 150, 16, 8, 64, 64],
        [11, 70, 7, 1, 24, 88],
        [3, 9, 3, 3, 8, 72],
        [2, 131, 8, 1, 128, 40],
        [99, 5, 6, 2, 8, 8],
        [70, 300, 4, 2, 21, 13],
        [1, 300, 100, 1, 32, 32],
    ];
    let random = &mut SmallRng::seed_from_u64(0);
    for (format, mask) in KvCache::FORMATS
        .into_iter()
        .flat_map(|format| [(format, Mask::Random), (format, Mask::Causal)])
    {
        for (index, mut shape) in shapes.into_iter().enumerate() {
            (shape[4..].iter_mut())
                .for_each(|width| *width = width.next_multiple_of(format.block().0));
            Case {
                sinks: (index % 2 == 1).then(|| floats(shape[2], -1.0..3.0, random)),
                soft_cap: (index % 3 == 0).then_some(5.0),
                ..Case::new(format, shape, mask, random)
            }
            .check();
        }
    }
}

#[test]
fn latent_values_are_the_first_columns_of_the_keys() {
    let random = &mut SmallRng::seed_from_u64(1);
    for format in KvCache::FORMATS {
        for (tokens, heads) in [(1, 4), (1, 40), (9, 20)] {
            let case = Case::new(
                format,
                [tokens, 140, heads, 1, 96, 64],
                Mask::Causal,
                random,
            );
            Case {
                values: None,
                ..case
            }
            .check();
        }
    }
}

#[test]
fn a_nan_reaches_only_the_tokens_that_see_it() {
    let random = &mut SmallRng::seed_from_u64(2);
    for (mask, in_key) in [Mask::Random, Mask::Causal]
        .into_iter()
        .flat_map(|mask| [(mask, true), (mask, false)])
    {
        let mut case = Case::new(Format::F16, [40, 100, 2, 1, 16, 16], mask, random);
        let rows = if in_key {
            &mut case.keys
        } else {
            case.values.as_mut().unwrap()
        };
        rows[81 * 32..][..32].fill(0xff);
        case.check();
    }
}
