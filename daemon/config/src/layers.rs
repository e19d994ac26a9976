//! Merges files and variables, and traces a faulty key back to where it was written.

use std::path::PathBuf;

use figment::Figment;
use figment::error::Kind;
use figment::providers::{Format, Serialized, Toml};
use figment::value::{Dict, Value};
use serde::de::DeserializeOwned;
use toml_edit::{ImDocument, Item, Key};

pub const VARIABLE_PREFIX: &str = "BERTH_";

/// Says where the fault is, what it is, and how to mend it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

/// What is wrong with a key, before it is known which layer set that key.
pub struct Fault {
    key: Vec<String>,
    problem: String,
}

impl Fault {
    pub fn new(key: &[&str], problem: impl Into<String>) -> Self {
        Self {
            key: key.iter().map(|&part| part.into()).collect(),
            problem: problem.into(),
        }
    }
}

/// Later layers win, key by key.
#[derive(Default)]
pub struct Layers {
    merged: Figment,
    sources: Vec<KeySource>,
}

enum KeySource {
    File {
        path: PathBuf,
        document: ImDocument<String>,
    },
    Variable {
        name: String,
        key: Vec<String>,
    },
}

impl Layers {
    pub fn with_file(mut self, path: PathBuf, text: &str) -> Result<Self, ConfigError> {
        let document = ImDocument::parse(text.to_owned()).map_err(|error| {
            let offset = error.span().unwrap_or_default().start;
            let problem = syntax_problem(text, offset, error.message());
            ConfigError(format!(
                "{}:{}: {problem}",
                path.display(),
                line_at(text, offset)
            ))
        })?;
        self.merged = self.merged.merge(Toml::string(text));
        self.sources.push(KeySource::File { path, document });
        Ok(self)
    }

    /// `BERTH_HOST__PIN_CAP` sets `host.pin_cap`.
    pub fn with_variable(mut self, name: &str, text: &str) -> Self {
        let key = name
            .strip_prefix(VARIABLE_PREFIX)
            .unwrap_or(name)
            .to_lowercase();
        let key: Vec<_> = key.split("__").map(str::to_owned).collect();
        let Ok(value) = text.parse::<Value>();
        let nest = |value, part: &String| Value::from(Dict::from([(part.clone(), value)]));
        self.merged = self
            .merged
            .merge(Serialized::defaults(key.iter().rev().fold(value, nest)));
        self.sources.push(KeySource::Variable {
            name: name.into(),
            key,
        });
        self
    }

    pub fn extract<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        self.merged.extract().map_err(|error| {
            let problem = match &error.kind {
                Kind::UnknownField(name, _) if name.starts_with(|c: char| c.is_ascii_digit()) => {
                    "unknown key. A name with a dot needs quotes, as in [models.\"qwen3.5\"]".into()
                }
                Kind::UnknownField(name, known) => format!("unknown key. {}", suggest(name, known)),
                Kind::UnknownVariant(name, known) => {
                    format!("unknown value {name:?}. {}", suggest(name, known))
                }
                Kind::MissingField(name) => format!("`{name}` is missing"),
                Kind::InvalidType(found, wanted) => format!("expected {wanted}, found {found}"),
                other => other.to_string(),
            };
            self.locate(Fault {
                key: error.path,
                problem,
            })
        })
    }

    pub fn locate(&self, Fault { mut key, problem }: Fault) -> ConfigError {
        loop {
            let place = self
                .sources
                .iter()
                .rev()
                .find_map(|source| source.place_of(&key));
            if let Some(place) = place {
                let parts: Vec<_> = key.iter().map(|part| Key::new(part).to_string()).collect();
                return ConfigError(format!("{place}: {}: {problem}", parts.join(".")));
            }
            // An item of a list is found by the list's key.
            if key.pop().is_none() {
                return ConfigError(match self.sources.first() {
                    Some(KeySource::File { path, .. }) => format!("{}: {problem}", path.display()),
                    _ => problem,
                });
            }
        }
    }
}

impl KeySource {
    fn place_of(&self, wanted: &[String]) -> Option<String> {
        let (last, tables) = wanted.split_last()?;
        match self {
            Self::Variable { name, key } => key.starts_with(wanted).then(|| name.clone()),
            Self::File { path, document } => {
                let table = tables.iter().try_fold(document.as_item(), Item::get)?;
                let (key, _) = table.as_table_like()?.get_key_value(last)?;
                let line = line_at(document.raw(), key.span()?.start);
                Some(format!("{}:{line}", path.display()))
            }
        }
    }
}

/// Text pasted from a web page has spaces and quotes that look right and are not.
fn syntax_problem(text: &str, offset: usize, message: &str) -> String {
    let rest = text.get(offset..).filter(|rest| !rest.starts_with("\r\n"));
    match rest.and_then(|rest| rest.chars().next()) {
        Some(odd) if !odd.is_ascii() || odd == '\r' => format!(
            "TOML does not allow the character {odd:?} here. Use plain spaces, straight quotes, \
             and LF or CRLF line ends"
        ),
        _ => {
            let written = text
                .lines()
                .nth(line_at(text, offset) - 1)
                .unwrap_or_default();
            format!(
                "{}, in `{:.100}`",
                message.replace('\n', ", "),
                written.trim()
            )
        }
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes()
        .take(offset)
        .filter(|&byte| byte == b'\n')
        .count()
        + 1
}

/// A sentence that offers the nearest of the known names, or all of them where none is near.
pub fn suggest(name: &str, known: &[impl AsRef<str>]) -> String {
    let name = name.to_lowercase();
    let known = || known.iter().map(AsRef::as_ref);
    let likeness = |other: &str| strsim::jaro_winkler(&name, &other.to_lowercase());
    match known().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.8 => format!("Did you mean `{nearest}`?"),
        Some(_) => format!("Choose from `{}`", known().collect::<Vec<_>>().join("`, `")),
        None => "None is defined".into(),
    }
}
