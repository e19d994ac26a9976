//! Writes a message, whole or as events. Each part of the answer is a content block.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_protocol::{Finish, TokenUsage};
use serde_json::{Map, Value, json};

use super::blocks::SIGNATURE;
use crate::ApiError;
use crate::writing::transcript::{Change, Choice, Kind, Part, State, Transcript};
use crate::writing::{Events, ReplyWriter, random_id};

pub struct MessageWriter {
    id: String,
    model: String,
    max_tokens: u32,
    omits_thinking: bool,
}

impl MessageWriter {
    pub fn new(model: &str, max_tokens: u32, omits_thinking: bool) -> Self {
        Self {
            id: format!("msg_{}", random_id()),
            model: model.into(),
            max_tokens,
            omits_thinking,
        }
    }

    fn block(&self, part: &Part) -> Value {
        match &part.kind {
            Kind::Reasoning => {
                let shown = if self.omits_thinking { "" } else { &part.text };
                json!({ "type": "thinking", "thinking": shown, "signature": self.signature(part) })
            }
            Kind::Text => json!({ "type": "text", "text": part.text }),
            Kind::ToolCall { id, name } => {
                // Arguments that were cut off are no object.
                let input: Map<_, _> = serde_json::from_str(&part.text).unwrap_or_default();
                json!({ "type": "tool_use", "id": id, "name": name, "input": input })
            }
        }
    }

    fn signature(&self, part: &Part) -> String {
        match part.state {
            State::Open => String::new(),
            _ if self.omits_thinking => SIGNATURE.to_owned() + &BASE64_STANDARD.encode(&part.text),
            _ => SIGNATURE.into(),
        }
    }

    /// The reason, and the stop sequence if that is the reason.
    fn ending<'a>(&self, transcript: &'a Transcript) -> (Option<&'static str>, Option<&'a str>) {
        let reason = match &transcript.choices[0].finish {
            None => return (None, None),
            Some(Finish::Stop(stop)) => return (Some("stop_sequence"), Some(stop)),
            Some(Finish::End) => "end_turn",
            Some(Finish::Calls) => "tool_use",
            Some(Finish::Length) if transcript.usage.completion >= self.max_tokens => "max_tokens",
            Some(Finish::Length) => "model_context_window_exceeded",
        };
        (Some(reason), None)
    }
}

impl ReplyWriter for MessageWriter {
    fn whole_value(&mut self, transcript: &Transcript) -> Value {
        let parts = transcript.choices[0].parts.iter();
        let (reason, sequence) = self.ending(transcript);
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": parts.map(|part| self.block(part)).collect::<Value>(),
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": usage(transcript.usage),
        })
    }

    fn begin(&mut self, transcript: &Transcript, events: &mut Events) {
        events.named(json!({ "type": "message_start", "message": self.whole_value(transcript) }));
    }

    fn change(&mut self, _: usize, choice: &Choice, change: Change, events: &mut Events) {
        let index = choice.parts.len().saturating_sub(1);
        let delta =
            |delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        match change {
            Change::Opened(part) => events.named(json!({
                "type": "content_block_start", "index": index, "content_block": self.block(part),
            })),
            Change::Grew(part, more) => {
                let (kind, field) = match part.kind {
                    Kind::Reasoning if self.omits_thinking => return,
                    Kind::Reasoning => ("thinking_delta", "thinking"),
                    Kind::Text => ("text_delta", "text"),
                    Kind::ToolCall { .. } => ("input_json_delta", "partial_json"),
                };
                events.named(delta(json!({ "type": kind, field: more.text })));
            }
            Change::Closed(part) => {
                if part.kind == Kind::Reasoning {
                    let signature = self.signature(part);
                    events.named(delta(
                        json!({ "type": "signature_delta", "signature": signature }),
                    ));
                }
                events.named(json!({ "type": "content_block_stop", "index": index }));
            }
            Change::Finished => {}
        }
    }

    fn end(&mut self, transcript: &Transcript, events: &mut Events) {
        let (reason, sequence) = self.ending(transcript);
        events.named(json!({
            "type": "message_delta",
            "delta": { "stop_reason": reason, "stop_sequence": sequence },
            "usage": usage(transcript.usage),
        }));
        events.named(json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, _: &Transcript, error: ApiError, events: &mut Events) {
        events.named(envelope(&error));
    }

    fn keep_alive(&mut self, _: &Transcript, events: &mut Events) {
        events.named(json!({ "type": "ping" }));
    }
}

/// Here the input leaves out what was cached.
fn usage(usage: TokenUsage) -> Value {
    json!({
        "input_tokens": usage.prompt.saturating_sub(usage.cached),
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": { "thinking_tokens": usage.reasoning },
    })
}

pub fn token_count(tokens: u32) -> Value {
    json!({ "input_tokens": tokens })
}

pub fn envelope(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        408 => "timeout_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        400..500 => "invalid_request_error",
        _ => "api_error",
    };
    // The envelope has no code, so clients that shorten a conversation look for these words.
    let opening = if error.is_too_long() {
        "prompt is too long: "
    } else {
        ""
    };
    json!({ "type": "error", "error": { "type": kind, "message": format!("{opening}{error}") } })
}
