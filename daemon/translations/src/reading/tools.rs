//! Tools, and the schemas of tools and answers.

use std::collections::HashSet;

use berth_api::size_text;
use berth_protocol::{Chat, Tool, ToolChoice};
use serde_json::{Value, json};

use crate::ApiError;
use crate::fields::Fields;

pub const MAX_TOOLS: usize = 1024;
pub const MAX_NAME_CHARS: usize = 256;
const MAX_OBJECT_BYTES: usize = 256 << 10;

/// A schema, or another object that goes to the worker as it is.
pub fn object(fields: &mut Fields, name: &str) -> Result<Option<Value>, ApiError> {
    match fields.take_value(name) {
        Some(value) if !value.is_object() => Err(fields.error(name, "must be an object")),
        Some(value) if value.to_string().len() > MAX_OBJECT_BYTES => {
            let limit = size_text(MAX_OBJECT_BYTES as u64);
            Err(fields.error(name, &format!("is larger than {limit}")))
        }
        value => Ok(value),
    }
}

pub fn required_schema(fields: &mut Fields) -> Result<Value, ApiError> {
    object(fields, "schema")?.ok_or_else(|| fields.error("schema", "is required, as an object"))
}

/// The name of a tool or a namespace. Templates put it into JSON and XML without quoting.
pub fn name(fields: &mut Fields) -> Result<String, ApiError> {
    let kind = format!("1 to {MAX_NAME_CHARS} letters, digits or any of _-.:/");
    let name: String = fields.require("name", &kind)?;
    let plain = |each: char| each.is_alphanumeric() || "_-.:/".contains(each);
    if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) || !name.chars().all(plain) {
        return Err(fields.error("name", &format!("must be {kind}")));
    }
    Ok(name)
}

/// `schema_name` is the field with the schema of the arguments.
pub fn tool(fields: &mut Fields, schema_name: &str) -> Result<Tool, ApiError> {
    let name = name(fields)?;
    let parameters = object(fields, schema_name)?
        .filter(|schema| *schema != json!({}))
        .unwrap_or_else(|| json!({ "type": "object", "properties": {} }));
    if parameters.get("type").is_some_and(|kind| kind != "object") {
        return Err(fields.error(schema_name, "must have the type \"object\""));
    }
    Ok(Tool {
        name,
        description: fields.string("description")?.unwrap_or_default(),
        parameters,
        strict: fields.flag("strict")?,
    })
}

/// The tools of a request, and how they may be called.
pub struct ToolSettings {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    pub single_call: bool,
}

impl ToolSettings {
    /// Reads `tool_choice` and `parallel_tool_calls`, as both of OpenAI's APIs have them.
    pub fn with_openai_choice(tools: Vec<Tool>, fields: &mut Fields) -> Result<Self, ApiError> {
        let choice = if fields.peek("tool_choice").is_some_and(Value::is_object) {
            let mut choice = fields.section("tool_choice")?;
            choice.require_one_of("type", &["function"])?;
            let mut function = choice.optional_section("function")?;
            let name = name(function.as_mut().unwrap_or(&mut choice))?;
            function.map_or(Ok(()), |function| function.finish(&[]))?;
            choice.finish(&[])?;
            ToolChoice::Named(name)
        } else {
            match fields.one_of("tool_choice", &["auto", "none", "required"])? {
                Some("none") => ToolChoice::None,
                Some("required") => ToolChoice::Required,
                _ => ToolChoice::Auto,
            }
        };
        Ok(Self {
            tools,
            choice,
            single_call: fields.take("parallel_tool_calls", "true or false")? == Some(false),
        })
    }

    /// A chat that has nothing else yet.
    pub fn into_chat(self) -> Result<Chat, ApiError> {
        if self.tools.len() > MAX_TOOLS {
            let problem = format!(
                "has {} tools, and the limit is {MAX_TOOLS}",
                self.tools.len()
            );
            return Err(ApiError::field("tools", &problem));
        }
        let mut names = HashSet::new();
        if let Some(tool) = self.tools.iter().find(|tool| !names.insert(&tool.name)) {
            let problem = format!("has two tools named {:?}", tool.name);
            return Err(ApiError::field("tools", &problem));
        }
        match &self.choice {
            ToolChoice::Required if names.is_empty() => Err(ApiError::field(
                "tool_choice",
                "asks for a call, but there are no `tools`",
            )),
            ToolChoice::Named(name) if !names.contains(name) => Err(ApiError::field(
                "tool_choice",
                &format!("names {name:?}, which is not in `tools`"),
            )),
            _ => Ok(Chat {
                tools: self.tools,
                tool_choice: self.choice,
                single_call: self.single_call,
                ..Chat::default()
            }),
        }
    }
}

/// The schema that one of OpenAI's formats asks for. Chat completions wrap it in `json_schema`.
pub fn openai_format(mut format: Fields) -> Result<Option<Value>, ApiError> {
    // A schema is enforced whatever `strict` says.
    const LABELS: [&str; 3] = ["name", "description", "strict"];
    let schema = match format.require_one_of("type", &["text", "json_object", "json_schema"])? {
        "text" => None,
        "json_object" => Some(json!({ "type": "object" })),
        _ => {
            let mut wrapped = format.optional_section("json_schema")?;
            let schema = required_schema(wrapped.as_mut().unwrap_or(&mut format))?;
            wrapped.map_or(Ok(()), |wrapped| wrapped.finish(&LABELS))?;
            Some(schema)
        }
    };
    format.finish(&LABELS)?;
    Ok(schema)
}
