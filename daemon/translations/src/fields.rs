//! Takes a JSON object apart so that no field goes unnoticed: what is not taken is refused.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ApiError;

/// Also keeps what goes to a worker, in its wrapping, within what the worker's parser takes.
const MAX_DEPTH: usize = 64;

/// Lists and objects inside one another.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(object) => 1 + object.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

pub struct Fields {
    /// Where the object lies in the request, such as `messages[2].`.
    prefix: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn new(body: Map<String, Value>) -> Result<Self, ApiError> {
        match body.iter().find(|(_, value)| depth(value) > MAX_DEPTH) {
            Some((name, _)) => Err(ApiError::field(
                name,
                &format!("is nested more than {MAX_DEPTH} levels deep"),
            )),
            None => Ok(Self::at(String::new(), body)),
        }
    }

    /// An object that was the value of `name`, or an item of it such as `name[2]`.
    pub fn inner(&self, name: &str, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(object) => Ok(Self::at(format!("{}{name}.", self.prefix), object)),
            _ => Err(self.error(name, "must be an object")),
        }
    }

    fn at(prefix: String, mut rest: Map<String, Value>) -> Self {
        // Clients send both for a field that they do not use.
        rest.retain(|_, value| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty));
        Self { prefix, rest }
    }

    pub fn error(&self, name: &str, problem: &str) -> ApiError {
        ApiError::field(&format!("{}{name}", self.prefix), problem)
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.rest.get(name)
    }

    /// The object under `name`, or an empty one.
    pub fn section(&mut self, name: &str) -> Result<Self, ApiError> {
        let value = self.take_value(name);
        self.inner(name, value.unwrap_or_else(|| Map::new().into()))
    }

    pub fn optional_section(&mut self, name: &str) -> Result<Option<Self>, ApiError> {
        let value = self.take_value(name);
        value.map(|value| self.inner(name, value)).transpose()
    }

    /// The objects in the list under `name`, if there is one.
    pub fn list(&mut self, name: &str, limit: usize) -> Result<Vec<Self>, ApiError> {
        match self.take_value(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) if items.len() > limit => {
                let problem = format!("has {} items, and the limit is {limit}", items.len());
                Err(self.error(name, &problem))
            }
            Some(Value::Array(items)) => (0..)
                .zip(items)
                .map(|(index, item)| self.inner(&format!("{name}[{index}]"), item))
                .collect(),
            Some(_) => Err(self.error(name, "must be a list")),
        }
    }

    pub fn take_value(&mut self, name: &str) -> Option<Value> {
        self.rest.swap_remove(name)
    }

    /// `kind` says what is expected, such as "a string".
    pub fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        kind: &str,
    ) -> Result<Option<T>, ApiError> {
        let value = self
            .take_value(name)
            .map(serde_json::from_value)
            .transpose();
        value.map_err(|_| self.error(name, &format!("must be {kind}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<T, ApiError> {
        self.take(name, kind)?
            .ok_or_else(|| self.error(name, &format!("is required, as {kind}")))
    }

    pub fn string(&mut self, name: &str) -> Result<Option<String>, ApiError> {
        self.take(name, "a string")
    }

    pub fn one_of(
        &mut self,
        name: &str,
        words: &[&'static str],
    ) -> Result<Option<&'static str>, ApiError> {
        let Some(given) = self.take_value(name) else {
            return Ok(None);
        };
        let unknown = || {
            let (given, words) = (given.to_string(), any_of(words));
            self.error(
                name,
                &format!("is not supported as {given:.60}. Use {words}"),
            )
        };
        let word = words.iter().copied().find(|&word| given == word);
        word.map(Some).ok_or_else(unknown)
    }

    pub fn require_one_of(
        &mut self,
        name: &str,
        words: &[&'static str],
    ) -> Result<&'static str, ApiError> {
        self.one_of(name, words)?
            .ok_or_else(|| self.error(name, &format!("is required, as {}", any_of(words))))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name, "true or false")?.unwrap_or(false))
    }

    pub fn number(
        &mut self,
        name: &str,
        range: RangeInclusive<f32>,
    ) -> Result<Option<f32>, ApiError> {
        self.within(name, "a number", range)
    }

    pub fn integer<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ApiError> {
        self.within(name, "a whole number", range)
    }

    fn within<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        kind: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ApiError> {
        let kind = format!("{kind} from {} to {}", range.start(), range.end());
        match self.take(name, &kind)? {
            Some(number) if !range.contains(&number) => {
                Err(self.error(name, &format!("must be {kind}")))
            }
            number => Ok(number),
        }
    }

    /// Accepts a field only with a value that asks for nothing.
    pub fn only(&mut self, name: &str, neutral: &[Value]) -> Result<(), ApiError> {
        match self.take_value(name) {
            Some(value) if !neutral.contains(&value) => Err(self.error(
                name,
                &format!("is supported only as {}. Leave it out", neutral[0]),
            )),
            _ => Ok(()),
        }
    }

    /// Refuses whatever is left, but for the `harmless` fields, which cannot change an answer.
    pub fn finish(self, harmless: &[&str]) -> Result<(), ApiError> {
        match self
            .rest
            .keys()
            .find(|name| !harmless.contains(&name.as_str()))
        {
            Some(name) => Err(self.error(name, "is not supported. Leave it out")),
            None => Ok(()),
        }
    }
}

fn any_of(words: &[&str]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| format!("{word:?}")).collect();
    quoted.join(" or ")
}
