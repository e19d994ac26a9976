//! Why there is no plan.

use std::fmt;

use berth_api::size_text;
use serde::{Deserialize, Serialize};

use crate::{HOST, KvType};

/// Each variant displays as a whole message for the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The policy names a device that is not there now. The model should wait for it.
    #[error("{model} is waiting for device \"{device}\", which its policy names")]
    Missing { model: String, device: String },
    /// More memory would help, so an eviction may.
    #[error("{0}")]
    DoesNotFit(Box<Shortfall>),
    /// No amount of memory would help.
    #[error("{0}")]
    Invalid(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    pub model: String,
    /// `None` for the automatic policy.
    pub policy: Option<String>,
    /// The place that is fullest under the best division: a device's name, or [`HOST`].
    pub device: String,
    pub needs: u64,
    pub has: u64,
    /// The largest context that would fit.
    pub context: Option<u32>,
    /// The most exact KV type with which the wanted context would fit.
    pub kv: Option<KvType>,
    /// It would fit with `mmap = true`.
    pub mmap: bool,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} does not fit", self.model)?;
        if let Some(policy) = &self.policy {
            write!(f, " policy \"{policy}\"")?;
        }
        match self.device.as_str() {
            HOST => write!(f, ": the host")?,
            device => write!(f, ": device \"{device}\"")?,
        }
        writeln!(
            f,
            " needs {} and has {}, {} short.",
            size_text(self.needs),
            size_text(self.has),
            size_text(self.needs.saturating_sub(self.has)),
        )?;
        let ways = [
            self.context.map(|context| format!("context = {context}")),
            self.kv.map(|kv| format!("kv = \"{kv}\"")),
            self.mmap.then(|| "mmap = true".to_owned()),
        ];
        let ways: Vec<String> = ways.into_iter().flatten().collect();
        if !ways.is_empty() {
            write!(f, "It would fit with {}.", ways.join(", or "))
        } else if self.device == HOST {
            write!(f, "Raise the host's budget, or use a smaller quantisation.")
        } else {
            write!(
                f,
                "Add a device or \"host\" to `dense`, raise the budget, or use a smaller \
                 quantisation."
            )
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        })
    }
}
