//! Calls in the formats of real templates, which `make test` fetches with llama.cpp's source.

use berth_ggml::Template;
use berth_protocol::{Chat, Finish, Generation, Message, Role, Tool, ToolCall, ToolChoice};
use berth_test_models::real_template;
use serde_json::{Value, json};

use super::scripted::{MODEL, Played, chat, generation, request_with};
use crate::sandbox::chat::conversation::conversation;

/// One for each way of writing a call that the engine knows.
const FORMATS: [&str; 21] = [
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
    "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4",
    "MiniMax-M2",
    "MiniMax-M3",
    "Kimi-K2-Instruct",
    "Kimi-K3",
    "LFM2.5-8B-A1B",
    "inclusionai-ling-3.0-flash",
    "openbmb-MiniCPM5-1B",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "meta-llama-Llama-3.3-70B-Instruct",
    "ByteDance-Seed-OSS",
    "Cohere2MoE",
    "muse-glimmer",
];

fn read_tool(strict: bool) -> Tool {
    let parameters = json!({
        "type": "object",
        "properties": {
            "path": { "type": "string", "description": "Of a file" },
            "limit": { "type": "integer", "maximum": 50, "description": "Lines" },
            "offset": { "type": "integer", "description": "Lines" },
            "mode": { "type": "string", "enum": ["text", "hex"], "description": "How" },
            "day": { "type": "string", "format": "date", "description": "When" },
            "link": { "type": "string", "pattern": "^https?://", "maxLength": 20, "description": "Where" },
            "名前": { "type": "string", "description": "Name" },
            "場所": { "type": "integer", "description": "Place" },
            "range": { "type": "object", "$ref": "#/$defs/range", "description": "Part" },
            "tags": { "type": "array", "items": { "type": "string" }, "maxItems": 2, "description": "Any" },
        },
        "required": ["path", "mode"],
        "$defs": { "range": { "type": "object", "properties": { "to": { "type": "number" }, "from": { "type": "number" } } } },
    });
    Tool {
        name: "read".into(),
        description: "Reads".into(),
        parameters,
        strict,
    }
}

fn with_tools(strict: bool, tool_choice: ToolChoice) -> Chat {
    let other = Tool {
        name: "read_all".into(),
        ..read_tool(strict)
    };
    Chat {
        tools: vec![other, read_tool(strict)],
        tool_choice,
        ..chat()
    }
}

/// What the template itself writes for an answer and the message after it, beyond its prompt.
fn written(source: &str, mut chat: Chat, answer: Message, next: Message) -> Result<String, String> {
    let template = Template::new(&MODEL, Some(source)).unwrap();
    let render = |chat: &Chat| {
        let conversation = conversation(chat, &template).map_err(|error| error.to_string())?;
        Ok::<_, String>(
            template
                .render(&conversation)
                .map_err(|error| error.0)?
                .prompt,
        )
    };
    let prompt = render(&chat)?;
    chat.messages.extend([
        Message {
            role: Role::Assistant,
            reasoning: "Hm".into(),
            ..answer
        },
        next,
    ]);
    let later = render(&chat)?;
    let mut pairs = prompt.char_indices().zip(later.chars());
    let differs = pairs.find(|((_, ours), theirs)| ours != theirs);
    Ok(later[differs.map_or(prompt.len(), |((at, _), _)| at)..].into())
}

fn script(source: &str, arguments: &Value) -> Result<String, String> {
    let tool = Tool {
        parameters: json!({ "type": "object", "properties": {} }),
        ..read_tool(false)
    };
    let id = "functions.read:0";
    let call = ToolCall {
        id: id.into(),
        name: "read".into(),
        arguments: arguments.clone(),
    };
    let result = Message {
        role: Role::Tool,
        tool_call_id: Some(id.into()),
        content: "ok".into(),
        ..Message::default()
    };
    written(
        source,
        Chat {
            tools: vec![tool],
            ..chat()
        },
        Message {
            tool_calls: vec![call],
            ..Message::default()
        },
        result,
    )
}

