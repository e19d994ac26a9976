//! Fills tensors with random weights.

use std::io::{self, Write};

use berth_store::gguf::{TensorShape, TensorType};
use half::{bf16, f16};
use rand::rngs::SmallRng;
use rand::seq::{SliceRandom, index};
use rand::{Rng, RngCore};

use crate::blocks;
use crate::tokenizer::CONTROL_IDS;

#[derive(Clone, Copy, Debug)]
pub enum Fill {
    /// `spread` is the standard deviation. Quantised types are always centred on zero.
    Around { centre: f32, spread: f32 },
    /// A row for each expert. Longer rows win more often.
    Router { skew: f32 },
    /// A row for each token. Those of control tokens are zero, so that others outbid them.
    Output,
    /// Floats that depend on their place, which runs from 0 to just under 1.
    Curve(fn(f32) -> f32),
    /// Each row holds different numbers of experts, as integers.
    Choices { experts: u32 },
}

pub fn write(
    shape: &TensorShape,
    fill: Fill,
    rng: &mut SmallRng,
    out: &mut impl Write,
) -> io::Result<()> {
    let rows: u64 = shape.dims[1..].iter().product();
    let columns = shape.dims[0];
    let unit = 1.0 / (columns as f32).sqrt();
    let mut ranks = Vec::new();
    if let Fill::Router { .. } = fill {
        ranks.extend(0..rows);
        ranks.shuffle(rng);
    }
    let row_bytes = shape
        .kind
        .bytes(&shape.dims[..1])
        .expect("the writer has checked the shape") as usize;
    let mut buffer = Vec::new();
    for row in 0..rows {
        let start = buffer.len();
        buffer.resize(start + row_bytes, 0);
        let (centre, spread) = match fill {
            Fill::Around { centre, spread } => (centre, spread),
            Fill::Router { skew } => (
                0.0,
                unit * (-skew * ranks[row as usize] as f32 / rows as f32).exp(),
            ),
            Fill::Output if CONTROL_IDS.contains(&(row as u32)) => continue,
            Fill::Output => (0.0, 3.0 * unit),
            Fill::Curve(curve) => {
                let places = row * columns..(row + 1) * columns;
                let values = places.map(|place| curve(place as f32 / (rows * columns) as f32));
                buffer.splice(start.., values.flat_map(f32::to_le_bytes));
                continue;
            }
            Fill::Choices { experts } => {
                let chosen = index::sample(rng, experts as usize, columns as usize).into_iter();
                buffer.splice(start.., chosen.flat_map(|id| (id as i32).to_le_bytes()));
                continue;
            }
        };
        random_row(shape.kind, centre, spread, rng, &mut buffer[start..]);
        if buffer.len() >= 1 << 18 {
            out.write_all(&buffer)?;
            buffer.clear();
        }
    }
    out.write_all(&buffer)
}

fn random_row(kind: TensorType, centre: f32, spread: f32, rng: &mut SmallRng, row: &mut [u8]) {
    // Uniform, with a standard deviation of `spread`.
    let value = |bits: [u8; 2]| {
        centre + spread * 3f32.sqrt() * f32::from(i16::from_le_bytes(bits)) / 32768.0
    };
    rng.fill_bytes(row);
    match kind {
        TensorType::F32 => {
            for bytes in row.as_chunks_mut::<4>().0 {
                *bytes = value([bytes[0], bytes[1]]).to_le_bytes();
            }
        }
        TensorType::F16 => {
            for bytes in row.as_chunks_mut::<2>().0 {
                *bytes = f16::from_f32(value(*bytes)).to_le_bytes();
            }
        }
        TensorType::BF16 => {
            for bytes in row.as_chunks_mut::<2>().0 {
                *bytes = bf16::from_f32(value(*bytes)).to_le_bytes();
            }
        }
        _ => {
            for block in row.chunks_exact_mut(kind.block_bytes() as usize) {
                blocks::scale(kind, spread * (0.75 + rng.random::<f32>() / 2.0), block);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    /// The share of uses that go to the most used quarter of 128 experts, 8 to a token.
    fn top_quarter(skew: f32) -> f32 {
        const TOKENS: usize = 400;
        let mut rng = SmallRng::seed_from_u64(1);
        let shape = TensorShape {
            name: String::new(),
            kind: TensorType::F32,
            dims: vec![256, 128],
        };
        let mut bytes = Vec::new();
        write(&shape, Fill::Router { skew }, &mut rng, &mut bytes).unwrap();
        let router: Vec<_> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_le_bytes(bytes))
            .collect();
        let mut uses = [0; 128];
        for _ in 0..TOKENS {
            let input: Vec<f32> = (0..256).map(|_| rng.random_range(-1.0..1.0)).collect();
            let score = |row: &[f32]| {
                row.iter()
                    .zip(&input)
                    .map(|(weight, x)| weight * x)
                    .sum::<f32>()
            };
            let mut scores: Vec<_> = router.chunks(256).map(score).enumerate().collect();
            scores.sort_by(|a, b| b.1.total_cmp(&a.1));
            scores[..8]
                .iter()
                .for_each(|&(expert, _)| uses[expert] += 1);
        }
        uses.sort();
        uses[96..].iter().sum::<u32>() as f32 / (8 * TOKENS) as f32
    }

    #[test]
    fn skew_gathers_the_uses_on_few_experts() {
        let (even, skewed) = (top_quarter(0.0), top_quarter(3.0));
        assert!(
            even < 0.35 && (0.75..0.85).contains(&skewed),
            "{even} and {skewed}"
        );
    }
}
