//! Fetching a model into the store.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PullRequest {
    /// `OWNER/NAME`.
    pub repo: String,
    /// A quantisation such as `Q4_K_M`, or a file of the repository. `None`: berth's choice.
    pub quant: Option<String>,
    /// `None`: named after the repository.
    pub name: Option<String>,
    #[serde(default)]
    pub env: HubEnv,
}

impl PullRequest {
    /// Takes `REPO[:QUANT]` as typed, or the address of the repository's page.
    pub fn new(source: &str, name: Option<String>, env: HubEnv) -> Self {
        let source = source.trim();
        let page = source.strip_prefix("https://").unwrap_or(source);
        let source = ["huggingface.co/", "hf.co/"]
            .iter()
            .find_map(|host| page.strip_prefix(host))
            .unwrap_or(source);
        let (repo, quant) = match source.rsplit_once(':') {
            Some((repo, quant)) if !quant.starts_with('/') => (repo, Some(quant.to_owned())),
            _ => (source, None),
        };
        let repo = repo.trim_end_matches('/').trim_end_matches("/tree/main");
        Self {
            repo: repo.to_owned(),
            quant,
            name,
            env,
        }
    }
}

/// The variables that say how to reach the hub. The caller's travel in the request, so the process
/// that pulls needs none of them in its own environment.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HubEnv(BTreeMap<String, String>);

impl HubEnv {
    const NAMES: [&str; 6] = [
        "HF_TOKEN",
        "HF_ENDPOINT",
        "HTTPS_PROXY",
        "HTTP_PROXY",
        "ALL_PROXY",
        "NO_PROXY",
    ];

    /// Reads each variable, in capitals or else in lower case. An empty one counts as unset.
    ///
    /// `HubEnv::read(|name| std::env::var(name).ok())` gives this process's.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let filled =
            |name: &str| Some(variable(name)?.trim().to_owned()).filter(|value| !value.is_empty());
        let entry = |name: &str| {
            Some((
                name.to_owned(),
                filled(name).or_else(|| filled(&name.to_lowercase()))?,
            ))
        };
        Self(Self::NAMES.into_iter().filter_map(entry).collect())
    }

    /// By its name in capitals.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}

/// Names only, as tokens and proxy passwords must not reach a log.
impl fmt::Debug for HubEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Within a step, `done` runs up to `total`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullProgress {
    /// For people, such as `downloading model.safetensors`.
    pub step: String,
    pub done: u64,
    pub total: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredModel {
    pub name: String,
    /// The first shard. A pull that replaces the model gives it another path.
    pub path: PathBuf,
    pub repo: String,
    /// The repository's commit.
    pub revision: String,
    pub quant: String,
    /// Of all shards.
    pub bytes: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_may_be_typed_or_pasted() {
        for (source, quant) in [
            ("a/b", None),
            (" a/b:q8_0\n", Some("q8_0")),
            ("a/b:small/b.gguf", Some("small/b.gguf")),
            ("hf.co/a/b:Q4_K_M", Some("Q4_K_M")),
            ("https://huggingface.co/a/b/", None),
            ("https://huggingface.co/a/b/tree/main", None),
        ] {
            let request = PullRequest::new(source, None, HubEnv::default());
            assert_eq!((&*request.repo, request.quant.as_deref()), ("a/b", quant));
        }
    }

    #[test]
    fn secrets_stay_out_of_debug_output() {
        let env = HubEnv::read(|name| {
            ["HF_TOKEN", "https_proxy"]
                .contains(&name)
                .then(|| "secret\n".into())
        });
        assert_eq!(env.get("HTTPS_PROXY"), Some("secret"));
        assert_eq!(format!("{env:?}"), r#"{"HF_TOKEN", "HTTPS_PROXY"}"#);
    }
}
