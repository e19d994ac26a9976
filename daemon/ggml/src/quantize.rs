//! Quantises a GGUF file with the engine.

use std::ffi::CString;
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

    /// As [`quantize`], but some tensors get a type of their own. Each comes as its name, its type,
    /// and the importance of each of its columns, for one expert after another.
    pub fn quantize_except(
        self,
        input: &Path,
        output: &Path,
        tensors: &[(&str, sys::ggml_type, Vec<f32>)],
    ) -> Result<()> {
        init();
        let (from, to) = (c_path(input)?, c_path(output)?);
        let c_text = |text: &str| {
            CString::new(text).map_err(|_| Error(format!("{text:?} holds a NUL byte")))
        };
        let (mut texts, mut types, mut importances) = (Vec::new(), Vec::new(), Vec::new());
        for (name, kind, importance) in tensors {
            let pattern = c_text(&format!("^{}$", name.replace('.', r"\.")))?;
            let name = c_text(name)?;
            types.push(sys::llama_model_tensor_override {
                pattern: pattern.as_ptr(),
                type_: *kind,
            });
            importances.push(sys::llama_model_imatrix_data {
                name: name.as_ptr(),
                data: importance.as_ptr(),
                size: importance.len(),
            });
            texts.extend([pattern, name]);
        }
        // Each list ends with a null name.
        types.push(Default::default());
        importances.push(Default::default());
        // SAFETY: the paths, the parameters and all that those point to outlive the call, which
        // catches its own exceptions.
        let status = unsafe {
            let mut parameters = sys::llama_model_quantize_params {
                ftype: self.file_type,
                // The default of 8 GiB would be taken from models that are being served.
                max_buf_size: 256 << 20,
                ..sys::llama_model_quantize_default_params()
            };
            // Even an empty importance matrix changes which types the engine picks.
            if !tensors.is_empty() {
                parameters.tt_overrides = types.as_ptr();
                parameters.imatrix = importances.as_ptr();
            }
            sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &parameters)
        };
        match status {
            0 => Ok(()),
            _ => Err(failure(format_args!("cannot quantise to {}", self.name))),
        }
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
    quant.quantize_except(input, output, &[])
}
