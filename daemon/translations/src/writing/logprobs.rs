//! Log-probabilities in OpenAI's two shapes.

use berth_protocol::{Logprob, TokenLogprobs};
use serde_json::{Map, Value, json};

use super::json::raw_list;

/// An object for each token.
pub fn by_token(tokens: &[TokenLogprobs]) -> Value {
    let describe = |each: &Logprob| json!({ "token": token_text(each), "logprob": each.logprob, "bytes": each.bytes });
    let with_alternatives = |token: &TokenLogprobs| {
        let mut described = describe(&token.chosen);
        described["top_logprobs"] = token.top.iter().map(describe).collect();
        described
    };
    raw_list(tokens.iter().map(with_alternatives))
}

/// A list for each property, as raw completions have it. `offset` counts the characters so far.
pub fn by_property(tokens: &[TokenLogprobs], offset: &mut usize) -> Value {
    let alternatives = |token: &TokenLogprobs| {
        let mut by_text = Map::new();
        for each in token.top.iter().chain([&token.chosen]) {
            by_text
                .entry(token_text(each))
                .or_insert(json!(each.logprob));
        }
        by_text
    };
    let offsets = tokens.iter().map(|token| {
        let start = *offset;
        let starts_a_character = |byte: &&u8| **byte & 0xc0 != 0x80;
        *offset += token.chosen.bytes.iter().filter(starts_a_character).count();
        start
    });
    json!({
        "tokens": raw_list(tokens.iter().map(|token| token_text(&token.chosen).into())),
        "token_logprobs": raw_list(tokens.iter().map(|token| token.chosen.logprob.into())),
        "top_logprobs": raw_list(tokens.iter().map(|token| alternatives(token).into())),
        "text_offset": raw_list(offsets.map(Value::from)),
    })
}

/// Part of a character is spelt out, as OpenAI does, so that two such tokens stay apart.
fn token_text(token: &Logprob) -> String {
    String::from_utf8(token.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}
