//! Quantised blocks. One is random bytes under a chosen scale, which is as fast as the disk and
//! reaches every bit pattern.

use berth_store::gguf::TensorType::{self, *};
use half::f16;

/// The types that a generated matrix can have.
pub const WEIGHT_TYPES: [TensorType; 22] = [
    F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, MXFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL,
    IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S,
];

/// `wanted`, or what the engine's quantiser falls back to if a row is not whole blocks of it.
pub fn fitting(wanted: TensorType, row: u32) -> TensorType {
    let fallback = match wanted {
        IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_XS => IQ4_NL,
        Q2_K | Q3_K => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        other => other,
    };
    let fits = |kind: &TensorType| u64::from(row).is_multiple_of(kind.block_values());
    [wanted, fallback].into_iter().find(fits).unwrap_or(F16)
}

/// How a type's values are centred on zero.
enum Centre {
    Already,
    /// They lean to one side, which a scale of random sign evens out.
    BySign,
    /// The scale is followed by an offset of this many scales.
    ByOffset(f32),
}

/// Gives a block of random bytes values with a standard deviation of `spread`.
pub fn scale(kind: TensorType, spread: f32, block: &mut [u8]) {
    use Centre::*;
    // Where the scale lies, and the standard deviation of a random block at a scale of one.
    let (at, deviation, centre) = match kind {
        // The scale is two to the power of this byte less 128, for values of 0 to 12.
        MXFP4 => return block[0] = ((spread / 5.85).to_bits() >> 23) as u8 + 1 + (block[0] & 1),
        Q8_0 => {
            // No quantiser writes -128, and kernels may count on that.
            for byte in block.iter_mut() {
                *byte = (*byte as i8).max(-127) as u8;
            }
            (0, 73.9, Already)
        }
        Q4_0 => (0, 4.64, BySign),
        Q4_1 => (0, 4.61, ByOffset(-7.5)),
        Q5_0 => (0, 9.25, BySign),
        Q5_1 => (0, 9.23, ByOffset(-15.5)),
        Q2_K => (80, 13.9, ByOffset(1.5)),
        Q3_K => (108, 43.3, Already),
        Q4_K => (0, 258.0, ByOffset(7.5)),
        Q5_K => (0, 527.0, ByOffset(15.5)),
        Q6_K => (208, 1366.0, Already),
        IQ4_NL => (0, 67.4, BySign),
        IQ4_XS => (0, 1246.0, Already),
        IQ3_S => (0, 140.0, Already),
        IQ3_XXS => (0, 142.0, Already),
        IQ2_S => (0, 56.4, Already),
        IQ2_XS => (0, 55.9, Already),
        IQ2_XXS => (0, 53.4, Already),
        IQ1_S => (0, 7.2, Already),
        _ => panic!("{kind} weights cannot be generated"),
    };
    let (scale, random_sign) = (spread / deviation, f32::from(block[at + 1] as i8));
    let mut put = |at: usize, value: f32| {
        block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    };
    match centre {
        Already => put(at, scale),
        BySign => put(at, scale.copysign(random_sign)),
        ByOffset(scales) => {
            put(at, scale);
            put(at + 2, scale * scales);
        }
    }
}
