//! Messages: their text, the calls in them and the results of those.

use std::collections::HashSet;

use berth_protocol::{Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::ApiError;
use crate::fields::Fields;

/// Also the most parts of one message.
pub const MAX_MESSAGES: usize = 16_384;

/// Hints for a cache, and what the clients' libraries add to the text of an answer.
const IGNORED_IN_PART: [&str; 7] = [
    "cache_control",
    "prompt_cache_breakpoint",
    "annotations",
    "citations",
    "logprobs",
    "parsed",
    "parsed_output",
];

/// The list of messages under `name`, which has at least one.
pub fn messages(fields: &mut Fields, name: &str) -> Result<Vec<Fields>, ApiError> {
    let list = fields.list(name, MAX_MESSAGES)?;
    if list.is_empty() {
        return Err(fields.error(name, "is required, with at least one message"));
    }
    Ok(list)
}

pub fn role(fields: &mut Fields, allowed: &[&'static str]) -> Result<Role, ApiError> {
    Ok(match fields.require_one_of("role", allowed)? {
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => Role::System,
    })
}

/// A string, or a list of text parts.
pub fn text(fields: &mut Fields, name: &str) -> Result<Option<String>, ApiError> {
    match fields.peek(name) {
        Some(Value::Array(_)) => {
            let parts = fields
                .list(name, MAX_MESSAGES)?
                .into_iter()
                .map(|mut part| {
                    let kinds = [
                        "text",
                        "input_text",
                        "output_text",
                        "reasoning_text",
                        "summary_text",
                    ];
                    let is_text = |kind: &Value| kinds.iter().any(|each| kind == each);
                    match part.take_value("type").filter(|kind| !is_text(kind)) {
                        None => part_text(part),
                        Some(kind) => Err(part.error(
                            "type",
                            &format!(
                                "is not supported as {:.60}. Send only text",
                                kind.to_string()
                            ),
                        )),
                    }
                });
            Ok(Some(parts.collect::<Result<Vec<_>, _>>()?.join("\n")))
        }
        _ => fields.take(name, "a string, or a list of text parts"),
    }
}

/// The text of a part whose type has been read.
pub fn part_text(mut part: Fields) -> Result<String, ApiError> {
    let text = part.require("text", "a string")?;
    part.finish(&IGNORED_IN_PART)?;
    Ok(text)
}

/// A message's `content`, which only the assistant and its tools may leave out.
pub fn content(fields: &mut Fields, role: Role) -> Result<String, ApiError> {
    match text(fields, "content")? {
        None if matches!(role, Role::System | Role::User) => Err(fields.error(
            "content",
            "is required, as a string or a list of text parts",
        )),
        content => Ok(content.unwrap_or_default()),
    }
}

/// An earlier call's arguments, as an object or as the JSON text of one.
pub fn arguments(fields: &mut Fields, name: &str) -> Result<Value, ApiError> {
    match fields.take_value(name) {
        None => Ok(json!({})),
        Some(given @ (Value::Object(_) | Value::String(_))) => Ok(given),
        Some(_) => Err(fields.error(name, "must be an object, or the JSON text of one")),
    }
}

#[derive(Default)]
pub struct Conversation {
    messages: Vec<Message>,
    /// The id of each call so far.
    called: HashSet<String>,
}

impl Conversation {
    /// Adds a message as it is.
    pub fn push(&mut self, message: Message) {
        for call in &message.tool_calls {
            self.called.insert(call.id.clone());
        }
        self.messages.push(message);
    }

    /// The result of the call whose id is in `fields`, under `id_name`.
    pub fn add_result(
        &mut self,
        fields: &mut Fields,
        id_name: &str,
        content: String,
    ) -> Result<(), ApiError> {
        let id: String = fields.require(id_name, "a string")?;
        if !self.called.contains(&id) {
            return Err(fields.error(id_name, "is not the id of an earlier tool call"));
        }
        self.messages.push(Message {
            role: Role::Tool,
            content,
            tool_call_id: Some(id),
            ..Message::default()
        });
        Ok(())
    }

    /// Many templates take system text only at the start. Later system text stays in its place as
    /// the user's, since moving it to the start would spoil the cached prefix at every turn.
    pub fn add_text(&mut self, role: Role, text: &str) {
        let begun = self
            .messages
            .last()
            .is_some_and(|last| last.role != Role::System);
        let role = if role == Role::System && begun {
            Role::User
        } else {
            role
        };
        append(&mut self.turn(role).content, text);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        append(&mut self.turn(Role::Assistant).reasoning, text);
    }

    pub fn add_call(&mut self, call: ToolCall) {
        self.called.insert(call.id.clone());
        self.turn(Role::Assistant).tool_calls.push(call);
    }

    /// What one role says in a row is one message, since many templates want turns to alternate.
    fn turn(&mut self, role: Role) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message {
                role,
                ..Message::default()
            });
        }
        self.messages.last_mut().expect("there is a message by now")
    }

    /// `name` is the field that the messages came from.
    pub fn finish(self, name: &str) -> Result<Vec<Message>, ApiError> {
        let count = self.messages.len().max(self.called.len());
        if count > MAX_MESSAGES {
            let problem =
                format!("has {count} turns or tool calls, and the limit is {MAX_MESSAGES}");
            return Err(ApiError::field(name, &problem));
        }
        Ok(self.messages)
    }
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push('\n');
    }
    text.push_str(more);
}
