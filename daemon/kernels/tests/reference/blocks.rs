//! Random weights in each format, and their values by the format's definition, one at a time.

use berth_kernels::Format;
use half::f16;
use rand::Rng;
use rand::rngs::SmallRng;

/// Every bit is random but those of the floats, which keep weights near `size`.
pub fn random(format: Format, values: usize, size: f32, random: &mut SmallRng) -> Vec<u8> {
    let mut bytes = vec![0; format.row_bytes(values)];
    random.fill(&mut bytes[..]);
    for block in bytes.chunks_mut(format.block().1) {
        let mut set = |at: usize, largest: f32| {
            block[at..at + 2].copy_from_slice(
                &f16::from_f32(size / largest * random.random_range(1.0..3.0)).to_le_bytes(),
            );
        };
        match format {
            Format::Q4K | Format::Q5K => {
                set(0, if format == Format::Q4K { 480.0 } else { 960.0 });
                set(2, 64.0);
            }
            Format::Q6K => set(208, 4096.0),
            Format::Q8_0 => set(0, 128.0),
            Format::Mxfp4 => block[0] = (125.0 + size.log2()) as u8 + block[0] % 3,
        }
    }
    bytes
}

fn half(block: &[u8], at: usize) -> f64 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f64()
}

fn value(format: Format, block: &[u8], index: usize) -> f64 {
    let (group, within) = (index / 32, index % 32);
    match format {
        Format::Q4K | Format::Q5K => {
            let packed = &block[4..16];
            let (scale, offset) = match group {
                0..4 => (packed[group] & 63, packed[group + 4] & 63),
                _ => (
                    packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
                    packed[group + 4] >> 4 | packed[group] >> 6 << 4,
                ),
            };
            let low = block[block.len() - 128 + group / 2 * 32 + within] >> (group % 2 * 4) & 15;
            let top = if format == Format::Q5K {
                block[16 + within] >> group & 1
            } else {
                0
            };
            half(block, 0) * f64::from(scale) * f64::from(top << 4 | low)
                - half(block, 2) * f64::from(offset)
        }
        Format::Q6K => {
            let low = block[group / 4 * 64 + group % 2 * 32 + within] >> (group % 4 / 2 * 4) & 15;
            let top = block[128 + group / 4 * 32 + within] >> (group % 4 * 2) & 3;
            half(block, 208)
                * f64::from(block[192 + index / 16] as i8)
                * (f64::from(top << 4 | low) - 32.0)
        }
        Format::Q8_0 => half(block, 0) * f64::from(block[2 + index] as i8),
        Format::Mxfp4 => {
            let code = block[1 + index % 16] >> (index / 16 * 4) & 15;
            let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
            (if code < 8 { size } else { -size }) * 2f64.powi(i32::from(block[0]) - 127)
        }
    }
}

pub fn values(format: Format, bytes: &[u8]) -> Vec<f64> {
    let (count, length) = format.block();
    bytes
        .chunks(length)
        .flat_map(|block| (0..count).map(move |index| value(format, block, index)))
        .collect()
}
