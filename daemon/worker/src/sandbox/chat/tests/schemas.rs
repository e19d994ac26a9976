//! What schemas let through, as an answer's and as a tool's.

use berth_protocol::{Chat, Finish, Tool, ToolChoice};
use serde_json::{Map, Value, json};

use super::scripted::{chat, generation, play, request};

fn holding(schema: &Value) -> Value {
    let mut schema = json!({ "type": "object", "properties": { "a": schema }, "required": ["a"] });
    schema["$defs"] = schema["properties"]["a"]
        .get("$defs")
        .cloned()
        .unwrap_or(json!({}));
    schema
}

fn as_answer(schema: Value) -> Chat {
    Chat {
        schema: Some(schema),
        ..chat()
    }
}

fn as_tool(parameters: Value, strict: bool) -> Chat {
    let tool = Tool {
        name: "f".into(),
        description: String::new(),
        parameters,
        strict,
    };
    Chat {
        tools: vec![tool],
        tool_choice: ToolChoice::Auto,
        ..chat()
    }
}

fn call_passes(parameters: Value, strict: bool, arguments: &str) -> bool {
    let script =
        format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
    let played = play(generation(as_tool(parameters, strict)), &script);
    played.finish == Some(Finish::Calls) && played.calls == [("f".into(), arguments.into())]
}

/// Whether a model can write the value, which has to be the same both ways.
fn passes(schema: &Value, value: &Value) -> bool {
    let text = json!({ "a": value }).to_string();
    let played = play(generation(as_answer(holding(schema))), &text);
    let passes = played.finish == Some(Finish::End) && played.text == text;
    assert_eq!(
        call_passes(holding(schema), true, &text),
        passes,
        "{schema} {value}"
    );
    passes
}

#[test]
fn what_pydantic_models_ask_for_is_enforced() {
    let text = |count: usize| json!("é".repeat(count));
    let pet =
        |kind: &str| json!({ "properties": { "kind": { "const": kind } }, "required": ["kind"] });
    for (schema, good, bad) in [
        (
            json!({ "type": "number", "exclusiveMinimum": 0, "maximum": 1 }),
            json!([0.25, 1]),
            json!([0, 1.5, -1]),
        ),
        (
            json!({ "type": "integer", "multipleOf": 5, "minimum": -10 }),
            json!([-10, 35]),
            json!([-15, 7]),
        ),
        (
            json!({ "type": "string", "minLength": 2, "maxLength": 5000 }),
            json!([text(2), text(900)]),
            json!([text(1)]),
        ),
        (
            json!({ "type": "string", "pattern": "^[a-z]+$", "maxLength": 3 }),
            json!(["abc"]),
            json!(["abcd", "aB"]),
        ),
        (
            json!({ "type": "string", "pattern": "^https?://" }),
            json!(["http://a/\"b\""]),
            json!(["a http://"]),
        ),
        (
            json!({ "pattern": r"\d{2}" }),
            json!(["a12b"]),
            json!(["a1b", "٣٣"]),
        ),
        (
            json!({ "pattern": r"^a$|b$|^(c|d)" }),
            json!(["a", "xb", "cx", "dx"]),
            json!(["ax", "xd"]),
        ),
        (
            json!({ "pattern": "^([a-z]*,?){1,50}$" }),
            json!(["ab,cd,efghijklmnopqrstuvwxyz".repeat(4)]),
            json!(["A"]),
        ),
        (
            json!({ "type": "string", "format": "email" }),
            json!(["a.b@c.example"]),
            json!(["a.b"]),
        ),
        (
            json!({ "type": "string", "format": "uri", "minLength": 1, "maxLength": 2083 }),
            json!(["https://a.example/b?c=1"]),
            json!(["a b"]),
        ),
        (
            json!({ "type": "string", "format": "date-time" }),
            json!(["2027-01-02T03:04:05Z"]),
            json!(["2027-13-02T03:04:05Z"]),
        ),
        (
            json!({ "type": "string", "format": "path" }),
            json!(["any thing"]),
            json!([1]),
        ),
        (
            json!({ "anyOf": [{ "type": "string", "enum": ["x"] }, { "type": "null" }], "default": null }),
            json!(["x", null]),
            json!(["y"]),
        ),
        (
            json!({ "enum": Vec::from_iter(0..2000) }),
            json!([0, 1999]),
            json!([2000]),
        ),
        (
            json!({ "type": "object", "additionalProperties": { "type": "integer" } }),
            json!([{}, { "x": 1, "y": 2 }]),
            json!([{ "x": "1" }]),
        ),
        (
            json!({ "oneOf": [pet("cat"), pet("dog")], "discriminator": { "propertyName": "kind" } }),
            json!([{ "kind": "dog" }]),
            json!([{ "kind": "cow" }, { "kind": "cat", "x": 1 }]),
        ),
        (
            json!({ "allOf": [pet("cat"), { "properties": { "age": { "maximum": 9 } } }] }),
            json!([{ "kind": "cat", "age": 3 }]),
            json!([{ "kind": "cat", "age": 30 }]),
        ),
        (
            json!({ "$ref": "#/$defs/n", "maximum": 3, "$defs": { "n": { "type": "integer" } } }),
            json!([3]),
            json!([4]),
        ),
        (
            json!({ "prefixItems": [{ "type": "boolean" }, { "type": "null" }], "minItems": 2, "maxItems": 2 }),
            json!([[true, null]]),
            json!([[true]]),
        ),
        (
            json!({ "items": { "type": "integer" }, "minItems": 2, "maxItems": 3000 }),
            json!([[1, 2], [1, 2, 3]]),
            json!([[1]]),
        ),
    ] {
        good.as_array()
            .unwrap()
            .iter()
            .for_each(|value| assert!(passes(&schema, value), "{schema} {value}"));
        bad.as_array()
            .unwrap()
            .iter()
            .for_each(|value| assert!(!passes(&schema, value), "{schema} {value}"));
    }
}

