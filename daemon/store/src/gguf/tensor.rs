//! Tensor types and sizes.

use std::fmt;

macro_rules! tensor_types {
    ($($name:ident = $id:literal: $values:literal in $bytes:literal,)*) => {
        /// ggml's types, under ggml's names and numbers.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum TensorType {
            $($name = $id,)*
        }

        impl TensorType {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }

            pub fn block_values(self) -> u64 {
                match self {
                    $(Self::$name => $values,)*
                }
            }

            pub fn block_bytes(self) -> u64 {
                match self {
                    $(Self::$name => $bytes,)*
                }
            }
        }
    };
}

// Each line: a block holds this many values in this many bytes.
tensor_types! {
    F32 = 0: 1 in 4,
    F16 = 1: 1 in 2,
    Q4_0 = 2: 32 in 18,
    Q4_1 = 3: 32 in 20,
    Q5_0 = 6: 32 in 22,
    Q5_1 = 7: 32 in 24,
    Q8_0 = 8: 32 in 34,
    Q8_1 = 9: 32 in 36,
    Q2_K = 10: 256 in 84,
    Q3_K = 11: 256 in 110,
    Q4_K = 12: 256 in 144,
    Q5_K = 13: 256 in 176,
    Q6_K = 14: 256 in 210,
    Q8_K = 15: 256 in 292,
    IQ2_XXS = 16: 256 in 66,
    IQ2_XS = 17: 256 in 74,
    IQ3_XXS = 18: 256 in 98,
    IQ1_S = 19: 256 in 50,
    IQ4_NL = 20: 32 in 18,
    IQ3_S = 21: 256 in 110,
    IQ2_S = 22: 256 in 82,
    IQ4_XS = 23: 256 in 136,
    I8 = 24: 1 in 1,
    I16 = 25: 1 in 2,
    I32 = 26: 1 in 4,
    I64 = 27: 1 in 8,
    F64 = 28: 1 in 8,
    IQ1_M = 29: 256 in 56,
    BF16 = 30: 1 in 2,
    TQ1_0 = 34: 256 in 54,
    TQ2_0 = 35: 256 in 66,
    MXFP4 = 39: 32 in 17,
    NVFP4 = 40: 64 in 36,
    Q1_0 = 41: 128 in 18,
    Q2_0 = 42: 64 in 18,
}

impl TensorType {
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&kind| kind as u32 == id)
    }

    /// In any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    /// `None` if a row is not whole blocks, or the size is past what a file can hold.
    pub fn bytes(self, dims: &[u64]) -> Option<u64> {
        let (&row, rest) = dims.split_first().unwrap_or((&1, &[]));
        if !row.is_multiple_of(self.block_values()) {
            return None;
        }
        let row_bytes = (row / self.block_values()).checked_mul(self.block_bytes())?;
        let bytes = rest
            .iter()
            .try_fold(row_bytes, |bytes, &dim| bytes.checked_mul(dim))?;
        (bytes <= i64::MAX as u64).then_some(bytes)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A tensor that is yet to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorShape {
    pub name: String,
    pub kind: TensorType,
    /// The length of a row comes first.
    pub dims: Vec<u64>,
}

/// A tensor in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub name: String,
    pub kind: TensorType,
    /// The length of a row comes first.
    pub dims: Vec<u64>,
    /// Which of the model's files holds it.
    pub shard: usize,
    /// From the start of that file.
    pub offset: u64,
    pub bytes: u64,
}
