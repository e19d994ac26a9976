//! The routes of the control socket, and their bodies.
//!
//! A failure is an HTTP error with an [`ErrorBody`]. A route that takes long sends a line of JSON
//! for each [`Update`].

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Replies with a [`Status`](crate::Status).
pub const STATUS: &str = "/control/status";
/// Replies with a list of [`ListedModel`](crate::ListedModel).
pub const LIST: &str = "/control/models";
/// Probes afresh, and replies with a list of [`DeviceStatus`](crate::DeviceStatus).
pub const DEVICES: &str = "/control/devices";
/// Takes a [`ModelRef`]. Sends [`LoadProgress`], then a [`ModelStatus`](crate::ModelStatus).
pub const LOAD: &str = "/control/load";
/// Takes a [`ModelRef`], and replies with a [`Named`] once the memory is free.
pub const UNLOAD: &str = "/control/unload";
/// Takes a [`PlanRequest`], and replies with a [`Plan`](crate::Plan).
pub const PLAN: &str = "/control/plan";
/// Fetches a model into the store, with progress.
pub const PULL: &str = "/control/pull";
/// Takes a [`Named`], and replies with the same.
pub const REMOVE: &str = "/control/remove";
/// Replies with [`Reloaded`] once every change has applied.
pub const RELOAD: &str = "/control/reload";

/// A model as the user typed it: a name, or else the path of a GGUF file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelRef {
    pub model: String,
    /// Where a relative path starts.
    pub folder: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlanRequest {
    pub model: ModelRef,
    pub rig: Option<RigFile>,
    pub context: Option<Context>,
}

/// The caller reads the file, as the daemon may not be allowed to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RigFile {
    pub path: PathBuf,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Context {
    Tokens(u32),
    /// The largest that fits.
    Max,
}

impl FromStr for Context {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(tokens) if tokens > 0 => Ok(Self::Tokens(tokens)),
            _ if text.trim().eq_ignore_ascii_case("max") => Ok(Self::Max),
            _ => Err(format!(
                "{text:?} is not a context. Give a number of tokens, such as 32768, or \"max\""
            )),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Update<T, P> {
    Progress(P),
    Done(T),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LoadProgress {
    /// What the load waits for.
    Waiting(String),
    Planning,
    /// The share loaded so far, from 0 to 1.
    Loading(f32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reloaded {
    /// A sentence for each change, and then for what has come of each model that had to follow.
    pub changes: Vec<String>,
    /// What the last reload changed, if it began by itself and nobody has been told.
    #[serde(default)]
    pub earlier: Vec<String>,
}

/// OpenAI's error envelope, which the control routes use too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorDetail {
    pub message: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// The request's field that is at fault.
    pub param: Option<String>,
    pub code: Option<String>,
}

impl fmt::Display for ErrorBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.error.message)
    }
}
