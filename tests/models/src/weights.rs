//! Random weights. A quantised block is random bytes under a chosen scale, which is as fast as
//! the disk and reaches every bit pattern.

use std::io::{self, Write};

use berth_store::gguf::{TensorShape, TensorType};
use half::f16;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, RngCore};

use crate::tokenizer::CONTROL_IDS;

#[derive(Clone, Copy, Debug)]
pub enum Fill {
    /// `spread` is the standard deviation. Quantised types are always centred on zero.
    Around { centre: f32, spread: f32 },
    /// A row for each expert. Longer rows win more often.
    Router { skew: f32 },
    /// A row for each token. Those of control tokens are zero, so that others outbid them.
    Output,
}

pub fn write(
    shape: &TensorShape,
    fill: Fill,
    rng: &mut SmallRng,
    out: &mut impl Write,
) -> io::Result<()> {
    let rows: u64 = shape.dims[1..].iter().product();
    let unit = 1.0 / (shape.dims[0] as f32).sqrt();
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
        _ => {
            for block in row.chunks_exact_mut(kind.block_bytes() as usize) {
                scale_block(kind, spread * (0.75 + rng.random::<f32>() / 2.0), block);
            }
        }
    }
}

/// Each divisor is the standard deviation of a random block of that type at a scale of one.
fn scale_block(kind: TensorType, spread: f32, block: &mut [u8]) {
    let put = |block: &mut [u8], at: usize, scale: f32| {
        block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    };
    match kind {
        TensorType::Q8_0 => {
            // No quantiser writes -128, and kernels may count on that.
            block
                .iter_mut()
                .for_each(|byte| *byte = (*byte as i8).max(-127) as u8);
            put(block, 0, spread / 73.9);
        }
        // Its values lean to one side, which a random sign evens out.
        TensorType::Q4_0 => put(block, 0, spread.copysign(f32::from(block[1] as i8)) / 4.64),
        TensorType::Q4_K | TensorType::Q5_K => {
            let (divisor, mean) = if kind == TensorType::Q4_K {
                (258.0, 7.5)
            } else {
                (527.0, 15.5)
            };
            put(block, 0, spread / divisor);
            put(block, 2, spread / divisor * mean);
        }
        TensorType::Q6_K => put(block, 208, spread / 1366.0),
        // The scale is two to the power of this byte less 128, for values of 0 to 12.
        TensorType::MXFP4 => {
            block[0] = ((spread / 5.85).to_bits() >> 23) as u8 + 1 + (block[0] & 1)
        }
        _ => panic!("{kind} weights cannot be generated"),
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
