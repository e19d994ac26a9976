//! Writes an answer in OpenAI's shapes, whole or as the chunks of a stream.

use std::time::{SystemTime, UNIX_EPOCH};

use berth_engine::protocol::{Finish, Logprob, Task, TokenLogprobs, TokenUsage};
use serde_json::{Map, Value, json};

use super::request::{Api, Call};

#[derive(Default)]
pub struct Text {
    pub text: String,
    pub logprobs: Vec<TokenLogprobs>,
}

pub struct Ending {
    pub finish: Finish,
    pub usage: TokenUsage,
}

pub struct Writer {
    api: Api,
    /// The fields that the whole answer, or every chunk, begins with.
    head: Value,
    with_logprobs: bool,
    include_usage: bool,
    /// Characters of the tokens so far, for a completion's `text_offset`.
    offset: usize,
}

impl Writer {
    pub fn new(call: &Call) -> Self {
        let (prefix, object) = match (call.api, call.stream) {
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Api::Completion, _) => ("cmpl", "text_completion"),
        };
        Self {
            api: call.api,
            head: json!({
                "id": format!("{prefix}-{:032x}", rand::random::<u128>()),
                "object": object,
                "created": SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
                "model": call.inference.model,
            }),
            with_logprobs: matches!(&call.inference.task, Task::Generate(asked) if asked.logprobs.is_some()),
            include_usage: call.include_usage,
            offset: 0,
        }
    }

    pub fn whole(&mut self, text: &Text, ending: &Ending) -> Value {
        let content = match self.api {
            Api::Chat => (
                "message",
                json!({ "role": "assistant", "content": text.text, "refusal": null }),
            ),
            Api::Completion => ("text", json!(text.text)),
        };
        let logprobs = self.logprobs(&text.logprobs);
        let mut whole = self.with_choice(content, logprobs, Some(ending.finish.clone()));
        whole["usage"] = usage(ending.usage);
        whole
    }

    pub fn opening(&self) -> Option<Value> {
        let role = ("delta", json!({ "role": "assistant", "content": "" }));
        (self.api == Api::Chat).then(|| self.with_choice(role, Value::Null, None))
    }

    pub fn chunk(&mut self, text: &Text) -> Value {
        let content = match self.api {
            Api::Chat => ("delta", json!({ "content": text.text })),
            Api::Completion => ("text", json!(text.text)),
        };
        let logprobs = self.logprobs(&text.logprobs);
        self.with_choice(content, logprobs, None)
    }

    pub fn closing(&self, ending: &Ending) -> Vec<Value> {
        let nothing = match self.api {
            Api::Chat => ("delta", json!({})),
            Api::Completion => ("text", json!("")),
        };
        let mut chunks = vec![self.with_choice(nothing, Value::Null, Some(ending.finish.clone()))];
        if self.include_usage {
            let mut last = self.head.clone();
            last["choices"] = json!([]);
            last["usage"] = usage(ending.usage);
            chunks.push(last);
        }
        chunks
    }

    fn with_choice(
        &self,
        (key, content): (&str, Value),
        logprobs: Value,
        finish: Option<Finish>,
    ) -> Value {
        let finish = finish.map(|finish| match finish {
            Finish::Length => "length",
            _ => "stop",
        });
        let mut reply = self.head.clone();
        reply["choices"] =
            json!([{ "index": 0, key: content, "logprobs": logprobs, "finish_reason": finish }]);
        if self.include_usage {
            reply["usage"] = Value::Null;
        }
        reply
    }

    fn logprobs(&mut self, tokens: &[TokenLogprobs]) -> Value {
        match self.api {
            _ if !self.with_logprobs => Value::Null,
            Api::Chat => {
                json!({ "content": tokens.iter().map(chat_token).collect::<Value>(), "refusal": null })
            }
            Api::Completion => self.completion_logprobs(tokens),
        }
    }

    fn completion_logprobs(&mut self, tokens: &[TokenLogprobs]) -> Value {
        let alternatives = |token: &TokenLogprobs| {
            let mut by_text = Map::new();
            for each in token.top.iter().chain([&token.chosen]) {
                by_text
                    .entry(token_text(each))
                    .or_insert(json!(each.logprob));
            }
            by_text
        };
        let offsets = tokens.iter().map(|token| {
            let start = self.offset;
            let starts_a_character = |byte: &&u8| **byte & 0xc0 != 0x80;
            self.offset += token.chosen.bytes.iter().filter(starts_a_character).count();
            start
        });
        json!({
            "tokens": tokens.iter().map(|token| token_text(&token.chosen)).collect::<Value>(),
            "token_logprobs": tokens.iter().map(|token| token.chosen.logprob).collect::<Value>(),
            "top_logprobs": tokens.iter().map(alternatives).collect::<Value>(),
            "text_offset": offsets.collect::<Value>(),
        })
    }
}

fn chat_token(token: &TokenLogprobs) -> Value {
    let describe = |each: &Logprob| json!({ "token": token_text(each), "logprob": each.logprob, "bytes": each.bytes });
    let mut described = describe(&token.chosen);
    described["top_logprobs"] = token.top.iter().map(describe).collect();
    described
}

/// Part of a character is spelt out, as OpenAI does, so that two such tokens stay apart.
fn token_text(token: &Logprob) -> String {
    String::from_utf8(token.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}

fn usage(usage: TokenUsage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": { "cached_tokens": usage.cached },
    })
}
