//! Quantises a GGUF file with the engine.

use std::path::Path;
use std::str::FromStr;

use crate::runtime::failure;
use crate::{Error, Result, c_path, init, sys};

/// A file type that the engine can make without an importance matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quant {
    name: &'static str,
    file_type: sys::llama_ftype,
}

const QUANTS: [(&str, sys::llama_ftype); 19] = [
    ("F32", sys::LLAMA_FTYPE_ALL_F32),
    ("F16", sys::LLAMA_FTYPE_MOSTLY_F16),
    ("BF16", sys::LLAMA_FTYPE_MOSTLY_BF16),
    ("Q8_0", sys::LLAMA_FTYPE_MOSTLY_Q8_0),
    ("Q6_K", sys::LLAMA_FTYPE_MOSTLY_Q6_K),
    ("Q5_K_M", sys::LLAMA_FTYPE_MOSTLY_Q5_K_M),
    ("Q5_K_S", sys::LLAMA_FTYPE_MOSTLY_Q5_K_S),
    ("Q5_1", sys::LLAMA_FTYPE_MOSTLY_Q5_1),
    ("Q5_0", sys::LLAMA_FTYPE_MOSTLY_Q5_0),
    ("Q4_K_M", sys::LLAMA_FTYPE_MOSTLY_Q4_K_M),
    ("Q4_K_S", sys::LLAMA_FTYPE_MOSTLY_Q4_K_S),
    ("Q4_1", sys::LLAMA_FTYPE_MOSTLY_Q4_1),
    ("Q4_0", sys::LLAMA_FTYPE_MOSTLY_Q4_0),
    ("IQ4_NL", sys::LLAMA_FTYPE_MOSTLY_IQ4_NL),
    ("IQ4_XS", sys::LLAMA_FTYPE_MOSTLY_IQ4_XS),
    ("Q3_K_L", sys::LLAMA_FTYPE_MOSTLY_Q3_K_L),
    ("Q3_K_M", sys::LLAMA_FTYPE_MOSTLY_Q3_K_M),
    ("Q3_K_S", sys::LLAMA_FTYPE_MOSTLY_Q3_K_S),
    ("Q2_K", sys::LLAMA_FTYPE_MOSTLY_Q2_K),
];

impl Quant {
    pub fn name(self) -> &'static str {
        self.name
    }
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = QUANTS
            .into_iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(text));
        found
            .map(|(name, file_type)| Self { name, file_type })
            .ok_or_else(|| {
                let names = QUANTS.map(|(name, _)| name).join(", ");
                Error(format!(
                    "berth cannot quantise to {text:?}; choose one of {names}"
                ))
            })
    }
}

/// Writes `output` from the unquantised `input`, on every core.
pub fn quantize(input: &Path, output: &Path, quant: Quant) -> Result<()> {
    init();
    let (from, to) = (c_path(input)?, c_path(output)?);
    // SAFETY: both paths and the parameters outlive the call, which catches its own exceptions.
    let status = unsafe {
        let parameters = sys::llama_model_quantize_params {
            ftype: quant.file_type,
            // The default of 8 GiB would be taken from models that are being served.
            max_buf_size: 256 << 20,
            ..sys::llama_model_quantize_default_params()
        };
        sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &parameters)
    };
    if status == 0 {
        Ok(())
    } else {
        Err(failure(format_args!("cannot quantise to {}", quant.name)))
    }
}