fn answer(source: &str, chat: Chat, script: &str) -> Result<Played, String> {
    let asked = Generation {
        max_tokens: Some(script.len() as u32 + 100),
        ..generation(chat)
    };
    request_with(Some(source), asked)
        .map_err(|error| error.to_string())?
        .try_play(script)
}

fn calls(played: &Played) -> Vec<(&str, Value)> {
    let parsed =
        |text: &String| serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into());
    played
        .calls
        .iter()
        .map(|(name, arguments)| (name.as_str(), parsed(arguments)))
        .collect()
}

/// Names every format that fails, and not only the first.
fn for_each_format(check: impl Fn(&str) -> Result<(), String>) {
    let failures = FORMATS
        .iter()
        .filter_map(|name| Some(format!("{name}: {}", check(&real_template(name)).err()?)));
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn arguments_come_in_any_order_and_none_is_lost() {
    let arguments = json!({
        "offset": 70, "tags": ["a", "b"], "range": { "from": 1, "to": 2.5 }, "limit": 5, "場所": 3, "名前": "é",
        "link": "https://a.example/b", "day": "2027-01-31", "mode": "hex", "path": "a <b> \"c\"",
    });
    for_each_format(|source| {
        let mut arguments = arguments.clone();
        // Two templates write these as Python does, and their parsers take only JSON.
        if source.contains("<![CDATA[") || source.contains("<seed:tool_call>") {
            arguments
                .as_object_mut()
                .unwrap()
                .retain(|name, _| name != "tags" && name != "range");
        }
        let script = script(source, &arguments)?;
        for (strict, choice) in [(false, ToolChoice::Auto), (true, ToolChoice::Required)] {
            let played = answer(source, with_tools(strict, choice), &script)?;
            // The script goes on with the next message, where a model would end.
            if calls(&played).first() != Some(&("read", arguments.clone())) {
                return Err(format!("{played:?} for {script:?}"));
            }
        }
        Ok(())
    });
}

#[test]
fn a_strict_tool_is_never_called_against_its_schema() {
    for_each_format(|source| {
        for (name, wrong) in [
            ("mode", json!("base64")),
            ("day", json!("Monday")),
            ("link", json!("ftp://a")),
            ("link", json!("https://a.example/much/too/long")),
            ("limit", json!(51)),
            ("tags", json!(["a", "b", "c"])),
            ("mode", Value::Null),
        ] {
            let mut arguments = json!({ "path": "a", "mode": "hex" });
            arguments[name] = wrong.clone();
            arguments
                .as_object_mut()
                .unwrap()
                .retain(|_, value| !value.is_null());
            let played = answer(
                source,
                with_tools(true, ToolChoice::Auto),
                &script(source, &arguments)?,
            )?;
            let is_wrong = |(_, given): &(&str, Value)| given.is_object() && given[name] == wrong;
            if played.calls.is_empty() || calls(&played).iter().any(is_wrong) {
                return Err(format!("{played:?} for {arguments}"));
            }
        }
        Ok(())
    });
}

#[test]
fn an_answer_keeps_to_its_schema_after_any_reasoning() {
    let schema = json!({ "properties": { "a": { "enum": [1] } }, "required": ["a"] });
    for_each_format(|source| {
        let mut chat = Chat {
            schema: Some(schema.clone()),
            ..chat()
        };
        chat.reasoning.budget = Some(4);
        let against = Message {
            content: r#"{"a": 2}"#.into(),
            ..Message::default()
        };
        let script = written(
            source,
            super::scripted::chat(),
            against,
            chat.messages[0].clone(),
        )?;
        match answer(source, chat, &script) {
            Err(refusal) if refusal.contains("gives no way") => Ok(()),
            Ok(played) if serde_json::from_str(&played.text).ok() == Some(json!({ "a": 1 })) => {
                Ok(())
            }
            other => Err(format!("{other:?}")),
        }
    });
}

#[test]
fn an_argument_ends_at_its_tag_with_or_without_a_line_break() {
    let call = |path: &str, close: &str| {
        format!(
            "<tool_call>\n<function=read>\n<parameter=mode>\nhex\n</parameter>\n<parameter=path>\n{path}{close}</function>\n</tool_call>\n"
        )
    };
    for close in [
        "\n</parameter>\n",
        "</parameter>\n",
        "</parameter>",
        "\n</parameter>",
    ] {
        for path in ["x", "<parameter>x</parameter>\n<next/>"] {
            let script = call(path, close) + &call("y", "\n</parameter>\n");
            let played = answer(
                &real_template("Qwen3-Coder"),
                with_tools(false, ToolChoice::Auto),
                &script,
            )
            .unwrap();
            let read = |path| ("read", json!({ "mode": "hex", "path": path }));
            assert_eq!(
                (calls(&played), &played.finish),
                (vec![read(path), read("y")], &Some(Finish::Calls)),
                "{close:?}"
            );
        }
    }
}

#[test]
fn a_call_streams_before_it_ends() {
    let source = real_template("GLM-4.7-Flash");
    let script = script(&source, &json!({ "path": "a long path", "mode": "hex" })).unwrap();
    let asked = Generation {
        max_tokens: script.find(" path").map(|at| at as u32),
        ..generation(with_tools(false, ToolChoice::Auto))
    };
    let played = request_with(Some(&source), asked).unwrap().play(&script);
    assert_eq!(played.calls, [("read".into(), r#"{"path":"a long"#.into())]);
}

#[test]
fn reasoning_that_begins_again_is_counted_and_kept_within_the_budget() {
    let source = real_template("openai-gpt-oss-120b");
    let thought = "<|channel|>analysis<|message|>abcdefghij<|end|><|start|>assistant";
    let play = |thoughts: usize, budget| {
        let mut chat = chat();
        chat.reasoning.budget = budget;
        let script = thought.repeat(thoughts) + "<|channel|>final<|message|>Yes";
        answer(&source, chat, &script).unwrap()
    };
    let (once, twice) = (play(1, None), play(2, None));
    assert_eq!(
        (twice.reasoning_tokens, &*twice.text),
        (2 * once.reasoning_tokens, "Yes")
    );
    let cut = play(2, Some(once.reasoning_tokens + 3));
    assert_eq!(cut.reasoning, "abcdefghijabc");
}

#[test]
fn an_optional_string_is_null_or_text() {
    let or_null =
        |schema| json!({ "type": ["string", "null"], "description": "Any", "enum": schema });
    let properties = json!({ "a": or_null(Value::Null), "b": or_null(json!(["none", null])) });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["a", "b"] });
    let tools = vec![Tool {
        parameters,
        ..read_tool(true)
    }];
    for_each_format(|source| {
        // This template cannot show a tool whose argument has several types.
        if source.contains("<seed:tool_call>") {
            return Ok(());
        }
        let asked = Chat {
            tools: tools.clone(),
            ..chat()
        };
        // Templates spell null in several ways, so it is put in for a string.
        let texts = json!({ "a": "nullable", "b": "none" });
        let with_texts = script(source, &texts)?;
        let with_nulls = ["nullable", "none"]
            .iter()
            .fold(with_texts.clone(), |script, word| {
                let quoted = ["\"", "'", "<|\"|>", ""].map(|quote| format!("{quote}{word}{quote}"));
                quoted
                    .iter()
                    .fold(script, |script, it| script.replace(it, "null"))
            });
        for (script, expected) in [
            (with_texts, texts),
            (with_nulls, json!({ "a": null, "b": null })),
        ] {
            let played = answer(source, asked.clone(), &script)?;
            if calls(&played).first() != Some(&("read", expected)) {
                return Err(format!("{played:?} for {script:?}"));
            }
        }
        Ok(())
    });
}
