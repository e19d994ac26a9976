//! Attention against float64.

use berth_kernels::{Attention, Heads};
use half::f16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{UNTOUCHED, every_set, floats, relative_error};

fn heads<T>(data: &[T], positions: usize, count: usize, width: usize) -> Heads<'_, T> {
    Heads {
        data,
        width,
        positions,
        count,
        position_stride: count * width,
        head_stride: width,
    }
}

fn wide(bits: u16) -> f64 {
    f16::from_bits(bits).to_f64()
}

fn reference(attention: &Attention, token: usize, head: usize) -> Vec<f64> {
    let Attention {
        queries,
        keys,
        values,
        ..
    } = attention;
    let shared = head / (queries.count / keys.count);
    let row = |of: &Heads<u16>, key: usize| -> Vec<f64> {
        of.data[key * of.position_stride + shared * of.width..][..of.width]
            .iter()
            .map(|&bits| wide(bits))
            .collect()
    };
    let query = &queries.data[token * queries.position_stride + head * queries.width..];
    let mask = attention.mask[token * attention.mask_stride..][..keys.positions]
        .iter()
        .map(|&bits| wide(bits));
    let weight = |(key, bias): (usize, f64)| {
        let product: f64 = row(keys, key)
            .iter()
            .zip(query)
            .map(|(key, &query)| key * f64::from(query))
            .sum();
        (key, (f64::from(attention.scale) * product + bias).exp())
    };
    let weights: Vec<(usize, f64)> = mask
        .enumerate()
        .filter(|(_, bias)| bias.is_finite())
        .map(weight)
        .collect();
    let total = weights.iter().map(|(_, weight)| weight).sum::<f64>()
        + attention
            .sinks
            .map_or(0.0, |sinks| f64::from(sinks[head]).exp());
    let mut result = vec![0.0; values.width];
    for (key, weight) in weights {
        result
            .iter_mut()
            .zip(row(values, key))
            .for_each(|(result, value)| *result += weight / total * value);
    }
    result
}

#[test]
fn attention_agrees_with_float64() {
    // Tokens, keys, heads, heads with keys of their own, and the widths of keys and values.
    let shapes = [
        [1, 150, 16, 8, 64, 64],
        [11, 70, 7, 1, 24, 88],
        [3, 9, 3, 3, 8, 72],
        [2, 131, 8, 1, 128, 40],
        [99, 5, 6, 2, 8, 8],
    ];
    for (index, [tokens, positions, count, shared, key_width, value_width]) in
        shapes.into_iter().enumerate()
    {
        let random = &mut SmallRng::seed_from_u64(index as u64);
        let mut halves = |width: usize| -> Vec<u16> {
            let mut values: Vec<u16> = floats(positions * shared * width, -2.0..2.0, random)
                .into_iter()
                .map(|value| f16::from_f32(value).to_bits())
                .collect();
            // The first key is always hidden, and holds what an unused cell may hold.
            values[..shared * width].fill(f16::NAN.to_bits());
            values
        };
        let (keys, values) = (halves(key_width), halves(value_width));
        let (queries, sinks) = (
            floats(tokens * count * key_width, -2.0..2.0, random),
            floats(count, -1.0..3.0, random),
        );
        let mask_stride = positions + 3;
        let mut bias = |cell: usize| match (cell % mask_stride, random.random_range(0..4)) {
            (0, _) | (_, 0) => f16::NEG_INFINITY,
            (_, 1) => f16::from_f32(-1.5),
            _ => f16::ZERO,
        };
        let mask: Vec<u16> = (0..tokens * mask_stride)
            .map(|cell| bias(cell).to_bits())
            .collect();
        let attention = Attention {
            queries: heads(&queries, tokens, count, key_width),
            keys: heads(&keys, positions, shared, key_width),
            values: heads(&values, positions, shared, value_width),
            mask: &mask,
            mask_stride,
            scale: 0.4,
            sinks: (index % 2 == 1).then_some(&sinks),
        };
        let expected: Vec<f64> = (0..tokens * count)
            .flat_map(|row| reference(&attention, row / count, row % count))
            .collect();
        for (name, kernels) in [1, 3].into_iter().flat_map(every_set) {
            let mut output = vec![UNTOUCHED; expected.len()];
            kernels.attend(&attention, &mut output);
            let error = relative_error(&output, &expected);
            assert!(error < 1e-5, "{name}, shape {index}: {error}");
        }
    }
}
