//! What the APIs' requests have in common. Every field that would change the answer is honoured
//! or refused by name.

pub mod conversation;
pub mod settings;
pub mod tools;

use axum::http::StatusCode;
use berth_protocol::Input;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{ApiError, Fields};

/// The body is JSON whatever its `Content-Type`, which `curl -d` gets wrong.
pub fn read_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(body).map_err(|error| {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            format!("the body is not the JSON of a request: {error}"),
        )
    })
}

/// About the most memory that reading this body takes. Each of its values costs far more than its text.
pub fn parsed_size(body: &[u8]) -> usize {
    let (mut size, mut is_in_string, mut bytes) = (4 * body.len(), false, body.iter());
    while let Some(byte) = bytes.next() {
        match (is_in_string, byte) {
            (_, b'"') => (size, is_in_string) = (size + 16, !is_in_string),
            (true, b'\\') => _ = bytes.next(),
            (false, b'{' | b'[') => size += 320,
            (false, b',') => size += 150,
            (false, b':') => size += 50,
            _ => {}
        }
    }
    size
}

pub fn model(fields: &mut Fields) -> Result<String, ApiError> {
    fields.require("model", "a name from /v1/models")
}

/// Raw text or token ids, alone or in a list. There is at least one.
pub fn inputs(fields: &mut Fields, name: &str) -> Result<Vec<Input>, ApiError> {
    let input = |value| match value {
        Value::String(text) => Some(Input::Text(text)),
        tokens => serde_json::from_value(tokens).ok().map(Input::Tokens),
    };
    let inputs = match fields.take_value(name) {
        Some(Value::Array(list)) if !list[0].is_number() => list.into_iter().map(input).collect(),
        one => one.and_then(input).map(|input| vec![input]),
    };
    inputs.ok_or_else(|| fields.error(name, "must be a string or a list of token ids"))
}

#[cfg(test)]
pub mod testing {
    use berth_protocol::{Chat, Role};
    use serde_json::Value;

    use crate::ApiError;
    use crate::fields::Fields;

    /// `body`, with the `extra` fields added or replaced.
    pub fn fields(body: Value, extra: Value) -> Result<Fields, ApiError> {
        let mut body = body.as_object().unwrap().clone();
        body.extend(extra.as_object().unwrap().clone());
        Fields::new(body)
    }

    pub fn turns(chat: &Chat) -> Vec<(Role, &str)> {
        let messages = chat.messages.iter();
        messages.map(|each| (each.role, &*each.content)).collect()
    }

    /// `cases` is an object: the field that an error must name, and a request that has it wrong.
    #[track_caller]
    pub fn assert_refused<T>(parse: impl Fn(Value) -> Result<T, ApiError>, cases: Value) {
        for (name, extra) in cases.as_object().unwrap() {
            let Err(error) = parse(extra.clone()) else {
                panic!("{name} was accepted");
            };
            assert_eq!(error.param.as_ref(), Some(name), "{error}");
        }
    }
}
