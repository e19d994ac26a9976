//! Writes a response, whole or as numbered events. Each part of the answer is an output item.

use std::collections::HashMap;

use berth_protocol::Finish;
use serde_json::{Value, json};

use crate::ApiError;
use crate::writing::transcript::{Change, Choice, Kind, Part, State, Transcript};
use crate::writing::{Events, ReplyWriter, logprobs, random_id, unix_time};

/// The namespace and the name behind each flat name.
pub type Namespaced = HashMap<String, (String, String)>;

pub struct ResponseWriter {
    id: String,
    created: u64,
    /// The request's fields that a response repeats.
    echo: Value,
    namespaced: Namespaced,
    /// A client that asks for a summary shows nothing else, so the reasoning goes there.
    summarised: bool,
    sequence_number: u64,
}

/// What the events about one kind of item are called.
struct EventNames {
    id_prefix: &'static str,
    /// The event about its text, and that text's field.
    text: (&'static str, &'static str),
    /// The event about the one part that holds its text, and that part's index.
    holder: Option<(&'static str, &'static str)>,
}

impl ResponseWriter {
    pub fn new(echo: Value, namespaced: Namespaced, summarised: bool) -> Self {
        Self {
            id: random_id(),
            created: unix_time(),
            echo,
            namespaced,
            summarised,
            sequence_number: 0,
        }
    }

    fn event_names(&self, part: &Part) -> EventNames {
        let content = Some(("content_part", "content_index"));
        let summary = Some(("reasoning_summary_part", "summary_index"));
        let (id_prefix, text, holder) = match part.kind {
            Kind::Reasoning if self.summarised => {
                ("rs", ("reasoning_summary_text", "text"), summary)
            }
            Kind::Reasoning => ("rs", ("reasoning_text", "text"), content),
            Kind::Text => ("msg", ("output_text", "text"), content),
            Kind::ToolCall { .. } => ("fc", ("function_call_arguments", "arguments"), None),
        };
        EventNames {
            id_prefix,
            text,
            holder,
        }
    }

    fn item_id(&self, index: usize, part: &Part) -> String {
        format!("{}_{}{index}", self.event_names(part).id_prefix, self.id)
    }

    /// The part of an item that holds its text.
    fn holder(&self, part: &Part) -> Value {
        match part.kind {
            Kind::Reasoning if self.summarised => {
                json!({ "type": "summary_text", "text": part.text })
            }
            Kind::Reasoning => json!({ "type": "reasoning_text", "text": part.text }),
            _ => json!({
                "type": "output_text",
                "text": part.text,
                "annotations": [],
                "logprobs": logprobs::by_token(&part.logprobs),
            }),
        }
    }

    fn item(&self, index: usize, part: &Part) -> Value {
        let is_new = part.state == State::Open && part.text.is_empty();
        let holders = || Vec::from_iter((!is_new).then(|| self.holder(part)));
        let mut item = match &part.kind {
            Kind::Reasoning if self.summarised => {
                json!({ "type": "reasoning", "summary": holders() })
            }
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": holders() }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": holders() }),
            Kind::ToolCall { id, name } => {
                let mut call = json!({
                    "type": "function_call", "call_id": id, "name": name, "arguments": part.text,
                });
                if let Some((namespace, name)) = self.namespaced.get(name) {
                    (call["namespace"], call["name"]) = (json!(namespace), json!(name));
                }
                call
            }
        };
        item["id"] = self.item_id(index, part).into();
        item["status"] = json!(match part.state {
            State::Open => "in_progress",
            State::Complete => "completed",
            State::Cut => "incomplete",
        });
        item
    }

    fn response(&self, transcript: &Transcript, status: &str) -> Value {
        let parts = transcript.choices[0].parts.iter().enumerate();
        let tokens = transcript.usage;
        let usage = matches!(status, "completed" | "incomplete").then(|| {
            json!({
                "input_tokens": tokens.prompt,
                "input_tokens_details": { "cached_tokens": tokens.cached, "cache_write_tokens": 0 },
                "output_tokens": tokens.completion,
                "output_tokens_details": { "reasoning_tokens": tokens.reasoning },
                "total_tokens": tokens.prompt + tokens.completion,
            })
        });
        let cut = (status == "incomplete").then(|| json!({ "reason": "max_output_tokens" }));
        let response = json!({
            "id": format!("resp_{}", self.id),
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": null,
            "incomplete_details": cut,
            "output": parts.map(|(index, part)| self.item(index, part)).collect::<Value>(),
            "usage": usage,
            "store": false,
            "background": false,
            "previous_response_id": null,
            "truncation": "disabled",
        });
        merged(response, self.echo.clone())
    }

    fn emit(&mut self, kind: &str, fields: Value, events: &mut Events) {
        let head = json!({ "type": kind, "sequence_number": self.sequence_number });
        self.sequence_number += 1;
        events.named(merged(head, fields));
    }

    fn emit_response(&mut self, kind: &str, response: Value, events: &mut Events) {
        let fields = json!({ "response": response });
        self.emit(&format!("response.{kind}"), fields, events);
    }

    fn emit_item(&mut self, stage: &str, index: usize, part: &Part, events: &mut Events) {
        let fields = json!({ "output_index": index, "item": self.item(index, part) });
        self.emit(&format!("response.output_item.{stage}"), fields, events);
    }

    fn emit_holder(&mut self, stage: &str, index: usize, part: &Part, events: &mut Events) {
        if let Some((event, _)) = self.event_names(part).holder {
            let fields = merged(
                self.place(index, part),
                json!({ "part": self.holder(part) }),
            );
            self.emit(&format!("response.{event}.{stage}"), fields, events);
        }
    }

    /// The fields that say which text an event is about.
    fn place(&self, index: usize, part: &Part) -> Value {
        let mut place = json!({ "item_id": self.item_id(index, part), "output_index": index });
        if let Some((_, holder_index)) = self.event_names(part).holder {
            place[holder_index] = json!(0);
        }
        place
    }
}

