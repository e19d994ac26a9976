//! Reads the request for a message, or for a count of its tokens.

use berth_protocol::{Chat, Generation, Message, Prompt, Role, Tool, ToolChoice};
use serde_json::{Value, json};

use super::blocks;
use super::reply::MessageWriter;
use crate::ApiError;
use crate::fields::Fields;
use crate::reading::tools::{self, MAX_TOOLS, ToolSettings};
use crate::reading::{self, settings};
use crate::writing::GenerationRequest;

/// Hints about billing, caching and speed.
const HINTS: [&str; 6] = [
    "metadata",
    "service_tier",
    "speed",
    "cache_control",
    "inference_geo",
    "diagnostics",
];
const MAX_EDITS: usize = 16;

pub fn parse(mut fields: Fields) -> Result<GenerationRequest<MessageWriter>, ApiError> {
    let model = reading::model(&mut fields)?;
    let max_tokens = settings::token_limit(&mut fields, "max_tokens")?
        .ok_or_else(|| fields.error("max_tokens", "is required, as a whole number"))?;
    let thinking = fields.peek("thinking");
    let omits_thinking = thinking.is_some_and(|thinking| thinking["display"] == "omitted");
    let generation = Generation {
        prompt: Prompt::Chat(Box::new(chat(&mut fields)?)),
        choices: 1,
        max_tokens: Some(max_tokens),
        stop: settings::stops(&mut fields, "stop_sequences")?,
        logprobs: None,
        sampling: settings::sampling(&mut fields)?,
    };
    let stream = fields.flag("stream")?;
    fields.finish(&HINTS)?;
    Ok(GenerationRequest {
        writer: MessageWriter::new(&model, max_tokens, omits_thinking),
        model,
        generation,
        stream,
    })
}

/// Gives the model and the chat.
pub fn parse_count(mut fields: Fields) -> Result<(String, Chat), ApiError> {
    let counted = (reading::model(&mut fields)?, chat(&mut fields)?);
    // Some clients count the very request that they are about to send.
    settings::sampling(&mut fields)?;
    fields.finish(&[&HINTS[..], &["max_tokens", "stop_sequences", "stream"]].concat())?;
    Ok(counted)
}

fn chat(fields: &mut Fields) -> Result<Chat, ApiError> {
    let mut messages = blocks::messages(fields)?;
    let nothing = Message {
        role: Role::Assistant,
        ..Message::default()
    };
    messages.pop_if(|last| *last == nothing);
    let is_prefill = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();

    let mut output = fields.section("output_config")?;
    let mut reasoning = settings::effort(&mut output, "effort")?;
    reasoning.budget = thinking_budget(fields)?.or(reasoning.budget);
    let older_format = fields.optional_section("output_format")?;
    let format = output.optional_section("format")?.or(older_format);
    output.finish(&[])?;
    context_management(fields.section("context_management")?)?;
    Ok(Chat {
        continues: messages.last().is_some_and(is_prefill),
        messages,
        schema: format.map(schema).transpose()?,
        reasoning,
        ..tool_settings(fields)?.into_chat()?
    })
}

/// A client that does not ask for thinking expects the first block to be the text.
fn thinking_budget(fields: &mut Fields) -> Result<Option<u32>, ApiError> {
    let Some(mut thinking) = fields.optional_section("thinking")? else {
        return Ok(Some(0));
    };
    let kind = thinking.require_one_of("type", &["enabled", "adaptive", "disabled"])?;
    let budget = thinking.integer("budget_tokens", 0..=u32::MAX)?;
    thinking.string("display")?;
    thinking.finish(&[])?;
    Ok(if kind == "disabled" { Some(0) } else { budget })
}

fn schema(mut format: Fields) -> Result<Value, ApiError> {
    format.require_one_of("type", &["json_schema"])?;
    let schema = tools::required_schema(&mut format)?;
    format.finish(&[])?;
    Ok(schema)
}

/// Takes only the edit that changes nothing, which Claude Code sends with every request.
fn context_management(mut fields: Fields) -> Result<(), ApiError> {
    for mut edit in fields.list("edits", MAX_EDITS)? {
        edit.require_one_of("type", &["clear_thinking_20251015"])?;
        let keep = edit.take_value("keep").unwrap_or_default();
        if keep != "all" && keep["type"] != "all" {
            return Err(edit.error("keep", "is supported only as \"all\""));
        }
        edit.finish(&[])?;
    }
    fields.finish(&[])
}

fn tool_settings(fields: &mut Fields) -> Result<ToolSettings, ApiError> {
    let tools = fields.list("tools", MAX_TOOLS)?.into_iter().map(tool);
    let tools = tools.collect::<Result<_, _>>()?;
    let mut given = fields.section("tool_choice")?;
    let choice = match given.one_of("type", &["auto", "any", "tool", "none"])? {
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(tools::name(&mut given)?),
        Some("none") => ToolChoice::None,
        _ => ToolChoice::Auto,
    };
    let single_call = given.flag("disable_parallel_tool_use")?;
    given.finish(&[])?;
    Ok(ToolSettings {
        tools,
        choice,
        single_call,
    })
}

