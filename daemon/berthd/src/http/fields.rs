//! Takes a JSON object apart so that no field goes unnoticed: what is not taken is refused.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ApiError;

pub struct Fields {
    /// Where the object lies in the request, such as `messages[2].`.
    prefix: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn new(object: Map<String, Value>) -> Self {
        Self::at(String::new(), object)
    }

    /// An object that was the value of `name`, or an item of it such as `name[2]`.
    pub fn inner(&self, name: &str, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(object) => Ok(Self::at(format!("{}{name}.", self.prefix), object)),
            _ => Err(self.fault(name, "must be an object")),
        }
    }

    fn at(prefix: String, mut rest: Map<String, Value>) -> Self {
        // Clients send both for a field that they do not use.
        rest.retain(|_, value| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty));
        Self { prefix, rest }
    }

    pub fn fault(&self, name: &str, problem: &str) -> ApiError {
        ApiError::field(&format!("{}{name}", self.prefix), problem)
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
        value.map_err(|_| self.fault(name, &format!("must be {kind}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<T, ApiError> {
        self.take(name, kind)?
            .ok_or_else(|| self.fault(name, &format!("is required, as {kind}")))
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

    pub fn whole<T: DeserializeOwned + PartialOrd + Display>(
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
                Err(self.fault(name, &format!("must be {kind}")))
            }
            number => Ok(number),
        }
    }

    /// Accepts a field only with a value that asks for nothing.
    pub fn only(&mut self, name: &str, neutral: &[Value]) -> Result<(), ApiError> {
        match self.take_value(name) {
            Some(value) if !neutral.contains(&value) => Err(self.fault(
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
            Some(name) => Err(self.fault(name, "is not supported. Leave it out")),
            None => Ok(()),
        }
    }
}
