//! Converts rows between the three float types.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;

use crate::gguf::TensorType;

/// Each has the engine's number for a file that is mostly of its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32 = 0,
    F16 = 1,
    Bf16 = 32,
}

impl Precision {
    /// `None` for a quantised type.
    pub fn named(quant: &str) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16]
            .into_iter()
            .find(|precision| precision.kind().name() == quant)
    }

    pub(super) fn of(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::F32 => Some(Self::F32),
            Dtype::F16 => Some(Self::F16),
            Dtype::BF16 => Some(Self::Bf16),
            _ => None,
        }
    }

    pub(super) fn kind(self) -> TensorType {
        match self {
            Self::F32 => TensorType::F32,
            Self::F16 => TensorType::F16,
            Self::Bf16 => TensorType::BF16,
        }
    }
}

/// Keeps its buffers from row to row.
#[derive(Default)]
pub struct Converter {
    floats: Vec<f32>,
    halves: Vec<f16>,
    bytes: Vec<u8>,
}

impl Converter {
    /// `None` if a value would become infinite.
    pub fn convert<'a>(
        &'a mut self,
        row: &'a [u8],
        from: Precision,
        to: Precision,
    ) -> Option<&'a [u8]> {
        if from == to {
            return Some(row);
        }
        let (floats, halves, bytes) = (&mut self.floats, &mut self.halves, &mut self.bytes);
        floats.clear();
        let pairs = row.as_chunks().0.iter().copied();
        match from {
            Precision::F32 => {
                floats.extend(row.as_chunks().0.iter().copied().map(f32::from_le_bytes))
            }
            Precision::F16 => floats.extend(pairs.map(|pair| f16::from_le_bytes(pair).to_f32())),
            Precision::Bf16 => floats.extend(pairs.map(|pair| bf16::from_le_bytes(pair).to_f32())),
        }
        bytes.clear();
        match to {
            Precision::F32 => bytes.extend(floats.iter().flat_map(|value| value.to_le_bytes())),
            Precision::Bf16 => bytes.extend(
                floats
                    .iter()
                    .flat_map(|&value| bf16::from_f32(value).to_le_bytes()),
            ),
            Precision::F16 => {
                halves.resize(floats.len(), f16::ZERO);
                halves.convert_from_f32_slice(floats);
                if halves.iter().any(|value| value.is_infinite()) {
                    return None;
                }
                bytes.extend(halves.iter().flat_map(|value| value.to_le_bytes()));
            }
        }
        Some(bytes)
    }
}
