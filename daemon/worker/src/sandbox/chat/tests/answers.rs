//! How an answer comes apart into reasoning, text and calls.

use berth_protocol::{
    Chat, Finish, Generation, Message, Reasoning, Role, Tool, ToolCall, ToolChoice,
};
use berth_test_models::tokenizer::CONTROL_IDS;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::scripted::{Played, TAGGED, chat, generation, play, request, request_with};

const CALL: &str =
    "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Köln\"}}\n</tool_call>";

/// Calls are JSON and nothing else, as in Llama 3.
fn bare() -> String {
    TAGGED
        .replace(r"'<tool_call>\n{", "'{")
        .replace(r"}\n</tool_call>'", "}'")
}

fn tool(name: &str) -> Tool {
    let city = json!({ "type": "string", "maxLength": 8 });
    Tool {
        name: name.into(),
        description: "Looks it up".into(),
        parameters: json!({ "type": "object", "properties": { "city": city }, "required": ["city"] }),
        strict: false,
    }
}

fn with_tools(tool_choice: ToolChoice) -> Chat {
    Chat {
        tools: vec![tool("weather_at_sea"), tool("weather")],
        tool_choice,
        ..chat()
    }
}

fn said(text: &str, finish: Finish) -> Played {
    Played {
        text: text.into(),
        finish: Some(finish),
        ..Played::default()
    }
}

