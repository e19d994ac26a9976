//! The weight types of a model's routed experts.

use std::fmt;
use std::str::FromStr;

use berth_store::gguf::TensorType;

use crate::WEIGHT_TYPES;

/// Written `Q4_0` for all three, `IQ3_S/IQ4_XS` for gate and up and then down, or as three types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    /// Also of a tensor that holds both gate and up.
    pub gate: TensorType,
    pub up: TensorType,
    pub down: TensorType,
}

impl From<TensorType> for Mix {
    fn from(kind: TensorType) -> Self {
        [kind; 3].into()
    }
}

impl From<[TensorType; 3]> for Mix {
    fn from([gate, up, down]: [TensorType; 3]) -> Self {
        Self { gate, up, down }
    }
}

impl FromStr for Mix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = |name| {
            let known = TensorType::from_name(name).filter(|kind| WEIGHT_TYPES.contains(kind));
            known.ok_or_else(|| {
                let names = WEIGHT_TYPES.map(TensorType::name).join(", ");
                format!("{name:?} is not a weight type; choose one of {names}")
            })
        };
        match text.split('/').map(kind).collect::<Result<Vec<_>, _>>()?[..] {
            [all] => Ok(all.into()),
            [inputs, down] => Ok([inputs, inputs, down].into()),
            [gate, up, down] => Ok(Self { gate, up, down }),
            _ => Err(format!("{text:?} has more types than gate, up and down")),
        }
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gate, up, down } = self;
        match (gate == up, up == down) {
            (true, true) => write!(f, "{gate}"),
            (true, false) => write!(f, "{gate}/{down}"),
            (false, _) => write!(f, "{gate}/{up}/{down}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use TensorType::{IQ3_S, IQ4_XS, Q4_0};

    use super::*;

    #[test]
    fn a_mix_is_written_with_one_two_or_three_types() {
        for (text, types) in [
            ("Q4_0", [Q4_0; 3]),
            ("IQ3_S/IQ4_XS", [IQ3_S, IQ3_S, IQ4_XS]),
            ("IQ3_S/Q4_0/Q4_0", [IQ3_S, Q4_0, Q4_0]),
        ] {
            assert_eq!(text.to_lowercase().parse(), Ok(Mix::from(types)));
            assert_eq!(Mix::from(types).to_string(), text);
        }
        for text in ["", "Q4_0/", "I32", "Q4_0/Q4_0/Q4_0/Q4_0"] {
            assert!(text.parse::<Mix>().is_err(), "{text}");
        }
    }
}
