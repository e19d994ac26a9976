//! A repository's JSON files, read so that every refusal names the file, the key and the value.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::error::{Result, missing, refuse};

pub const CONFIG: &str = "config.json";
pub const GENERATION: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const INDEX: &str = "model.safetensors.index.json";
pub const WEIGHTS: &str = "model.safetensors";

/// The small files that an import reads, where the repository has them.
pub const DOCUMENTS: [&str; 6] = [
    CONFIG,
    GENERATION,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TEMPLATE,
    INDEX,
];

pub struct Documents(pub BTreeMap<String, Vec<u8>>);

impl Documents {
    pub fn text(&self, name: &str) -> Result<Option<&str>> {
        let text = self
            .0
            .get(name)
            .map(|bytes| str::from_utf8(bytes))
            .transpose();
        text.or_else(|cause| refuse(format!("{name} is not text: {cause}")))
    }

    /// A file that is not there reads as an empty one.
    pub fn optional(&self, name: &'static str) -> Result<Document> {
        let json = serde_json::from_str(self.text(name)?.unwrap_or("{}"));
        Ok(Document {
            name,
            json: json.or_else(|cause| refuse(format!("{name} is not JSON: {cause}")))?,
        })
    }

    pub fn required(&self, name: &'static str) -> Result<Document> {
        if self.0.contains_key(name) {
            self.optional(name)
        } else {
            Err(missing(name))
        }
    }
}

/// A key may be a path, such as `model.type`. Null and absent are the same.
pub struct Document {
    name: &'static str,
    json: Value,
}

impl Document {
    pub fn value(&self, key: &str) -> &Value {
        key.split('.').fold(&self.json, |json, key| &json[key])
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        Option::deserialize(self.value(key)).or_else(|_| self.unsupported(key))
    }

    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.map_or_else(|| self.unsupported(key), Ok)
    }

    /// Refuses a key that is set to anything but one of `allowed`.
    pub fn allow(&self, key: &str, allowed: &[Value]) -> Result<()> {
        let value = self.value(key);
        let equal = |other: &Value| {
            other == value || (other.is_number() && other.as_f64() == value.as_f64())
        };
        if value.is_null() || allowed.iter().any(equal) {
            Ok(())
        } else {
            self.unsupported(key)
        }
    }

    pub fn unsupported<T>(&self, key: &str) -> Result<T> {
        match self.value(key) {
            Value::Null => refuse(format!("{} has no {key}", self.name)),
            value => refuse(format!(
                "{} has {key} = {:.300}, which the import does not support",
                self.name,
                value.to_string()
            )),
        }
    }
}
