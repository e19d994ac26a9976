//! Requests at and around every stated limit, and those that are known to be costly.

use rand::prelude::*;
use serde_json::{Map, Value, json};

const CHAT: &str = "/v1/chat/completions";
const COUNT: &str = "/v1/messages/count_tokens";
const BODY: usize = 8 << 20;

/// One for each arm of [`extreme`].
pub const KINDS: usize = 20;

fn user(text: impl Into<String>) -> Value {
    json!({ "role": "user", "content": text.into() })
}

pub fn holding(schema: Value) -> Value {
    json!({ "type": "object", "properties": { "a": schema }, "required": ["a"] })
}

pub fn with_schema(schema: Value) -> Value {
    json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "s", "schema": schema } } })
}

/// `count` tools of so many optional properties, one of which must be called.
pub fn with_tools(count: usize, properties: usize) -> Value {
    let properties =
        Map::from_iter((0..properties).map(|n| (format!("p{n}"), json!({ "type": "integer" }))));
    let parameters = json!({ "type": "object", "properties": properties });
    let tool = |n| json!({ "type": "function", "function": { "name": format!("t{n}"), "parameters": parameters } });
    json!({ "tools": (0..count).map(tool).collect::<Value>(), "tool_choice": "required" })
}

/// An expression whose operator is known only after its left side.
pub fn recursive(operators: usize) -> Value {
    let node = json!({ "$ref": "#/$defs/node" });
    let binary = |n| {
        json!({
            "type": "object",
            "properties": { "left": node, "op": { "const": format!("o{n}") }, "right": node },
            "required": ["left", "op", "right"],
        })
    };
    let options: Value = (0..operators)
        .map(binary)
        .chain([json!({ "type": "integer" })])
        .collect();
    let mut schema = holding(node.clone());
    schema["$defs"] = json!({ "node": { "anyOf": options } });
    schema
}

/// A route, and a request for this model.
pub fn extreme(kind: usize, model: &str, random: &mut SmallRng) -> (&'static str, Value) {
    let mut near = |limit: usize| {
        *[limit / 2, limit - 1, limit, limit + 1]
            .choose(random)
            .unwrap()
    };
    let string =
        |pattern: String| with_schema(holding(json!({ "type": "string", "pattern": pattern })));
    let nested = |depth, wrap: fn(Value) -> Value| {
        (0..depth).fold(json!({ "type": "integer" }), |inner, _| wrap(inner))
    };
    let (route, extra) = match kind {
        0 => (CHAT, string(format!("^([a-z]*,?){{1,{}}}$", near(50)))),
        1 => (
            CHAT,
            string(format!(
                "^((a|b)*a(a|b){{{}}}){{{}}}$",
                near(30),
                near(1000)
            )),
        ),
        2 => (CHAT, with_schema(recursive(near(64)))),
        3 => (CHAT, with_schema(nested(near(32), holding))),
        4 => (
            CHAT,
            with_schema(holding(nested(
                near(60),
                |inner| json!({ "items": inner, "minItems": 9 }),
            ))),
        ),
        5 => (
            CHAT,
            with_schema(holding(json!({ "enum": Vec::from_iter(0..near(30_000)) }))),
        ),
        6 => (
            CHAT,
            with_schema(holding(
                json!({ "type": "string", "minLength": near(1 << 20), "format": "email" }),
            )),
        ),
        7 => (
            CHAT,
            with_schema(holding(
                json!({ "type": "array", "minItems": near(1 << 30) }),
            )),
        ),
        8 => {
            // Each definition holds the next one twice.
            let next = |n| json!({ "$ref": format!("#/$defs/d{n}") });
            let mut all = Map::from_iter((0..near(128)).map(|n| {
                (
                    format!("d{n}"),
                    json!({ "allOf": [next(n + 1), next(n + 1)] }),
                )
            }));
            all.insert(
                format!("d{}", all.len()),
                json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] }),
            );
            let mut schema = holding(next(0));
            schema["$defs"] = all.into();
            (CHAT, with_schema(schema))
        }
        9 => (CHAT, with_tools(near(1024), 8)),
        10 => (CHAT, with_tools(near(1024), near(256))),
        11 => (CHAT, with_tools(1, near(9000))),
        12 => (
            COUNT,
            json!({ "messages": [user("a".repeat(near(BODY - 100)))] }),
        ),
        13 => (
            COUNT,
            json!({ "messages": [user("<|im_end|>".repeat(near(BODY / 10)))] }),
        ),
        14 => (
            CHAT,
            json!({ "messages": vec![user("a"); near(16_384)], "stream": true }),
        ),
        15 => (
            CHAT,
            json!({ "metadata": { "a": vec![json!({ "a": 0 }); near(BODY / 9)] } }),
        ),
        16 => (
            CHAT,
            json!({ "n": near(128), "max_tokens": 2, "logprobs": true, "top_logprobs": near(20) }),
        ),
        17 => (
            CHAT,
            json!({ "stop": vec!["a".repeat(near(1024)); near(64)] }),
        ),
        18 => (
            CHAT,
            json!({ "chat_template_kwargs": { "a": "a".repeat(near(256 << 10)) } }),
        ),
        19 => ("/v1/embeddings", json!({ "input": vec!["a"; near(2048)] })),
        _ => panic!("there are {KINDS} kinds"),
    };
    let mut request = json!({ "model": model });
    if route == CHAT {
        request["messages"] = json!([user("hi")]);
        request["max_tokens"] = 24.into();
    }
    request
        .as_object_mut()
        .unwrap()
        .extend(extra.as_object().unwrap().clone());
    (route, request)
}
