//! Reads OpenAI's requests. Every field that would change the answer is honoured or refused.

use std::collections::BTreeMap;

use berth_engine::protocol::{Chat, Generation, Input, Message, Prompt, Role, Sampling, Task};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::http::ApiError;
use crate::http::fields::Fields;
use crate::http::inference::Inference;

const MOST_ALTERNATIVES: u32 = 20;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
/// OpenAI's default for a completion, which has no template to end it.
const COMPLETION_TOKENS: u32 = 16;

/// Hints about billing, storage and speed.
const HARMLESS: [&str; 9] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "parallel_tool_calls",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completion,
}

#[derive(Debug)]
pub struct Call {
    pub api: Api,
    pub inference: Inference,
    pub stream: bool,
    pub include_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl Call {
    pub fn parse(api: Api, body: Map<String, Value>) -> Result<Self, ApiError> {
        let mut fields = Fields::new(body);
        let model = fields.require("model", "a name from /v1/models")?;
        let max_tokens = max_tokens(&mut fields)?;
        let (prompt, logprobs, max_tokens) = match api {
            Api::Chat => (
                messages(&mut fields)?,
                chat_logprobs(&mut fields)?,
                max_tokens,
            ),
            Api::Completion => (
                prompt(&mut fields)?,
                fields.whole("logprobs", 0..=MOST_ALTERNATIVES)?,
                max_tokens.or(Some(COMPLETION_TOKENS)),
            ),
        };
        let generation = Generation {
            prompt,
            choices: 1,
            max_tokens,
            logprobs,
            stop: stop(&mut fields)?,
            sampling: sampling(&mut fields)?,
        };
        let (stream, include_usage) = (fields.flag("stream")?, include_usage(&mut fields)?);
        fields.only("n", &[json!(1)])?;
        fields.only("best_of", &[json!(1)])?;
        fields.only("echo", &[json!(false)])?;
        fields.only("suffix", &[json!("")])?;
        fields.only("modalities", &[json!(["text"])])?;
        fields.only("response_format", &[json!({ "type": "text" })])?;
        fields.only("tool_choice", &[json!("none"), json!("auto")])?;
        fields.finish(&HARMLESS)?;
        Ok(Self {
            api,
            inference: Inference {
                model,
                task: Task::Generate(generation),
            },
            stream,
            include_usage,
        })
    }
}

fn messages(fields: &mut Fields) -> Result<Prompt, ApiError> {
    let list: Vec<Value> = fields.require("messages", "a list of at least one message")?;
    let messages = list
        .into_iter()
        .enumerate()
        .map(|(index, value)| message(fields.inner(&format!("messages[{index}]"), value)?));
    Ok(Prompt::Chat(Box::new(Chat {
        messages: messages.collect::<Result<_, _>>()?,
        ..Chat::default()
    })))
}

fn message(mut fields: Fields) -> Result<Message, ApiError> {
    let role = match fields.require::<String>("role", "a string")?.as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        _ => return Err(fields.fault("role", "must be system, developer, user or assistant")),
    };
    let content = match fields.take_value("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let parts = parts
                .into_iter()
                .enumerate()
                .map(|(index, part)| text_part(fields.inner(&format!("content[{index}]"), part)?));
            parts.collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        None if role == Role::Assistant => String::new(),
        _ => return Err(fields.fault("content", "must be a string, or a list of text parts")),
    };
    fields.finish(&[])?;
    Ok(Message {
        role,
        content,
        ..Message::default()
    })
}

fn text_part(mut fields: Fields) -> Result<String, ApiError> {
    fields.only("type", &[json!("text")])?;
    let text = fields.require("text", "a string")?;
    fields.finish(&["cache_control"])?;
    Ok(text)
}

fn prompt(fields: &mut Fields) -> Result<Prompt, ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Given {
        Text(String),
        Tokens(Vec<i32>),
    }
    let given = match fields.require("prompt", "a string or a list of token ids")? {
        OneOrMany::One(given) => given,
        OneOrMany::Many(mut list) if list.len() == 1 => list.remove(0),
        OneOrMany::Many(_) => {
            return Err(fields.fault("prompt", "holds several prompts. Send a request for each"));
        }
    };
    Ok(match given {
        Given::Text(text) => Prompt::Raw(Input::Text(text)),
        Given::Tokens(tokens) => Prompt::Raw(Input::Tokens(tokens)),
    })
}

