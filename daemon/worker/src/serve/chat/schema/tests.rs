use super::*;

fn problem(schema: Value) -> String {
    enforce(&schema, "it", "t").unwrap_err().to_string()
}

#[test]
fn what_a_grammar_would_pass_over_is_named_with_its_place() {
    let property = |schema: Value| json!({ "type": "object", "properties": { "a": schema } });
    for (schema, keyword) in [
        (json!({ "type": "number", "maximum": 1 }), "maximum"),
        (json!({ "type": "integer", "multipleOf": 5 }), "multipleOf"),
        (
            json!({ "type": "array", "uniqueItems": true }),
            "uniqueItems",
        ),
        (json!({ "type": "string", "maxLength": 5000 }), "maxLength"),
        (
            json!({ "type": "string", "pattern": "a+", "minLength": 2 }),
            "minLength",
        ),
        (json!({ "pattern": "(?!a)" }), "pattern"),
        (json!({ "enum": Vec::from_iter(0..2000) }), "enum"),
        (json!({ "not": { "const": 1 } }), "not"),
        (
            json!({ "allOf": [{ "type": "string" }, { "minLength": 1 }] }),
            "allOf",
        ),
        (json!({ "$ref": "#", "required": ["b"] }), "required"),
        (json!({ "$ref": "other.json" }), "$ref"),
        (json!({ "type": "text" }), "type"),
        (json!(false), "false"),
    ] {
        let expected = format!("it has `{keyword}` at #/properties/a, ");
        assert!(
            problem(property(schema.clone())).starts_with(&expected),
            "{schema}"
        );
        let tool = Tool {
            name: "f".into(),
            description: String::new(),
            parameters: property(schema),
            strict: false,
        };
        assert!(of_tool(&tool, 0).is_ok());
        assert!(
            of_tool(
                &Tool {
                    strict: true,
                    ..tool
                },
                0
            )
            .is_err()
        );
    }
}

#[test]
fn a_schema_that_would_stall_the_engine_is_refused() {
    let chain = |length: usize, link: fn(Value) -> Value| {
        let links = (0..length).map(|at| {
            (
                at.to_string(),
                link(json!({ "$ref": format!("#/d/{}", at + 1) })),
            )
        });
        let all: Node = links.chain([(length.to_string(), json!({}))]).collect();
        json!({ "$ref": "#/d/0", "d": all })
    };
    assert!(problem(chain(200, |next| next)).contains("nested more than 128"));
    assert!(
        problem(chain(40, |next| json!({ "anyOf": [next, next] }))).contains("1024 alternatives")
    );
    let optional: Node = (0..300).map(|name| (name.to_string(), json!({}))).collect();
    assert!(problem(json!({ "properties": optional })).contains("256 optional"));
    assert!(
        problem(json!({ "type": "integer", "minimum": 1.2, "maximum": 1.8 })).contains("no value")
    );
}
