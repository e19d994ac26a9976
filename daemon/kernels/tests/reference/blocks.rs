//! Random weights in each format, and their values by the engine's own definition.

use std::ffi::CStr;

use berth_ggml::sys;
use berth_kernels::Format;
use half::{bf16, f16};
use rand::Rng;
use rand::rngs::SmallRng;

/// Where a block's 16-bit floats lie.
fn float_fields(format: Format) -> &'static [usize] {
    match format {
        Format::Q4_1 | Format::Q5_1 | Format::Q4K | Format::Q5K => &[0, 2],
        Format::Q2K => &[80, 82],
        Format::Q3K => &[108],
        Format::Q6K => &[208],
        _ => &[0],
    }
}

/// Sets a block's floats near `unit`, and leaves its other bits.
pub fn scale(format: Format, block: &mut [u8], unit: f32, random: &mut SmallRng) {
    let mut value =
        |unit: f32| unit * random.random_range(1.0..3.0) * [1.0, -1.0][random.random_range(0..2)];
    match format {
        Format::F32 => block.copy_from_slice(&value(unit).to_le_bytes()),
        Format::Bf16 => block.copy_from_slice(&bf16::from_f32(value(unit)).to_le_bytes()),
        Format::Mxfp4 => block[0] = (value(unit).abs().to_bits() >> 23) as u8,
        _ => {
            // An offset is about as large as the values that it centres.
            for (&at, size) in float_fields(format).iter().zip([1.0, 4.0]) {
                block[at..at + 2].copy_from_slice(&f16::from_f32(value(unit * size)).to_le_bytes());
            }
        }
    }
}

/// Every bit is random but those of the floats, which keep weights near `size`.
pub fn random(format: Format, count: usize, size: f32, random: &mut SmallRng) -> Vec<u8> {
    let mut blocks = |count: usize, unit: f32| {
        let mut bytes = vec![0; format.row_bytes(count)];
        random.fill(&mut bytes[..]);
        (bytes.chunks_mut(format.block().1)).for_each(|block| scale(format, block, unit, random));
        bytes
    };
    let squares: f64 = values(format, &blocks(1024, 1.0))
        .iter()
        .map(|value| value * value)
        .sum();
    blocks(count, size / (squares / 1024.0).sqrt() as f32)
}

pub fn values(format: Format, bytes: &[u8]) -> Vec<f64> {
    if format == Format::F32 {
        return bytes
            .as_chunks()
            .0
            .iter()
            .map(|&value| f32::from_le_bytes(value).into())
            .collect();
    }
    let (count, length) = format.block();
    let mut values = vec![0f32; bytes.len() / length * count];
    #[allow(unsafe_code)]
    // SAFETY: the types exist and have static names, and the sizes are checked against the type's.
    unsafe {
        let mut all = (0..sys::GGML_TYPE_COUNT).map(|kind| &*sys::ggml_get_type_traits(kind));
        let named = |traits: &&sys::ggml_type_traits| {
            CStr::from_ptr(traits.type_name).to_bytes() == format.name().as_bytes()
        };
        let traits = all.find(named).expect("the engine knows the name");
        assert_eq!(
            (traits.blck_size as usize, traits.type_size),
            format.block()
        );
        traits.to_float.unwrap()(
            bytes.as_ptr().cast(),
            values.as_mut_ptr(),
            values.len() as i64,
        );
    }
    values.into_iter().map(f64::from).collect()
}
