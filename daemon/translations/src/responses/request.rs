//! Reads the request for a response.

use berth_protocol::{Chat, Generation, Prompt, Tool};
use serde_json::{Value, json};

use super::input::{self, flat_name};
use super::reply::{Namespaced, ResponseWriter};
use crate::ApiError;
use crate::fields::Fields;
use crate::openai::HINTS;
use crate::reading::tools::{self, MAX_TOOLS, ToolSettings};
use crate::reading::{self, settings};
use crate::writing::GenerationRequest;
use crate::writing::json::raw;

/// `max_tool_calls` counts only hosted tools.
const HARMLESS: [&str; 3] = ["client_metadata", "max_tool_calls", "stream_options"];

pub fn parse(mut fields: Fields) -> Result<GenerationRequest<ResponseWriter>, ApiError> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if fields.peek(name).is_some() {
            let problem = "is not supported, as berth stores nothing. Send everything in `input`";
            return Err(fields.error(name, problem));
        }
    }
    fields.only("background", &[json!(false)])?;
    fields.only("truncation", &[json!("disabled")])?;
    let echo = echo(&fields);
    let model = reading::model(&mut fields)?;

    let mut reasoning = fields.section("reasoning")?;
    let mut text = fields.section("text")?;
    let format = text.optional_section("format")?;
    let (tools, namespaced) = all_tools(&mut fields)?;
    let chat = Chat {
        messages: input::messages(&mut fields)?,
        schema: format.map_or(Ok(None), tools::openai_format)?,
        reasoning: settings::effort(&mut reasoning, "effort")?,
        ..ToolSettings::with_openai_choice(tools, &mut fields)?.into_chat()?
    };
    let summary = reasoning
        .string("summary")?
        .or(reasoning.string("generate_summary")?);
    reasoning.only("context", &[json!("auto")])?;
    reasoning.only("mode", &[json!("standard")])?;
    reasoning.finish(&[])?;
    text.only("verbosity", &[json!("medium")])?;
    text.finish(&[])?;

    let generation = Generation {
        prompt: Prompt::Chat(Box::new(chat)),
        choices: 1,
        max_tokens: settings::token_limit(&mut fields, "max_output_tokens")?,
        stop: settings::stops(&mut fields, "stop")?,
        logprobs: logprobs(&mut fields)?,
        sampling: settings::sampling(&mut fields)?,
    };
    let stream = fields.flag("stream")?;
    fields.finish(&[&HINTS[..], &HARMLESS].concat())?;
    Ok(GenerationRequest {
        writer: ResponseWriter::new(echo, namespaced, summary.is_some_and(|kind| kind != "none")),
        model,
        generation,
        stream,
    })
}

/// The fields that a response repeats.
fn echo(fields: &Fields) -> Value {
    let mut echo = json!({
        "model": null, "instructions": null, "max_output_tokens": null, "metadata": {},
        "parallel_tool_calls": true, "reasoning": null, "temperature": null, "top_p": null,
        "text": { "format": { "type": "text" } }, "tool_choice": "auto", "tools": [],
    });
    for (name, value) in echo.as_object_mut().into_iter().flatten() {
        if let Some(given) = fields.peek(name) {
            *value = raw(given);
        }
    }
    echo
}

/// All else that `include` can name belongs to hosted tools, or is in the response anyway.
fn logprobs(fields: &mut Fields) -> Result<Option<u32>, ApiError> {
    let include: Vec<String> = fields
        .take("include", "a list of strings")?
        .unwrap_or_default();
    let included = include
        .iter()
        .any(|name| name == "message.output_text.logprobs");
    let alternatives = settings::alternatives(fields, "top_logprobs")?.unwrap_or(0);
    Ok((included || alternatives > 0).then_some(alternatives))
}

