//! A chat in the form in which the engine's templates take it.

use std::collections::HashMap;

use berth_ggml::{CallPolicy, Conversation, Template};
use berth_protocol::{Chat, Message, RequestError, Role, ToolChoice};
use serde_json::{Value, json};

/// As for a field of a request.
const DEEPEST_ARGUMENTS: usize = 64;

pub fn has_single_call(chat: &Chat) -> bool {
    chat.single_call || matches!(chat.tool_choice, ToolChoice::Named(_))
}

/// The conversation as the model is to see it.
pub fn conversation(chat: &Chat, template: &Template) -> Result<Conversation, RequestError> {
    let refuse = |problem: &str| Err(RequestError::Invalid(problem.into()));
    let calls = match chat.tool_choice {
        ToolChoice::None => CallPolicy::None,
        ToolChoice::Auto if chat.tools.is_empty() => CallPolicy::None,
        ToolChoice::Auto => CallPolicy::Auto,
        ToolChoice::Required | ToolChoice::Named(_) => CallPolicy::Required,
    };
    let is_about_tools =
        |message: &Message| message.role == Role::Tool || !message.tool_calls.is_empty();
    if (calls != CallPolicy::None || chat.messages.iter().any(is_about_tools))
        && !template.has_tools()
    {
        return refuse(
            "the model's chat template has no tools. Leave out `tools` and their messages, or set \
             `chat_template` for this model to one that has them",
        );
    }
    let mut variables = chat.variables.clone();
    if let Some(effort) = &chat.reasoning.effort {
        variables.insert("reasoning_effort".into(), effort.as_str().into());
    }
    // These would put text into the prompt behind the back of the request's own fields.
    if let Some(name) = ["messages", "tools"]
        .iter()
        .find(|&&name| variables.contains_key(name))
    {
        return refuse(&format!(
            "`chat_template_kwargs` cannot set `{name}`. Use the request's own field"
        ));
    }
    let thinks = variables.remove("enable_thinking") != Some(json!(false));
    // A model that is shown no tools calls none.
    let tools = chat.tools.iter().filter(|_| calls != CallPolicy::None);
    Ok(Conversation {
        messages: messages(&chat.messages),
        continues: chat.continues,
        tools: tools
            .map(|tool| function(&tool.name, &tool.description, &tool.parameters))
            .collect(),
        calls,
        several_calls: !has_single_call(chat),
        // An answer that has to be a call has no text for a schema to hold.
        schema: chat
            .schema
            .clone()
            .filter(|_| calls != CallPolicy::Required),
        reasons: thinks && chat.reasoning.budget != Some(0),
        variables,
    })
}

fn messages(messages: &[Message]) -> Vec<Value> {
    let mut called = HashMap::new();
    let each = messages.iter().map(|it| {
        called.extend(it.tool_calls.iter().map(|call| (&call.id, &call.name)));
        // A result is named after its tool.
        let name = it
            .tool_call_id
            .as_ref()
            .and_then(|id| called.get(id).copied());
        message(it, name.or(it.name.as_ref()).map_or("", String::as_str))
    });
    each.collect()
}

fn message(message: &Message, name: &str) -> Value {
    let calls = message.tool_calls.iter().map(|call| {
        json!({ "type": "function", "id": call.id, "function": { "name": call.name, "arguments": arguments(&call.arguments) } })
    });
    json!({
        "role": message.role,
        "content": message.content,
        "name": name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls.collect::<Value>(),
        "tool_call_id": message.tool_call_id.as_deref().unwrap_or(""),
    })
}

/// Templates need an object, even for a call that was cut off. A refusal would end the conversation
/// for good.
fn arguments(given: &Value) -> Value {
    fn is_shallow(value: &Value, levels: usize) -> bool {
        let is_shallow = |inner| levels > 0 && is_shallow(inner, levels - 1);
        match value {
            Value::Array(items) => items.iter().all(is_shallow),
            Value::Object(members) => members.values().all(is_shallow),
            _ => true,
        }
    }
    match given.as_str() {
        None => given.clone(),
        Some(text) if text.trim().is_empty() => json!({}),
        Some(text) => (serde_json::from_str(text).ok())
            .filter(|parsed: &Value| parsed.is_object() && is_shallow(parsed, DEEPEST_ARGUMENTS))
            .unwrap_or_else(|| json!({ "arguments": text })),
    }
}

pub fn function(name: &str, description: &str, parameters: &Value) -> Value {
    json!({ "type": "function", "function": { "name": name, "description": description, "parameters": parameters } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_named_after_the_latest_call_with_its_id() {
        let turn = |name: &str| {
            let call = berth_protocol::ToolCall {
                id: "1".into(),
                name: name.into(),
                arguments: json!({}),
            };
            [
                Message {
                    tool_calls: vec![call],
                    ..Message::default()
                },
                Message {
                    tool_call_id: Some("1".into()),
                    ..Message::default()
                },
            ]
        };
        let shown = messages(&[turn("a"), turn("b")].concat());
        assert_eq!(
            Vec::from_iter(shown.iter().map(|it| &it["name"])),
            ["", "a", "", "b"]
        );
    }

    #[test]
    fn an_earlier_calls_arguments_become_an_object() {
        let deep = format!("{{\"x\": {}{}}}", "[".repeat(100), "]".repeat(100));
        for (given, expected) in [
            (json!({ "x": 1 }), json!({ "x": 1 })),
            (json!("{\"x\": 1}"), json!({ "x": 1 })),
            (json!(" "), json!({})),
            (json!("{\"x"), json!({ "arguments": "{\"x" })),
            (json!("[1]"), json!({ "arguments": "[1]" })),
            (json!(deep), json!({ "arguments": deep })),
        ] {
            assert_eq!(arguments(&given), expected);
        }
    }
}