fn max_tokens(fields: &mut Fields) -> Result<Option<u32>, ApiError> {
    let old = fields.whole("max_tokens", 1..=u32::MAX)?;
    let new = fields.whole("max_completion_tokens", 1..=u32::MAX)?;
    Ok(old.into_iter().chain(new).min())
}

fn chat_logprobs(fields: &mut Fields) -> Result<Option<u32>, ApiError> {
    match (
        fields.flag("logprobs")?,
        fields.whole("top_logprobs", 0..=MOST_ALTERNATIVES)?,
    ) {
        (true, alternatives) => Ok(alternatives.or(Some(0))),
        (false, None | Some(0)) => Ok(None),
        (false, Some(_)) => Err(fields.fault("top_logprobs", "needs `logprobs` to be true")),
    }
}

fn stop(fields: &mut Fields) -> Result<Vec<String>, ApiError> {
    let kind =
        format!("a string or a list of up to {MOST_STOPS}, each of at most {LONGEST_STOP} bytes");
    let mut stops: Vec<String> = match fields.take("stop", &kind)? {
        Some(OneOrMany::One(stop)) => vec![stop],
        Some(OneOrMany::Many(stops)) => stops,
        None => Vec::new(),
    };
    // A form with its stop field left blank sends an empty string.
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(fields.fault("stop", &format!("must be {kind}")));
    }
    Ok(stops)
}

fn sampling(fields: &mut Fields) -> Result<Sampling, ApiError> {
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=2.0)?,
        top_p: fields.number("top_p", 0.0..=1.0)?,
        // Other servers turn it off with -1.
        top_k: fields
            .whole("top_k", -1..=i32::MAX)?
            .map(|count| count.max(0).unsigned_abs()),
        min_p: fields.number("min_p", 0.0..=1.0)?,
        repeat_penalty: fields.number("repeat_penalty", 0.1..=10.0)?,
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?,
        seed: fields
            .whole("seed", i128::from(i64::MIN)..=u64::MAX.into())?
            .map(|seed| seed as u64),
        logit_bias: logit_bias(fields)?,
        ignore_eos: fields.flag("ignore_eos")?,
    })
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(i32, f32)>, ApiError> {
    const KIND: &str = "an object that gives token ids a number from -100 to 100";
    let biases: BTreeMap<i32, f32> = fields.take("logit_bias", KIND)?.unwrap_or_default();
    if biases
        .iter()
        .any(|(&token, bias)| token < 0 || bias.abs() > 100.0)
    {
        return Err(fields.fault("logit_bias", &format!("must be {KIND}")));
    }
    Ok(biases.into_iter().collect())
}