fn tool(mut fields: Fields) -> Result<Tool, ApiError> {
    fields.one_of("type", &["custom"])?;
    let mut tool = tools::tool(&mut fields, "input_schema")?;
    if let Some(examples) = fields.take_value("input_examples") {
        tool.description += &format!("\nExamples of input: {examples}");
    }
    fields.only("allowed_callers", &[json!(["direct"])])?;
    fields.finish(&["cache_control", "defer_loading", "eager_input_streaming"])?;
    Ok(tool)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reading::testing::{assert_refused, fields, turns};

    fn read(extra: Value) -> Result<Chat, ApiError> {
        let hello = json!([{ "role": "user", "content": "Hi" }]);
        let body = json!({ "model": "m", "max_tokens": 9, "messages": hello });
        match parse(fields(body, extra)?)?.generation.prompt {
            Prompt::Chat(chat) => Ok(*chat),
            Prompt::Raw(_) => panic!("not a chat"),
        }
    }

    #[test]
    fn what_is_not_honoured_is_refused_by_name() {
        let block = |block: Value| json!({ "messages": [{ "role": "user", "content": [block] }] });
        let edit = |edit: Value| json!({ "context_management": { "edits": [edit] } });
        let cases = json!({
            "max_tokens": { "max_tokens": null },
            "n": { "n": 2 },
            "container": { "container": "c" },
            "mcp_servers": { "mcp_servers": [{}] },
            "thinking.type": { "thinking": { "type": "between_tools" } },
            "output_config.task_budget": { "output_config": { "task_budget": {} } },
            "tools[0].type": { "tools": [{ "type": "web_search_20250305", "name": "web_search" }] },
            "tools[0].input_schema": { "tools": [{ "name": "f", "input_schema": { "type": "array" } }] },
            "tool_choice": { "tool_choice": { "type": "any" } },
            "context_management.edits[0].type": edit(json!({ "type": "compact_20260112" })),
            "context_management.edits[0].keep": edit(json!({ "type": "clear_thinking_20251015" })),
            "messages[0].content[0].type": block(json!({ "type": "image" })),
            "messages[0].content[0].tool_use_id": block(json!({ "type": "tool_result", "tool_use_id": "x" })),
        });
        assert_refused(read, cases);
    }

    #[test]
    fn a_turn_of_claude_code_becomes_alternating_messages() {
        let text = |text: &str| json!({ "type": "text", "text": text, "cache_control": { "type": "ephemeral" } });
        let chat = read(json!({
            "system": [text("x-anthropic-billing-header: cch=1;"), text("a"), text("b")],
            "metadata": { "user_id": "u" }, "stream": true, "temperature": 1,
            "thinking": { "type": "adaptive" }, "output_config": { "effort": "high" },
            "context_management": { "edits": [{ "type": "clear_thinking_20251015", "keep": "all" }] },
            "tools": [{ "name": "Read", "description": "", "input_schema": { "type": "object" } }],
            "messages": [
                { "role": "user", "content": [text("c")] },
                { "role": "system", "content": "d" },
                { "role": "assistant", "content": [
                    { "type": "thinking", "thinking": "", "signature": "berth:SG0=" },
                    { "type": "tool_use", "id": "1", "name": "Read", "input": {}, "caller": null },
                ] },
                { "role": "user", "content": [
                    { "type": "tool_result", "tool_use_id": "1", "content": [text("e")], "is_error": true },
                    text("f"),
                ] },
            ],
        }))
        .unwrap();
        let expected = [
            (Role::System, "a\nb"),
            (Role::User, "c\nd"),
            (Role::Assistant, ""),
            (Role::Tool, "Error: e"),
            (Role::User, "f"),
        ];
        assert_eq!(turns(&chat), expected);
        assert_eq!(chat.messages[2].reasoning, "Hm");
        assert_eq!(
            chat.messages[3].tool_call_id.as_ref(),
            Some(&chat.messages[2].tool_calls[0].id)
        );
        assert_eq!(
            (chat.reasoning.effort.as_deref(), chat.reasoning.budget),
            (Some("high"), None)
        );
        assert!(!chat.continues);
    }

    #[test]
    fn thinking_is_off_unless_asked_for() {
        let budget = |thinking| {
            read(json!({ "thinking": thinking }))
                .unwrap()
                .reasoning
                .budget
        };
        assert_eq!(budget(Value::Null), Some(0));
        assert_eq!(budget(json!({ "type": "disabled" })), Some(0));
        assert_eq!(
            budget(json!({ "type": "enabled", "budget_tokens": 7 })),
            Some(7)
        );
    }
}
