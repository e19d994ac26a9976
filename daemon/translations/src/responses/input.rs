//! Reads `instructions` and the items of `input` as messages.

use berth_protocol::{Message, Role, ToolCall};
use serde_json::Value;

use crate::ApiError;
use crate::fields::Fields;
use crate::reading::conversation::{self, Conversation};

/// What an item says about itself, and what the clients' libraries add to it.
const IGNORED_IN_ITEM: [&str; 6] = [
    "id",
    "status",
    "phase",
    "caller",
    "parsed_arguments",
    "internal_chat_message_metadata_passthrough",
];

pub fn messages(fields: &mut Fields) -> Result<Vec<Message>, ApiError> {
    let mut conversation = Conversation::default();
    if let Some(instructions) = fields
        .string("instructions")?
        .filter(|text| !text.is_empty())
    {
        conversation.add_text(Role::System, &instructions);
    }
    if fields.peek("input").is_some_and(Value::is_array) {
        for item in conversation::messages(fields, "input")? {
            add_item(&mut conversation, item)?;
        }
    } else {
        let text: String = fields.require("input", "a string or a list of items")?;
        conversation.add_text(Role::User, &text);
    }
    conversation.finish("input")
}

fn add_item(conversation: &mut Conversation, mut item: Fields) -> Result<(), ApiError> {
    const KINDS: [&str; 4] = [
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
    ];
    if item
        .peek("type")
        .is_some_and(|kind| kind == "item_reference")
    {
        let problem = "refers to a stored item, and berth stores none. Set `store` to false in \
                       the client, so that it sends the item itself";
        return Err(item.error("type", problem));
    }
    let notes: &[&str] = match item.one_of("type", &KINDS)? {
        Some("reasoning") => {
            let summary = conversation::text(&mut item, "summary")?;
            if let Some(text) = conversation::text(&mut item, "content")?.or(summary) {
                conversation.add_reasoning(&text);
            }
            &["encrypted_content"]
        }
        Some("function_call") => {
            let name: String = item.require("name", "a string")?;
            let namespace = item.string("namespace")?;
            conversation.add_call(ToolCall {
                id: item.require("call_id", "a string")?,
                name: namespace
                    .map(|space| flat_name(&space, &name))
                    .unwrap_or(name),
                arguments: conversation::arguments(&mut item, "arguments")?,
            });
            &[]
        }
        Some("function_call_output") => {
            let output = conversation::text(&mut item, "output")?.unwrap_or_default();
            conversation.add_result(&mut item, "call_id", output)?;
            &["name", "namespace"]
        }
        _ => {
            let role =
                conversation::role(&mut item, &["system", "developer", "user", "assistant"])?;
            conversation.add_text(role, &conversation::content(&mut item, role)?);
            &[]
        }
    };
    item.finish(&[&IGNORED_IN_ITEM, notes].concat())
}

/// What the model calls a tool in a namespace, since templates know only a flat list.
pub fn flat_name(namespace: &str, name: &str) -> String {
    format!("{}__{name}", namespace.trim_end_matches('_'))
}
