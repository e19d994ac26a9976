//! Reads `system` and the blocks of `messages`.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_protocol::{Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::ApiError;
use crate::fields::Fields;
use crate::reading::conversation::{self, Conversation, MAX_MESSAGES};

/// Begins the signature of every thinking block. Thinking that is not shown follows, in base64.
pub const SIGNATURE: &str = "berth:";

/// Claude Code sends a system block that begins so. It is not for the model, and it changes with
/// every request, which would spoil the cached prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn messages(fields: &mut Fields) -> Result<Vec<Message>, ApiError> {
    let mut conversation = Conversation::default();
    let mut system = conversation::text(fields, "system")?.unwrap_or_default();
    if system.starts_with(BILLING_HEADER) {
        system.drain(..system.find('\n').map_or(system.len(), |end| end + 1));
    }
    if !system.is_empty() {
        conversation.add_text(Role::System, &system);
    }
    for mut message in conversation::messages(fields, "messages")? {
        let role = conversation::role(&mut message, &["user", "assistant", "system"])?;
        if message.peek("content").is_some_and(Value::is_array) {
            for block in message.list("content", MAX_MESSAGES)? {
                add_block(&mut conversation, role, block)?;
            }
        } else {
            conversation.add_text(role, &conversation::content(&mut message, role)?);
        }
        message.only("clear_at", &[json!("never")])?;
        message.finish(&["cache_control"])?;
    }
    conversation.finish("messages")
}

fn add_block(
    conversation: &mut Conversation,
    role: Role,
    mut block: Fields,
) -> Result<(), ApiError> {
    let kinds: &[_] = match role {
        Role::Assistant => &["text", "tool_use", "thinking", "redacted_thinking"],
        Role::User => &["text", "tool_result"],
        _ => &["text"],
    };
    match block.require_one_of("type", kinds)? {
        "tool_use" => conversation.add_call(ToolCall {
            id: block.require("id", "a string")?,
            name: block.require("name", "a string")?,
            arguments: conversation::arguments(&mut block, "input")?,
        }),
        "tool_result" => {
            let mut result = conversation::text(&mut block, "content")?.unwrap_or_default();
            let status = block.one_of("status", &["completed", "failed"])?;
            // Templates have no flag for it.
            if block.flag("is_error")? || status == Some("failed") {
                result.insert_str(0, "Error: ");
            }
            conversation.add_result(&mut block, "tool_use_id", result)?;
        }
        "thinking" => {
            let shown = block.string("thinking")?.filter(|text| !text.is_empty());
            let omitted = block
                .string("signature")?
                .as_deref()
                .and_then(omitted_thinking);
            conversation.add_reasoning(&shown.or(omitted).unwrap_or_default());
        }
        // Only Anthropic can read it.
        "redacted_thinking" => return Ok(()),
        _ => {
            conversation.add_text(role, &conversation::part_text(block)?);
            return Ok(());
        }
    }
    block.finish(&["cache_control", "caller"])
}

fn omitted_thinking(signature: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(signature.strip_prefix(SIGNATURE)?);
    String::from_utf8(bytes.ok()?).ok()
}