#[test]
fn an_ambiguous_recursive_schema_is_followed_deep_down() {
    let tree = json!({ "$ref": "#/$defs/tree" });
    let node = |op: &str| json!({ "properties": { "left": tree, "op": { "const": op }, "right": tree }, "required": ["left", "op", "right"] });
    let options: Vec<_> = ["+", "-", "*", "/"]
        .map(node)
        .into_iter()
        .chain([json!({ "type": "number" })])
        .collect();
    let schema = json!({ "$ref": "#/$defs/tree", "$defs": { "tree": { "anyOf": options } } });
    let value = (0..30).fold(
        json!(1),
        |left, _| json!({ "left": left, "op": "/", "right": 2 }),
    );
    assert!(passes(&schema, &value));
}

#[test]
fn each_of_many_arguments_comes_once_and_the_required_all_come() {
    let names = Vec::from_iter((0..70).map(|index| format!("p{index}")));
    let properties: Map<_, _> = names
        .iter()
        .map(|name| (name.clone(), json!({ "const": 1 })))
        .collect();
    let passes = |required: usize, given: &[usize]| {
        let members = Vec::from_iter(given.iter().map(|index| format!("\"p{index}\":1")));
        let parameters = json!({ "properties": properties, "required": names[..required] });
        call_passes(parameters, true, &format!("{{{}}}", members.join(",")))
    };
    assert!(
        passes(0, &[])
            && passes(2, &[69, 1, 30, 0])
            && passes(60, &Vec::from_iter((0..48).rev().chain(48..61)))
    );
    assert!(!passes(2, &[1, 30]) && !passes(2, &[0, 1, 1]) && !passes(60, &Vec::from_iter(0..59)));
}

#[test]
fn what_a_grammar_would_pass_over_is_named_with_its_place() {
    for (schema, keyword) in [
        (
            json!({ "type": "array", "uniqueItems": true }),
            "uniqueItems",
        ),
        (json!({ "pattern": "(?!a)" }), "pattern"),
        (json!({ "pattern": r"\bword" }), "pattern"),
        (json!({ "pattern": "a^b" }), "pattern"),
        (json!({ "not": { "const": 1 } }), "not"),
        (json!({ "$ref": "other.json" }), "$ref"),
        (json!({ "type": "text" }), "type"),
        (json!({ "minimum": "3" }), "minimum"),
    ] {
        for chat in [as_answer(holding(&schema)), as_tool(holding(&schema), true)] {
            let refusal = request(generation(chat)).err().expect(keyword).to_string();
            assert!(
                refusal.contains(&format!(" has `{keyword}` at #/properties/a, ")),
                "{refusal}"
            );
        }
        assert!(
            request(generation(as_tool(holding(&schema), false))).is_ok(),
            "{schema}"
        );
    }
}

#[test]
fn a_schema_that_nothing_fits_or_that_is_too_deep_is_refused() {
    let links = (0..200).map(|at| (at.to_string(), json!({ "$ref": format!("#/d/{}", at + 1) })));
    let chain: Map<_, _> = links.chain([("200".into(), json!({}))]).collect();
    let empty = json!({ "type": "integer", "minimum": 1.2, "maximum": 1.8 });
    for (schema, expected) in [
        (
            json!({ "$ref": "#/d/0", "d": chain }),
            "nested more than 128",
        ),
        (empty.clone(), "Unsatisfiable"),
    ] {
        let refusal = request(generation(as_answer(schema)))
            .err()
            .expect(expected)
            .to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
    assert!(call_passes(holding(&empty), false, r#"{"a":7}"#));
}
