//! Reads the request for a chat or a completion.

use berth_protocol::{Chat, Generation, Message, Prompt, Role, Tool, ToolCall};
use serde_json::{Value, json};

use super::reply::{CompletionWriter, Shape};
use crate::ApiError;
use crate::fields::Fields;
use crate::reading::conversation::{self, Conversation};
use crate::reading::tools::{self, MAX_TOOLS, ToolSettings};
use crate::reading::{self, settings};
use crate::writing::GenerationRequest;

/// Hints about billing, storage and speed, which OpenAI's APIs share.
pub const HINTS: [&str; 8] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];

const MAX_CHOICES: u32 = 128;
/// OpenAI's default for a completion, which has no template to end it.
const COMPLETION_TOKENS: u32 = 16;

/// Hints for a cache, and what the clients' libraries add to an answer that they send back.
const IGNORED_IN_MESSAGE: [&str; 6] = [
    "cache_control",
    "annotations",
    "parsed",
    "provider_specific_fields",
    "reasoning_details",
    "thinking_blocks",
];

pub fn parse_chat(mut fields: Fields) -> Result<GenerationRequest<CompletionWriter>, ApiError> {
    let model = reading::model(&mut fields)?;
    let tools = fields.list("tools", MAX_TOOLS)?.into_iter().map(tool);
    let tool_settings =
        ToolSettings::with_openai_choice(tools.collect::<Result<_, _>>()?, &mut fields)?;
    let format = fields.optional_section("response_format")?;
    let variables = tools::object(&mut fields, "chat_template_kwargs")?;
    let chat = Chat {
        messages: messages(&mut fields)?,
        schema: format.map_or(Ok(None), tools::openai_format)?,
        reasoning: settings::effort(&mut fields, "reasoning_effort")?,
        variables: variables
            .as_ref()
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default(),
        ..tool_settings.into_chat()?
    };
    let logprobs = match (
        fields.flag("logprobs")?,
        settings::alternatives(&mut fields, "top_logprobs")?,
    ) {
        (true, alternatives) => alternatives.or(Some(0)),
        (false, None | Some(0)) => None,
        (false, Some(_)) => return Err(fields.error("top_logprobs", "needs `logprobs` to be true")),
    };
    fields.only("verbosity", &[json!("medium")])?;
    generation_request(fields, model, Prompt::Chat(Box::new(chat)), logprobs)
}

pub fn parse_completion(
    mut fields: Fields,
) -> Result<GenerationRequest<CompletionWriter>, ApiError> {
    let model = reading::model(&mut fields)?;
    let Ok([input]) = <[_; 1]>::try_from(reading::inputs(&mut fields, "prompt")?) else {
        return Err(fields.error("prompt", "holds several prompts. Send a request for each"));
    };
    let logprobs = settings::alternatives(&mut fields, "logprobs")?;
    fields.only("response_format", &[json!({ "type": "text" })])?;
    fields.only("tool_choice", &[json!("none"), json!("auto")])?;
    let mut request = generation_request(fields, model, Prompt::Raw(input), logprobs)?;
    request
        .generation
        .max_tokens
        .get_or_insert(COMPLETION_TOKENS);
    Ok(request)
}

/// Reads the fields that both have, and refuses what is left.
fn generation_request(
    mut fields: Fields,
    model: String,
    prompt: Prompt,
    logprobs: Option<u32>,
) -> Result<GenerationRequest<CompletionWriter>, ApiError> {
    let shape = match &prompt {
        Prompt::Chat(chat) => Shape::Chat {
            with_tools: !chat.tools.is_empty(),
        },
        Prompt::Raw(_) => Shape::Completion,
    };
    let old_limit = settings::token_limit(&mut fields, "max_tokens")?;
    let new_limit = settings::token_limit(&mut fields, "max_completion_tokens")?;
    let generation = Generation {
        prompt,
        choices: fields.integer("n", 1..=MAX_CHOICES)?.unwrap_or(1),
        max_tokens: old_limit.into_iter().chain(new_limit).min(),
        logprobs,
        stop: settings::stops(&mut fields, "stop")?,
        sampling: settings::sampling(&mut fields)?,
    };
    let stream = fields.flag("stream")?;
    let mut options = fields.section("stream_options")?;
    let include_usage = options.flag("include_usage")?;
    options.finish(&["include_obfuscation"])?;
    fields.only("best_of", &[json!(1)])?;
    fields.only("echo", &[json!(false)])?;
    fields.only("suffix", &[json!("")])?;
    fields.only("modalities", &[json!(["text"])])?;
    fields.finish(&[&HINTS[..], &["prediction", "parallel_tool_calls"]].concat())?;
    Ok(GenerationRequest {
        writer: CompletionWriter::new(shape, &model, logprobs.is_some(), include_usage),
        model,
        generation,
        stream,
    })
}