fn all_tools(fields: &mut Fields) -> Result<(Vec<Tool>, Namespaced), ApiError> {
    let (mut tools, mut namespaced) = (Vec::new(), Namespaced::new());
    for mut entry in fields.list("tools", MAX_TOOLS)? {
        if entry.require_one_of("type", &["function", "namespace"])? == "function" {
            tools.push(function(entry)?);
            continue;
        }
        let namespace = tools::name(&mut entry)?;
        let mut introduction = entry.string("description")?.filter(|text| !text.is_empty());
        for mut member in entry.list("tools", MAX_TOOLS)? {
            member.require_one_of("type", &["function"])?;
            let mut tool = function(member)?;
            if let Some(introduction) = introduction.take() {
                tool.description = format!("{introduction}\n{}", tool.description);
            }
            let flat = flat_name(&namespace, &tool.name);
            let name = std::mem::replace(&mut tool.name, flat.clone());
            namespaced.insert(flat, (namespace.clone(), name));
            tools.push(tool);
        }
        entry.finish(&[])?;
    }
    Ok((tools, namespaced))
}

fn function(mut fields: Fields) -> Result<Tool, ApiError> {
    let tool = tools::tool(&mut fields, "parameters")?;
    fields.only("allowed_callers", &[json!(["direct"])])?;
    fields.only("async", &[json!(false)])?;
    fields.finish(&["defer_loading", "output_schema"])?;
    Ok(tool)
}

#[cfg(test)]
mod tests {
    use berth_protocol::Role;

    use super::*;
    use crate::reading::testing::{assert_refused, fields, turns};

    fn generation(extra: Value) -> Result<Generation, ApiError> {
        Ok(parse(fields(json!({ "model": "m", "input": "Hi" }), extra)?)?.generation)
    }

    #[test]
    fn what_is_not_honoured_is_refused_by_name() {
        let image = json!({ "role": "user", "content": [{ "type": "input_image" }] });
        let cases = json!({
            "previous_response_id": { "previous_response_id": "resp_1" },
            "conversation": { "conversation": { "id": "c" } },
            "background": { "background": true },
            "truncation": { "truncation": "auto" },
            "context_management": { "context_management": [{ "type": "compaction" }] },
            "n": { "n": 2 },
            "tools[0].type": { "tools": [{ "type": "web_search" }] },
            "tool_choice.type": { "tool_choice": { "type": "file_search" } },
            "text.verbosity": { "text": { "verbosity": "low" } },
            "text.format.schema": { "text": { "format": { "type": "json_schema" } } },
            "reasoning.mode": { "reasoning": { "mode": "pro" } },
            "input": { "input": [] },
            "input[0].type": { "input": [{ "type": "item_reference", "id": "x" }] },
            "input[0].content[0].type": { "input": [image] },
            "input[0].call_id": { "input": [{ "type": "function_call_output", "call_id": "x" }] },
        });
        assert_refused(generation, cases);
    }

    #[test]
    fn a_turn_of_codex_becomes_alternating_messages() {
        let said = |role: &str, text: &str| json!({ "type": "message", "role": role, "content": [{ "type": "input_text", "text": text }] });
        let function =
            json!({ "type": "function", "name": "open", "strict": false, "parameters": {} });
        let request = json!({
            "instructions": "a", "tool_choice": "auto", "parallel_tool_calls": false,
            "reasoning": { "effort": "high", "summary": "auto" }, "store": false, "stream": true,
            "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k",
            "client_metadata": { "x": "y" }, "stream_options": { "reasoning_summary_delivery": "x" },
            "tools": [function, { "type": "namespace", "name": "mcp__web__", "description": "Web", "tools": [function] }],
            "input": [
                said("developer", "b"), said("user", "c"), said("user", "d"),
                { "type": "reasoning", "summary": [{ "type": "summary_text", "text": "Hm" }], "content": null },
                said("assistant", "e"),
                { "type": "function_call", "call_id": "1", "namespace": "mcp__web__", "name": "open", "arguments": "" },
                { "type": "function_call_output", "call_id": "1", "output": "f" },
                said("developer", "g"),
            ],
        });
        let Prompt::Chat(chat) = generation(request).unwrap().prompt else {
            panic!("not a chat")
        };
        let expected = [
            (Role::System, "a\nb"),
            (Role::User, "c\nd"),
            (Role::Assistant, "e"),
            (Role::Tool, "f"),
            (Role::User, "g"),
        ];
        assert_eq!(turns(&chat), expected);
        assert_eq!(chat.messages[2].reasoning, "Hm");
        assert_eq!(chat.messages[2].tool_calls[0].name, "mcp__web__open");
        assert_eq!(chat.tools[1].name, "mcp__web__open");
        assert_eq!(chat.reasoning.effort.as_deref(), Some("high"));
    }
}