fn include_usage(fields: &mut Fields) -> Result<bool, ApiError> {
    let Some(options) = fields.take_value("stream_options") else {
        return Ok(false);
    };
    let mut options = fields.inner("stream_options", options)?;
    let include = options.flag("include_usage")?;
    options.finish(&["include_obfuscation"])?;
    Ok(include)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(api: Api, extra: Value) -> Result<Generation, ApiError> {
        let mut body = match api {
            Api::Chat => json!({ "model": "m", "messages": [{ "role": "user", "content": "Hi" }] }),
            Api::Completion => json!({ "model": "m", "prompt": "Hi" }),
        };
        let body = body.as_object_mut().unwrap();
        body.extend(extra.as_object().unwrap().clone());
        Call::parse(api, body.clone()).map(|call| match call.inference.task {
            Task::Generate(asked) => asked,
            other => panic!("{other:?}"),
        })
    }

    #[test]
    fn what_is_not_honoured_is_refused_by_name() {
        let message = |message: Value| json!({ "messages": [message] });
        let image = json!([{ "type": "image_url", "image_url": {} }]);
        for (api, extra, name) in [
            (Api::Chat, json!({ "n": 2 }), "n"),
            (
                Api::Chat,
                json!({ "tools": [{ "type": "function" }] }),
                "tools",
            ),
            (
                Api::Chat,
                json!({ "tool_choice": "required" }),
                "tool_choice",
            ),
            (
                Api::Chat,
                json!({ "response_format": { "type": "json_object" } }),
                "response_format",
            ),
            (Api::Chat, json!({ "temprature": 0 }), "temprature"),
            (Api::Chat, json!({ "temperature": "0" }), "temperature"),
            (Api::Chat, json!({ "temperature": 1e60 }), "temperature"),
            (Api::Chat, json!({ "max_tokens": 0 }), "max_tokens"),
            (Api::Chat, json!({ "top_logprobs": 2 }), "top_logprobs"),
            (
                Api::Chat,
                json!({ "logit_bias": { "cat": 1 } }),
                "logit_bias",
            ),
            (Api::Chat, json!({ "stop": [1] }), "stop"),
            (
                Api::Chat,
                json!({ "stream_options": { "x": 1 } }),
                "stream_options.x",
            ),
            (Api::Chat, json!({ "model": null }), "model"),
            (Api::Chat, json!({ "messages": [] }), "messages"),
            (Api::Chat, message(json!("Hi")), "messages[0]"),
            (
                Api::Chat,
                message(json!({ "role": "tool", "content": "" })),
                "messages[0].role",
            ),
            (
                Api::Chat,
                message(json!({ "role": "user" })),
                "messages[0].content",
            ),
            (
                Api::Chat,
                message(json!({ "role": "user", "content": image })),
                "messages[0].content[0].type",
            ),
            (
                Api::Chat,
                message(json!({ "role": "assistant", "tool_calls": [{}] })),
                "messages[0].tool_calls",
            ),
            (Api::Completion, json!({ "echo": true }), "echo"),
            (Api::Completion, json!({ "suffix": "}" }), "suffix"),
            (Api::Completion, json!({ "prompt": ["a", "b"] }), "prompt"),
            (Api::Completion, json!({ "logprobs": 21 }), "logprobs"),
        ] {
            let error = parse(api, extra).unwrap_err();
            assert_eq!(error.param.as_deref(), Some(name), "{error}");
        }
    }

    #[test]
    fn fields_that_ask_for_nothing_pass() {
        let earlier =
            json!({ "role": "assistant", "content": "Yes", "refusal": null, "annotations": [] });
        let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
        let extra = json!({
            "messages": [{ "role": "developer", "content": parts }, earlier],
            "n": 1, "tools": [], "tool_choice": "auto", "stop": "", "user": "u", "seed": null,
        });
        let generation = parse(Api::Chat, extra).unwrap();
        let Prompt::Chat(chat) = generation.prompt else {
            panic!("not a chat")
        };
        assert_eq!(
            (chat.messages[0].role, &*chat.messages[0].content),
            (Role::System, "a\nb")
        );
        assert_eq!((generation.stop.len(), generation.max_tokens), (0, None));
    }

    #[test]
    fn settings_reach_the_generation() {
        let extra = json!({
            "prompt": [[1, 2]], "max_completion_tokens": 7, "logprobs": 3, "stop": "x",
            "seed": -1, "top_k": -1, "temperature": 1, "logit_bias": { "5": -100 },
        });
        let Generation {
            prompt,
            max_tokens,
            stop,
            logprobs,
            sampling,
            ..
        } = parse(Api::Completion, extra).unwrap();
        assert!(matches!(prompt, Prompt::Raw(Input::Tokens(tokens)) if tokens == [1, 2]));
        assert_eq!(
            (max_tokens, logprobs, stop),
            (Some(7), Some(3), vec!["x".into()])
        );
        assert_eq!((sampling.seed, sampling.top_k), (Some(u64::MAX), Some(0)));
        assert_eq!(
            (sampling.temperature, sampling.logit_bias),
            (Some(1.0), vec![(5, -100.0)])
        );
    }
}