fn tool(mut fields: Fields) -> Result<Tool, ApiError> {
    fields.one_of("type", &["function"])?;
    let mut function = fields.section("function")?;
    let tool = tools::tool(&mut function, "parameters")?;
    function.finish(&["cache_control"])?;
    fields.finish(&["cache_control"])?;
    Ok(tool)
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>, ApiError> {
    const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
    let mut conversation = Conversation::default();
    for mut fields in conversation::messages(fields, "messages")? {
        let role = conversation::role(&mut fields, &ROLES)?;
        let mut message = Message {
            role,
            content: conversation::content(&mut fields, role)?,
            name: fields.string("name")?.filter(|name| !name.is_empty()),
            ..Message::default()
        };
        if role == Role::Assistant {
            let reasoning = fields.string("reasoning_content")?;
            message.reasoning = reasoning
                .or(fields.string("reasoning")?)
                .unwrap_or_default();
            let calls = fields.list("tool_calls", conversation::MAX_MESSAGES)?;
            message.tool_calls = calls.into_iter().map(tool_call).collect::<Result<_, _>>()?;
        }
        match role {
            Role::Tool => conversation.add_result(&mut fields, "tool_call_id", message.content)?,
            _ => conversation.push(message),
        }
        fields.only("refusal", &[json!("")])?;
        fields.finish(&IGNORED_IN_MESSAGE)?;
    }
    conversation.finish("messages")
}

fn tool_call(mut fields: Fields) -> Result<ToolCall, ApiError> {
    fields.one_of("type", &["function"])?;
    let mut function = fields.section("function")?;
    let call = ToolCall {
        id: fields.require("id", "a string")?,
        name: function.require("name", "a string")?,
        arguments: conversation::arguments(&mut function, "arguments")?,
    };
    function.finish(&["parsed_arguments"])?;
    fields.finish(&["index", "cache_control"])?;
    Ok(call)
}

#[cfg(test)]
mod tests {
    use berth_protocol::{Input, ToolChoice};

    use super::*;
    use crate::reading::testing::{assert_refused, fields};

    fn parse(extra: Value) -> Result<Generation, ApiError> {
        let body = json!({ "model": "m", "messages": [{ "role": "user", "content": "Hi" }] });
        Ok(parse_chat(fields(body, extra)?)?.generation)
    }

    fn parse_raw(extra: Value) -> Result<Generation, ApiError> {
        let body = json!({ "model": "m", "prompt": "Hi" });
        Ok(parse_completion(fields(body, extra)?)?.generation)
    }

    fn chat(extra: Value) -> Chat {
        match parse(extra).unwrap().prompt {
            Prompt::Chat(chat) => *chat,
            Prompt::Raw(_) => panic!("not a chat"),
        }
    }

    fn function(name: &str) -> Value {
        json!({ "type": "function", "function": { "name": name } })
    }

    #[test]
    fn what_is_not_honoured_is_refused_by_name() {
        let message = |message: Value| json!({ "messages": [message] });
        let image = json!([{ "type": "image_url", "image_url": {} }]);
        let cases = json!({
            "n": { "n": 129 },
            "temprature": { "temprature": 0 },
            "temperature": { "temperature": 1e60 },
            "top_p": { "top_p": "0" },
            "max_tokens": { "max_tokens": 0 },
            "top_logprobs": { "top_logprobs": 2 },
            "logit_bias": { "logit_bias": { "cat": 1 } },
            "stop": { "stop": [1] },
            "stream_options.x": { "stream_options": { "x": 1 } },
            "model": { "model": null },
            "verbosity": { "verbosity": "low" },
            "functions": { "functions": [{ "name": "f" }] },
            "web_search_options": { "web_search_options": {} },
            "reasoning_effort": { "reasoning_effort": "hihg" },
            "response_format.type": { "response_format": { "type": "grammar" } },
            "response_format.json_schema.schema": {
                "response_format": { "type": "json_schema", "json_schema": { "name": "a" } },
            },
            "tools": { "tools": [function("f"), function("f")] },
            "tools[0].type": { "tools": [{ "type": "custom" }] },
            "tools[0].function.name": { "tools": [function("a\"b")] },
            "tool_choice": { "tools": [function("f")], "tool_choice": function("g") },
            "tool_choice.type": { "tool_choice": { "type": "allowed_tools" } },
            "messages": { "messages": [] },
            "messages[0]": message(json!("Hi")),
            "messages[0].role": message(json!({ "role": "function", "content": "" })),
            "messages[0].content": message(json!({ "role": "user" })),
            "messages[0].content[0].type": message(json!({ "role": "user", "content": image })),
            "messages[0].tool_call_id": message(json!({ "role": "tool", "tool_call_id": "x" })),
            "messages[0].tool_calls[0].id": message(json!({ "role": "assistant", "tool_calls": [{}] })),
        });
        assert_refused(parse, cases);
        assert_refused(
            parse,
            json!({ "tool_choice": { "tool_choice": "required" } }),
        );
        let cases = json!({
            "echo": { "echo": true },
            "suffix": { "suffix": "}" },
            "prompt": { "prompt": ["a", "b"] },
            "logprobs": { "logprobs": 21 },
            "tools": { "tools": [function("f")] },
        });
        assert_refused(parse_raw, cases);
    }

    #[test]
    fn fields_that_ask_for_nothing_pass() {
        let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
        let extra = json!({
            "messages": [{ "role": "developer", "content": parts }],
            "n": 1, "tools": [], "tool_choice": "auto", "stop": "", "user": "u", "seed": null,
        });
        let generation = parse(extra.clone()).unwrap();
        assert_eq!((generation.stop.len(), generation.max_tokens), (0, None));
        let message = &chat(extra).messages[0];
        assert_eq!((message.role, &*message.content), (Role::System, "a\nb"));
    }

    #[test]
    fn an_answer_is_accepted_back_as_the_libraries_dump_it() {
        let call = |id: &str, arguments: &str| {
            let function = json!({ "name": id.to_uppercase(), "arguments": arguments, "parsed_arguments": {} });
            json!({ "id": id, "type": "function", "index": 0, "function": function })
        };
        let answer = json!({
            "role": "assistant", "content": null, "refusal": null, "annotations": [], "audio": null,
            "function_call": null, "parsed": { "a": 1 }, "reasoning": "Hm",
            "tool_calls": [call("a", "{\"x\": 1}"), call("b", ""), call("c", "{\"x")],
        });
        let result = json!({ "role": "tool", "tool_call_id": "b", "content": "ok" });
        let messages = chat(json!({ "messages": [answer, result] })).messages;
        let arguments: Vec<_> = messages[0]
            .tool_calls
            .iter()
            .map(|call| &call.arguments)
            .collect();
        assert_eq!(json!(arguments), json!(["{\"x\": 1}", "", "{\"x"]));
        assert_eq!(messages[0].reasoning, "Hm");
        assert_eq!(
            (messages[1].role, messages[1].tool_call_id.as_deref()),
            (Role::Tool, Some("b"))
        );
    }

    #[test]
    fn settings_reach_the_chat() {
        let chat = chat(json!({
            "messages": [{ "role": "user", "name": "Ann", "content": "Hi" }],
            "tools": [{ "type": "function", "function": { "name": "f", "strict": true } }],
            "tool_choice": function("f"), "parallel_tool_calls": false,
            "reasoning_effort": "none", "chat_template_kwargs": { "a": 1 },
            "response_format": { "type": "json_object" },
        }));
        assert_eq!(chat.messages[0].name.as_deref(), Some("Ann"));
        assert!(chat.single_call && chat.tools[0].strict);
        assert_eq!(chat.tool_choice, ToolChoice::Named("f".into()));
        assert_eq!(
            (chat.reasoning.budget, &chat.variables["a"]),
            (Some(0), &json!(1))
        );
        assert_eq!(chat.schema, Some(json!({ "type": "object" })));
    }

    #[test]
    fn settings_reach_the_generation() {
        let extra = json!({
            "prompt": [[1, 2]], "max_completion_tokens": 7, "logprobs": 3, "stop": "x", "n": 2,
            "seed": -1, "top_k": -1, "temperature": 1, "logit_bias": { "5": -100 },
        });
        let Generation {
            prompt,
            choices,
            max_tokens,
            stop,
            logprobs,
            sampling,
        } = parse_raw(extra).unwrap();
        assert!(matches!(prompt, Prompt::Raw(Input::Tokens(tokens)) if tokens == [1, 2]));
        assert_eq!(
            (choices, max_tokens, logprobs, stop),
            (2, Some(7), Some(3), vec!["x".into()])
        );
        assert_eq!((sampling.seed, sampling.top_k), (Some(u64::MAX), Some(0)));
        assert_eq!(
            (sampling.temperature, sampling.logit_bias),
            (Some(1.0), vec![(5, -100.0)])
        );
    }
}
