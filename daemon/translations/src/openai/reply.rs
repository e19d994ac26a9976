//! Writes a chat or a completion, whole or as the chunks of a stream.

use berth_protocol::{Finish, TokenLogprobs, TokenUsage};
use serde_json::{Value, json};

use crate::ApiError;
use crate::writing::transcript::{Change, Choice, Kind, Part, Transcript};
use crate::writing::{Events, ReplyWriter, logprobs, random_id, unix_time};

pub enum Shape {
    Chat { with_tools: bool },
    Completion,
}

pub struct CompletionWriter {
    shape: Shape,
    id: String,
    created: u64,
    model: String,
    with_logprobs: bool,
    include_usage: bool,
    /// Characters of each choice's tokens so far, for a completion's `text_offset`.
    offsets: Vec<usize>,
}

impl CompletionWriter {
    pub fn new(shape: Shape, model: &str, with_logprobs: bool, include_usage: bool) -> Self {
        let prefix = match shape {
            Shape::Chat { .. } => "chatcmpl",
            Shape::Completion => "cmpl",
        };
        Self {
            shape,
            id: format!("{prefix}-{}", random_id()),
            created: unix_time(),
            model: model.into(),
            with_logprobs,
            include_usage,
            offsets: Vec::new(),
        }
    }

    /// `chat_object` is what a chat calls it.
    fn envelope(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = match self.shape {
            Shape::Chat { .. } => chat_object,
            Shape::Completion => "text_completion",
        };
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        envelope["choices"] = choices.into();
        envelope
    }

    fn chunk(&self, choices: Vec<Value>, usage: Value) -> Value {
        let mut chunk = self.envelope("chat.completion.chunk", choices);
        if self.include_usage {
            chunk["usage"] = usage;
        }
        chunk
    }

    /// A chat has the `message` under `key`. A completion has only its text.
    fn choice(&self, index: usize, key: &str, message: Value, logprobs: Value) -> Value {
        let mut choice = json!({ "index": index, "finish_reason": null });
        match self.shape {
            Shape::Chat { .. } => choice[key] = message,
            Shape::Completion => choice["text"] = message["content"].as_str().unwrap_or("").into(),
        }
        choice["logprobs"] = logprobs;
        choice
    }

    fn logprobs(&mut self, index: usize, tokens: &[TokenLogprobs]) -> Value {
        match self.shape {
            _ if !self.with_logprobs => Value::Null,
            Shape::Chat { .. } => json!({ "content": logprobs::by_token(tokens), "refusal": null }),
            Shape::Completion => {
                self.offsets.resize(self.offsets.len().max(index + 1), 0);
                logprobs::by_property(tokens, &mut self.offsets[index])
            }
        }
    }
}

impl ReplyWriter for CompletionWriter {
    fn whole_value(&mut self, transcript: &Transcript) -> Value {
        let choices = transcript
            .choices
            .iter()
            .enumerate()
            .map(|(index, choice)| {
                let tokens = choice.parts.iter().flat_map(|part| &part.logprobs);
                let logprobs = self.logprobs(index, &tokens.cloned().collect::<Vec<_>>());
                let mut written = self.choice(index, "message", message(choice), logprobs);
                written["finish_reason"] = finish_reason(choice);
                written
            });
        let choices = choices.collect();
        let mut whole = self.envelope("chat.completion", choices);
        whole["usage"] = usage(transcript.usage);
        whole
    }

    fn begin(&mut self, transcript: &Transcript, events: &mut Events) {
        let Shape::Chat { with_tools } = self.shape else {
            return;
        };
        for index in 0..transcript.choices.len() {
            // The content of an answer that is only calls is null.
            let delta = json!({ "role": "assistant", "content": (!with_tools).then_some("") });
            let choice = self.choice(index, "delta", delta, Value::Null);
            events.data(self.chunk(vec![choice], Value::Null));
        }
    }

    fn change(&mut self, index: usize, choice: &Choice, change: Change, events: &mut Events) {
        let in_last_call = |mut call: Value| {
            call["index"] = json!(choice.calls - 1);
            json!({ "tool_calls": [call] })
        };
        let mut logprobs = Value::Null;
        let delta = match change {
            Change::Opened(part) => tool_call(part).map(in_last_call),
            Change::Grew(part, more) => Some(match part.kind {
                Kind::Reasoning => json!({ "reasoning_content": more.text }),
                Kind::Text => {
                    logprobs = self.logprobs(index, more.logprobs);
                    json!({ "content": more.text })
                }
                Kind::ToolCall { .. } => {
                    in_last_call(json!({ "function": { "arguments": more.text } }))
                }
            }),
            Change::Closed(_) => None,
            Change::Finished if content(choice).as_deref() == Some("") => {
                Some(json!({ "content": "" }))
            }
            Change::Finished => Some(json!({})),
        };
        if let Some(delta) = delta {
            let mut written = self.choice(index, "delta", delta, logprobs);
            written["finish_reason"] = finish_reason(choice);
            events.data(self.chunk(vec![written], Value::Null));
        }
    }

    fn end(&mut self, transcript: &Transcript, events: &mut Events) {
        if self.include_usage {
            events.data(self.chunk(Vec::new(), usage(transcript.usage)));
        }
        events.done();
    }

    fn fail(&mut self, _: &Transcript, error: ApiError, events: &mut Events) {
        events.data(json!(error.body()));
    }
}

fn content(choice: &Choice) -> Option<String> {
    let only_calls = choice.calls > 0 && choice.parts.iter().all(|part| part.kind != Kind::Text);
    (!only_calls).then(|| choice.joined(&Kind::Text))
}

fn message(choice: &Choice) -> Value {
    let mut message = json!({ "role": "assistant", "content": content(choice), "refusal": null });
    let reasoning = choice.joined(&Kind::Reasoning);
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if choice.calls > 0 {
        message["tool_calls"] = choice.parts.iter().filter_map(tool_call).collect();
    }
    message
}

fn tool_call(part: &Part) -> Option<Value> {
    let Kind::ToolCall { id, name } = &part.kind else {
        return None;
    };
    let function = json!({ "name": name, "arguments": part.text });
    Some(json!({ "id": id, "type": "function", "function": function }))
}

fn finish_reason(choice: &Choice) -> Value {
    json!(choice.finish.as_ref().map(|finish| match finish {
        Finish::End | Finish::Stop(_) => "stop",
        Finish::Calls => "tool_calls",
        Finish::Length => "length",
    }))
}

fn usage(usage: TokenUsage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": { "cached_tokens": usage.cached },
        "completion_tokens_details": { "reasoning_tokens": usage.reasoning },
    })
}