impl ReplyWriter for ResponseWriter {
    const REPEATS_ANSWER: bool = true;

    fn held_bytes(&self) -> usize {
        let names = self.namespaced.keys().map(|name| 2 * name.len());
        let echoed = self.echo.as_object().into_iter().flatten();
        echoed
            .filter_map(|(_, value)| Some(value.as_str()?.len()))
            .chain(names)
            .sum()
    }

    fn whole_value(&mut self, transcript: &Transcript) -> Value {
        self.response(transcript, final_status(transcript))
    }

    fn begin(&mut self, transcript: &Transcript, events: &mut Events) {
        for kind in ["created", "in_progress"] {
            self.emit_response(kind, self.response(transcript, "in_progress"), events);
        }
    }

    fn change(&mut self, _: usize, choice: &Choice, change: Change, events: &mut Events) {
        let index = choice.parts.len().saturating_sub(1);
        match change {
            Change::Opened(part) => {
                self.emit_item("added", index, part, events);
                self.emit_holder("added", index, part, events);
            }
            Change::Grew(part, more) => {
                let mut fields = merged(self.place(index, part), json!({ "delta": more.text }));
                if part.kind == Kind::Text {
                    fields["logprobs"] = logprobs::by_token(more.logprobs);
                }
                let (event, _) = self.event_names(part).text;
                self.emit(&format!("response.{event}.delta"), fields, events);
            }
            Change::Closed(part) => {
                let (event, field) = self.event_names(part).text;
                let mut fields = merged(self.place(index, part), json!({ field: part.text }));
                match part.kind {
                    Kind::Text => fields["logprobs"] = logprobs::by_token(&part.logprobs),
                    Kind::ToolCall { .. } => fields["name"] = self.item(index, part)["name"].take(),
                    Kind::Reasoning => {}
                }
                self.emit(&format!("response.{event}.done"), fields, events);
                self.emit_holder("done", index, part, events);
                self.emit_item("done", index, part, events);
            }
            Change::Finished => {}
        }
    }

    fn end(&mut self, transcript: &Transcript, events: &mut Events) {
        let response = self.whole_value(transcript);
        self.emit_response(final_status(transcript), response, events);
    }

    /// Clients look in three places: the error event's own fields, its `error`, and the response.
    fn fail(&mut self, transcript: &Transcript, error: ApiError, events: &mut Events) {
        let cause = json!({ "code": "server_error", "message": error.to_string(), "param": null });
        let nested = merged(json!({ "type": "server_error" }), cause.clone());
        self.emit(
            "error",
            merged(cause.clone(), json!({ "error": nested })),
            events,
        );
        let response = merged(
            self.response(transcript, "failed"),
            json!({ "error": cause }),
        );
        self.emit_response("failed", response, events);
    }

    /// Codex times the gaps between events, and a comment is none.
    fn keep_alive(&mut self, transcript: &Transcript, events: &mut Events) {
        if transcript.choices[0].parts.is_empty() {
            self.emit_response(
                "in_progress",
                self.response(transcript, "in_progress"),
                events,
            );
        } else {
            events.comment();
        }
    }
}

fn final_status(transcript: &Transcript) -> &'static str {
    match transcript.choices[0].finish {
        Some(Finish::Length) => "incomplete",
        _ => "completed",
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}