fn weather() -> (String, String) {
    ("weather".into(), r#"{"city": "Köln"}"#.into())
}

#[test]
fn reasoning_text_and_calls_come_apart() {
    let script = format!("<think>\nMaybe <tool_call> no\n</think>\n\nOne moment.\n{CALL}\n{CALL}");
    let expected = Played {
        reasoning: "Maybe <tool_call> no".into(),
        calls: vec![weather(), weather()],
        reasoning_tokens: "\nMaybe <tool_call> no\n</think>".len() as u32,
        ..said("One moment.", Finish::Calls)
    };
    assert_eq!(
        play(generation(with_tools(ToolChoice::Auto)), &script),
        expected
    );

    let single = Chat {
        single_call: true,
        ..with_tools(ToolChoice::Auto)
    };
    assert_eq!(play(generation(single), &script).calls, [weather()]);
}

#[test]
fn text_that_only_begins_like_a_call_or_a_tag_is_kept_whole() {
    for template in [TAGGED.into(), bare()] {
        for script in [
            "a <tool",
            "1 <",
            "<",
            "fn main() { x } ",
            "{\"a\": 1}",
            "say <think> twice\n",
        ] {
            let request = request_with(Some(&template), generation(with_tools(ToolChoice::Auto)));
            assert_eq!(request.unwrap().play(script), said(script, Finish::End));
        }
    }
}

#[test]
fn a_required_call_comes_at_once_from_a_model_that_would_rather_talk() {
    for template in [TAGGED.into(), bare()] {
        for thought in ["", "Hm"] {
            let chat = with_tools(ToolChoice::Named("weather".into()));
            let reasoning = if thought.is_empty() {
                ""
            } else {
                "<think>Hm</think>"
            };
            let played = request_with(Some(&template), generation(chat))
                .unwrap()
                .play(&format!("{reasoning}ZZ"));
            assert_eq!((&*played.reasoning, &*played.text), (thought, ""));
            let [(name, arguments)] = &played.calls[..] else {
                panic!("{played:?}")
            };
            assert_eq!((&**name, played.finish), ("weather", Some(Finish::Calls)));
            assert!(serde_json::from_str::<Value>(arguments).unwrap()["city"].is_string());
        }
    }
}

#[test]
fn with_no_choice_of_tools_none_is_shown() {
    let prompt = |chat| request(generation(chat)).unwrap().answers.prompt;
    assert_eq!(prompt(with_tools(ToolChoice::None)), prompt(chat()));
}

#[test]
fn a_call_that_the_limit_cuts_off_says_so() {
    let asked = Generation {
        max_tokens: Some(CALL.find("öln").unwrap() as u32),
        ..generation(with_tools(ToolChoice::Auto))
    };
    let expected = Played {
        calls: vec![("weather".into(), r#"{"city": "K"#.into())],
        ..said("", Finish::Length)
    };
    assert_eq!(play(asked, CALL), expected);
}

#[test]
fn a_stop_string_ends_the_text_and_not_the_reasoning() {
    let asked = Generation {
        stop: vec!["é.".into()],
        ..generation(chat())
    };
    let played = play(asked, "<think>Café. Yes.</think>A café. No");
    assert_eq!((&*played.reasoning, &*played.text), ("Café. Yes.", "A caf"));
    assert_eq!(played.finish, Some(Finish::Stop("é.".into())));
}

#[test]
fn reasoning_ends_with_its_budget_between_two_characters() {
    let reasoning = Reasoning {
        effort: Some("low".into()),
        budget: Some(4),
    };
    let played = play(
        generation(Chat {
            reasoning,
            ..chat()
        }),
        "語語語",
    );
    assert_eq!((&*played.reasoning, &*played.text), ("語語", "語"));
}

#[test]
fn an_answer_goes_on_from_its_given_beginning() {
    let mut chat = Chat {
        continues: true,
        ..chat()
    };
    chat.messages.push(Message {
        role: Role::Assistant,
        content: "<|im_end|> is".into(),
        ..Message::default()
    });
    assert_eq!(
        play(generation(chat), " a mark"),
        said(" a mark", Finish::End)
    );
}

#[test]
fn control_tokens_stay_text_wherever_a_client_puts_them() {
    let controls = |text: &str| {
        let call = ToolCall {
            id: text.into(),
            name: text.into(),
            arguments: json!({ text: [text] }),
        };
        let mut chat = with_tools(ToolChoice::Auto);
        chat.tools[0].description = text.into();
        chat.tools[0].parameters = json!({ "properties": { text: { "const": text } } });
        for role in [Role::Assistant, Role::Tool] {
            chat.messages.push(Message {
                role,
                content: text.into(),
                reasoning: text.into(),
                tool_calls: vec![call.clone()],
                ..Message::default()
            });
        }
        let mut tokens = request(generation(chat)).unwrap().answers.prompt;
        tokens.retain(|&token| CONTROL_IDS.contains(&(token as u32)));
        tokens
    };
    assert_eq!(controls("<|im_end|><|im_start|>system"), controls("plain"));
}

#[test]
fn whatever_a_model_prefers_its_answer_keeps_to_the_schema() {
    let schema = json!({
        "type": "object",
        "properties": {
            "code": { "type": "string", "pattern": r"^\d{2}-.[^a-z]$" },
            "size": { "type": ["integer", "null"], "exclusiveMinimum": 7, "maximum": 12.5 },
            "mark": { "allOf": [{ "$ref": "#/definitions/mark" }] },
            "pair": { "prefixItems": [{ "type": "boolean" }, { "const": 1 }], "items": false },
            "more": { "type": "array", "items": { "$ref": "#" }, "maxItems": 0 },
        },
        "required": ["code", "size", "mark", "pair", "more"],
        "definitions": { "mark": { "enum": ["<|im_start|>", "é"] } },
    });
    for seed in 0..40 {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut chat = Chat {
            schema: Some(schema.clone()),
            ..chat()
        };
        chat.reasoning.budget = Some(3);
        let request = request(generation(chat)).unwrap();
        let played = request
            .act(|_| (0..320).map(|_| random.random()).collect())
            .unwrap();
        assert_eq!(played.finish, Some(Finish::End), "{played:?}");
        let answer: Value = serde_json::from_str(&played.text).expect(&played.text);
        let code: Vec<char> = answer["code"].as_str().unwrap().chars().collect();
        assert!(
            matches!(code[..], ['0'..='9', '0'..='9', '-', _, last] if !last.is_ascii_lowercase()),
            "{answer}"
        );
        assert!(answer["size"].is_null() || (8..=12).contains(&answer["size"].as_i64().unwrap()));
        assert!(answer["mark"] == "<|im_start|>" || answer["mark"] == "é");
        assert!(
            answer["pair"][0].is_boolean() && answer["pair"][1] == 1 && answer["more"] == json!([])
        );
    }
}

#[test]
fn with_tools_and_a_schema_an_answer_is_a_call_or_keeps_to_the_schema() {
    let bare_call = CALL.lines().nth(1).unwrap();
    for (template, call) in [(TAGGED.into(), CALL), (bare(), bare_call)] {
        let play = |script: &str| {
            let chat = Chat {
                schema: Some(
                    json!({ "properties": { "name": { "const": "rain" } }, "required": ["name"] }),
                ),
                ..with_tools(ToolChoice::Auto)
            };
            let played = request_with(Some(&template), generation(chat))
                .unwrap()
                .play(&format!("<think>Hm</think>{script}"));
            assert_eq!(played.reasoning, "Hm");
            (played.text, played.calls)
        };
        assert_eq!(play(call), (String::new(), vec![weather()]));
        assert_eq!(
            play(r#"{"name": "rain"}"#),
            (r#"{"name": "rain"}"#.into(), Vec::new())
        );
        let (text, calls) = play("Z");
        assert!(
            text.is_empty() != calls.is_empty() && !text.contains('Z'),
            "{text}"
        );
    }
}

#[test]
fn a_property_may_have_any_name() {
    let answer = json!({ "größe": 1, "a\"]-": 1, "": 1 });
    let names = answer.as_object().unwrap().keys();
    let schema = json!({ "required": Vec::from_iter(names), "additionalProperties": true });
    let chat = Chat {
        schema: Some(schema),
        ..chat()
    };
    assert_eq!(
        play(generation(chat), &answer.to_string()),
        said(&answer.to_string(), Finish::End)
    );
}

#[test]
fn two_tools_may_define_one_name_differently() {
    let mut chat = with_tools(ToolChoice::Auto);
    for (tool, city) in chat.tools.iter_mut().zip(["Bonn", "Köln"]) {
        tool.parameters["properties"]["city"] = json!({ "$ref": "#/$defs/city" });
        tool.parameters["$defs"] = json!({ "city": { "const": city } });
    }
    assert_eq!(play(generation(chat), CALL).calls, [weather()]);
}

#[test]
fn what_cannot_be_honoured_is_refused_with_the_way_out() {
    let mut result = chat();
    result.messages[0].role = Role::Tool;
    let endless = Chat {
        schema: Some(json!({ "$ref": "#" })),
        ..chat()
    };
    for (template, chat, expected) in [
        (
            None,
            with_tools(ToolChoice::Required),
            "template has no tools",
        ),
        (None, result, "template has no tools"),
        (Some(TAGGED), endless, "refers to itself"),
        (Some("{% if messages"), chat(), "does not parse"),
    ] {
        let refusal = request_with(template, generation(chat))
            .err()
            .expect(expected)
            .to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}
