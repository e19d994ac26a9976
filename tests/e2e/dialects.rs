//! One way to ask, and to read the answer, in each of the three chat APIs.

use berth_tests::Daemon;
use serde_json::{Value, json};

use crate::tiny;

pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const EMBEDDINGS: &str = "/v1/embeddings";

/// A daemon whose model `a` has a template with tools and reasoning.
pub fn daemon_with_tools() -> Daemon {
    let template = concat!(env!("CARGO_MANIFEST_DIR"), "/data/chatml-tools.jinja");
    tiny::site(&format!("{}chat_template = {template:?}", tiny::table("a"))).start()
}

/// A schema that only `{"unit": "C"}` keeps to.
pub fn unit_schema() -> Value {
    json!({
        "type": "object",
        "properties": { "unit": { "enum": ["C"] } },
        "required": ["unit"],
        "additionalProperties": false,
    })
}

/// `request`, with the `extra` fields added or replaced.
pub fn with(mut request: Value, extra: Value) -> Value {
    for (name, value) in extra.as_object().unwrap() {
        request[name] = value.clone();
    }
    request
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Chat,
    Responses,
    Messages,
}

pub const APIS: [Api; 3] = [Api::Chat, Api::Responses, Api::Messages];

#[derive(Debug, Default, PartialEq)]
pub struct Said {
    pub reasoning: String,
    pub text: String,
    pub tool: String,
    pub arguments: Option<Value>,
    /// In the API's own word.
    pub ending: String,
    /// Cached ones included.
    pub prompt_tokens: u64,
    pub output_tokens: u64,
}

impl Api {
    pub fn pick<T>(self, chat: T, responses: T, messages: T) -> T {
        match self {
            Self::Chat => chat,
            Self::Responses => responses,
            Self::Messages => messages,
        }
    }

    pub fn route(self) -> &'static str {
        self.pick(tiny::CHAT, RESPONSES, MESSAGES)
    }

    /// A greedy request for the model `a`.
    pub fn request(self, text: &str, tokens: u32) -> Value {
        json!({
            "model": "a",
            self.pick("messages", "input", "messages"): [{ "role": "user", "content": text }],
            self.pick("max_completion_tokens", "max_output_tokens", "max_tokens"): tokens,
            "temperature": 0,
        })
    }

    pub fn endless(self, text: &str, stream: bool) -> Value {
        with(
            self.request(text, 60_000),
            json!({ "ignore_eos": true, "stream": stream }),
        )
    }

    /// The fields that demand one call of the tool `convert`, with no reasoning before it.
    pub fn forced_call(self, description: &str) -> Value {
        let schema = self.pick("parameters", "parameters", "input_schema");
        let tool = json!({ "name": "convert", "description": description, schema: unit_schema() });
        let openai = |tool| {
            let tool = with(tool, json!({ "type": "function" }));
            json!({ "tools": [tool], "tool_choice": "required", "parallel_tool_calls": false })
        };
        let any = json!({ "type": "any", "disable_parallel_tool_use": true });
        self.pick(
            with(
                openai(json!({ "function": tool })),
                json!({ "reasoning_effort": "none" }),
            ),
            with(
                openai(tool.clone()),
                json!({ "reasoning": { "effort": "none" } }),
            ),
            json!({ "tools": [tool], "tool_choice": any }),
        )
    }

    #[track_caller]
    pub fn whole(self, daemon: &Daemon, request: &Value) -> Said {
        self.read(&[daemon.api().post(self.route(), request).json(200)])
    }

    #[track_caller]
    pub fn streamed(self, daemon: &Daemon, request: &Value) -> Said {
        let usage = (self == Self::Chat).then(|| json!({ "include_usage": true }));
        let request = with(
            request.clone(),
            json!({ "stream": true, "stream_options": usage }),
        );
        let events: Vec<_> = daemon.api().post(self.route(), &request).events().collect();
        self.read(&events)
    }

    /// Asks for a whole answer and for a stream, which must say the same.
    #[track_caller]
    pub fn ask(self, daemon: &Daemon, request: &Value) -> Said {
        // From here on the prompt is cached, so logits are rounded alike.
        self.whole(daemon, request);
        let whole = self.whole(daemon, request);
        assert_eq!(self.streamed(daemon, request), whole, "{self:?}: {request}");
        whole
    }

    /// Reads a whole answer, or the events of a stream.
    fn read(self, values: &[Value]) -> Said {
        let (mut said, mut arguments) = (Said::default(), String::new());
        let add = |text: &mut String, more: &Value| text.push_str(more.as_str().unwrap_or(""));
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        for value in values {
            let (kind, delta) = (value["type"].as_str().unwrap_or(""), &value["delta"]);
            match (self, kind) {
                (Self::Chat, _) => {
                    let choice = &value["choices"][0];
                    let message = choice.get("message").unwrap_or(&choice["delta"]);
                    add(&mut said.reasoning, &message["reasoning_content"]);
                    add(&mut said.text, &message["content"]);
                    add(
                        &mut said.tool,
                        &message["tool_calls"][0]["function"]["name"],
                    );
                    add(
                        &mut arguments,
                        &message["tool_calls"][0]["function"]["arguments"],
                    );
                    add(&mut said.ending, &choice["finish_reason"]);
                }
                (Self::Responses, "") => {
                    for item in items(&value["output"]) {
                        let is_text = item["type"] == "message";
                        let prose = if is_text {
                            &mut said.text
                        } else {
                            &mut said.reasoning
                        };
                        add(prose, &item["content"][0]["text"]);
                        add(&mut said.tool, &item["name"]);
                        add(&mut arguments, &item["arguments"]);
                    }
                    add(&mut said.ending, &value["status"]);
                }
                (_, "response.reasoning_text.delta") => add(&mut said.reasoning, delta),
                (_, "response.output_text.delta") => add(&mut said.text, delta),
                (_, "response.function_call_arguments.delta") => add(&mut arguments, delta),
                (_, "response.output_item.added") => add(&mut said.tool, &value["item"]["name"]),
                (_, "response.completed" | "response.incomplete") => {
                    said.ending = kind["response.".len()..].into();
                }
                (Self::Responses, _) => {}
                (Self::Messages, _) => {
                    for block in items(&value["content"]).iter().chain([value, delta]) {
                        add(&mut said.reasoning, &block["thinking"]);
                        add(&mut said.text, &block["text"]);
                        add(
                            &mut said.tool,
                            block.get("name").unwrap_or(&block["content_block"]["name"]),
                        );
                        add(&mut arguments, &block["partial_json"]);
                        arguments.extend(block.get("input").map(Value::to_string));
                        add(&mut said.ending, &block["stop_reason"]);
                    }
                }
            }
            if let Some(usage) = value.get("response").unwrap_or(value)["usage"].as_object() {
                let sum = |names: &[&str]| {
                    names
                        .iter()
                        .filter_map(|name| usage.get(*name)?.as_u64())
                        .sum()
                };
                said.prompt_tokens =
                    sum(&["prompt_tokens", "input_tokens", "cache_read_input_tokens"]);
                said.output_tokens = sum(&["completion_tokens", "output_tokens"]);
            }
        }
        said.arguments = (!arguments.is_empty()).then(|| serde_json::from_str(&arguments).unwrap());
        said
    }
}
