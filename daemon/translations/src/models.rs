//! The names that a request may give as its model, for OpenAI's clients and for Anthropic's.

use serde_json::{Value, json};

pub fn list(names: &[String], for_anthropic: bool) -> Value {
    let data: Vec<_> = names.iter().map(|name| one(name, for_anthropic)).collect();
    if for_anthropic {
        json!({ "data": data, "has_more": false, "first_id": names.first(), "last_id": names.last() })
    } else {
        json!({ "object": "list", "data": data })
    }
}

pub fn one(name: &str, for_anthropic: bool) -> Value {
    if for_anthropic {
        json!({
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
        })
    } else {
        json!({ "id": name, "object": "model", "created": 0, "owned_by": "berth" })
    }
}
