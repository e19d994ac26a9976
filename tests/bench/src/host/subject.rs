//! A model as the command line names it, such as `granite:IQ3_S/IQ4_XS`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use berth_test_models::{Spec, TensorType};
use berth_tests::{GRANITE, SMOLLM2, Types, real_model, real_model_in};
use clap::ValueEnum;

use super::name_of;
use crate::Result;
use crate::model::Model;
use crate::shapes::{
    GRANITE_LAYERS, HYBRID_LAYERS, QWEN_LAYERS, granite_shape, hybrid_shape, qwen_shape,
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Base {
    Granite,
    GraniteLike,
    Qwen,
    Hybrid,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Moe(Base, Types),
    Smollm2,
    File(PathBuf),
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (base, types) = text.split_once(':').unwrap_or((text, Types::USUAL));
        match Base::from_str(base, true) {
            Ok(base) => Ok(Self::Moe(base, types.parse()?)),
            Err(_) if text == "smollm2" => Ok(Self::Smollm2),
            Err(_) if Path::new(text).is_file() => Ok(Self::File(text.into())),
            Err(_) => Err(
                "a model is smollm2, a GGUF file, or one of granite, granite-like, \
                           qwen and hybrid, which may be followed by :TYPES"
                    .into(),
            ),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Moe(base, types) => write!(f, "{}:{types}", name_of(base)),
            Self::Smollm2 => f.write_str("smollm2"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

impl Subject {
    /// Pulls, quantises or generates it, unless an earlier run has. `layers` and `folder` are
    /// for a generated one.
    pub fn open(&self, layers: Option<u32>, folder: &Path) -> Result<Model> {
        let (base, types) = match self {
            Self::Moe(base, types) => (base, *types),
            Self::Smollm2 => return Model::open(&real_model(SMOLLM2, "Q8_0")),
            Self::File(path) => return Model::open(path),
        };
        let spec = match base {
            Base::Granite => return Model::open(&real_model_in(GRANITE, &types.to_string())),
            Base::GraniteLike => granite_shape(layers.unwrap_or(GRANITE_LAYERS)),
            Base::Qwen => qwen_shape(layers.unwrap_or(QWEN_LAYERS)),
            Base::Hybrid => hybrid_shape(layers.unwrap_or(HYBRID_LAYERS)),
        };
        Model::generate(&retyped(spec, types)?, folder)
    }
}

/// `spec` has the usual types.
fn retyped(mut spec: Spec, types: Types) -> Result<Spec> {
    match types {
        Types::File(quant) if quant.name() == Types::USUAL => return Ok(spec),
        Types::File(quant) => {
            spec.weights = TensorType::from_name(quant.name()).ok_or_else(|| {
                format!("a generated model cannot be {types}; give a tensor type such as Q5_K")
            })?;
        }
        Types::Experts(mix) => spec.expert_weights = Some(mix),
    }
    spec.down_weights.clear();
    Ok(spec)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_shown_with_its_types() {
        for (given, shown) in [
            ("granite", "granite:Q4_K_M"),
            ("qwen:q4_0", "qwen:Q4_0"),
            ("granite-like:IQ2_XS", "granite-like:IQ2_XS/IQ2_XS"),
            ("hybrid:Q4_0/Q4_0/Q4_0", "hybrid:Q4_0/Q4_0"),
        ] {
            let subject: Subject = given.parse().unwrap();
            assert_eq!(subject.to_string(), shown);
            assert_eq!(shown.parse(), Ok(subject));
        }
        for wrong in ["granite:", "granite:Q9", "smollm2:Q4_0", "no-such.gguf"] {
            assert!(wrong.parse::<Subject>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_mix_changes_only_the_experts_and_a_file_type_every_matrix() {
        let types = |text: &str| {
            let shape = retyped(qwen_shape(1), text.parse().unwrap())
                .unwrap()
                .shape();
            ["attn_q", "ffn_up_exps", "ffn_down_exps"].map(|matrix| {
                let name = format!("blk.0.{matrix}.weight");
                let found = shape.tensors.iter().find(|tensor| tensor.name == name);
                found.unwrap().kind.name()
            })
        };
        assert_eq!(types("Q4_K_M"), ["Q4_K", "Q4_K", "Q6_K"]);
        assert_eq!(types("Q4_0"), ["Q4_0"; 3]);
        assert_eq!(types("IQ3_S/IQ4_XS"), ["Q4_K", "IQ3_S", "IQ4_XS"]);
    }
}
