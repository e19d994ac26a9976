//! Renders a conversation as a prompt, and works out the format of its answer.

mod answer_format;
mod constraint;
mod delta_parser;
mod generator;
mod schema;
#[cfg(test)]
mod scripted;
#[cfg(test)]
mod tests;

use berth_ggml::{CallPolicy, ChatFormat, Conversation, Model, Template, Token, Trigger};
use berth_protocol::{Chat, Message, RequestError, Role, Tool, ToolChoice};
use serde_json::{Value, json};

pub use self::answer_format::AnswerFormat;
use self::answer_format::has_single_call;
pub use self::generator::Generator;
use super::control_tokens::ControlTokens;
use crate::error::invalid;

pub struct Chats<'m> {
    model: &'m Model,
    /// The latest template, with its source unless it is the model's own.
    template: Option<(Option<String>, berth_ggml::Result<Template>)>,
}

impl<'m> Chats<'m> {
    pub fn new(model: &'m Model) -> Self {
        Self {
            model,
            template: None,
        }
    }

    /// The prompt, and the formats, any one of which an answer keeps to.
    pub fn prepare(
        &mut self,
        chat: Chat,
        control: &ControlTokens,
    ) -> Result<(Vec<Token>, Vec<AnswerFormat>), RequestError> {
        let vocab = self.model.vocab();
        let template = self.template(chat.template.as_deref())?;
        let asked = conversation(&chat, template)?;

        let mut shown = asked.clone();
        let escaper = control.escape(&mut shown);
        // No grammar is built from the tools as the model sees them, so they may hold any keyword.
        shown.calls = CallPolicy::None;
        let rendered = template.render(&shown).map_err(invalid)?;
        let tokens = control.tokenize(vocab, &rendered.prompt, |text| escaper.unescape(text))?;

        if asked.calls == CallPolicy::None && asked.schema.is_none() && !asked.continues {
            return Ok((
                tokens,
                vec![AnswerFormat::new(rendered.format, &chat, vocab, control)?],
            ));
        }
        // The answer is held to the true text of a schema or of its own beginning, not the escaped one.
        let formats = branches(Conversation {
            tools: callable(&chat)?,
            ..asked
        })
        .into_iter()
        .map(|branch| {
            Ok(AnswerFormat {
                call_openings: call_openings(template, &branch)?,
                ..AnswerFormat::new(enforced_format(template, &branch)?, &chat, vocab, control)?
            })
        });
        Ok((tokens, formats.collect::<Result<_, RequestError>>()?))
    }

    fn template(&mut self, source: Option<&str>) -> Result<&Template, RequestError> {
        self.template.take_if(|(held, _)| held.as_deref() != source);
        let parse = || (source.map(str::to_owned), Template::new(self.model, source));
        let (_, template) = self.template.get_or_insert_with(parse);
        template.as_ref().map_err(|error| {
            RequestError::Invalid(format!(
                "{error}. Set `chat_template` for this model, or send a prompt of your own to \
                 /v1/completions"
            ))
        })
    }
}

/// The conversation as the model is to see it.
fn conversation(chat: &Chat, template: &Template) -> Result<Conversation, RequestError> {
    let refuse = |problem: &str| Err(RequestError::Invalid(problem.into()));
    let calls = match chat.tool_choice {
        ToolChoice::None => CallPolicy::None,
        ToolChoice::Auto if chat.tools.is_empty() => CallPolicy::None,
        ToolChoice::Auto => CallPolicy::Auto,
        ToolChoice::Required | ToolChoice::Named(_) => CallPolicy::Required,
    };
    let is_about_tools =
        |message: &Message| message.role == Role::Tool || !message.tool_calls.is_empty();
    if (calls != CallPolicy::None || chat.messages.iter().any(is_about_tools))
        && !template.has_tools()
    {
        return refuse(
            "the model's chat template has no tools. Leave out `tools` and their messages, or set \
             `chat_template` for this model to one that has them",
        );
    }
    // An answer that has to be a call has no text for a schema to hold.
    let schema = chat
        .schema
        .as_ref()
        .filter(|_| calls != CallPolicy::Required);
    let schema = schema.map(|schema| schema::enforce(schema, "the response's schema", "answer"));

    let mut variables = chat.variables.clone();
    if let Some(effort) = &chat.reasoning.effort {
        variables.insert("reasoning_effort".into(), effort.as_str().into());
    }
    // These would put text into the prompt behind the back of the request's own fields.
    if let Some(name) = ["messages", "tools"]
        .iter()
        .find(|&&name| variables.contains_key(name))
    {
        return refuse(&format!(
            "`chat_template_kwargs` cannot set `{name}`. Use the request's own field"
        ));
    }
    let thinks = variables.remove("enable_thinking") != Some(json!(false));
    // A model that is shown no tools calls none.
    let tools = chat.tools.iter().filter(|_| calls != CallPolicy::None);
    Ok(Conversation {
        messages: chat.messages.iter().map(message).collect(),
        continues: chat.continues,
        tools: tools
            .map(|tool| function(tool, tool.parameters.clone()))
            .collect(),
        calls,
        several_calls: !has_single_call(chat),
        schema: schema.transpose()?,
        reasons: thinks && chat.reasoning.budget != Some(0),
        variables,
    })
}

fn message(message: &Message) -> Value {
    let calls = message.tool_calls.iter().map(|call| {
        json!({ "type": "function", "id": call.id, "function": { "name": call.name, "arguments": call.arguments } })
    });
    json!({
        "role": message.role,
        "content": message.content,
        "name": message.name.as_deref().unwrap_or(""),
        "reasoning_content": message.reasoning,
        "tool_calls": calls.collect::<Value>(),
        "tool_call_id": message.tool_call_id.as_deref().unwrap_or(""),
    })
}

fn function(tool: &Tool, parameters: Value) -> Value {
    json!({ "type": "function", "function": { "name": tool.name, "description": tool.description, "parameters": parameters } })
}

/// The tools that the answer may call, each with as much of its schema as a grammar can hold.
fn callable(chat: &Chat) -> Result<Vec<Value>, RequestError> {
    let may_call = |tool: &&Tool| match &chat.tool_choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name == *name,
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    let tools = chat.tools.iter().filter(may_call).enumerate();
    let tools = tools.map(|(index, tool)| Ok(function(tool, schema::of_tool(tool, index)?)));
    tools.collect()
}

/// Given both tools and a schema, the engine forgets the tools. So each gets a grammar of its own.
fn branches(asked: Conversation) -> Vec<Conversation> {
    if asked.calls != CallPolicy::Auto || asked.schema.is_none() {
        return vec![asked];
    }
    let calling = Conversation {
        calls: CallPolicy::Required,
        schema: None,
        ..asked.clone()
    };
    let answering = Conversation {
        calls: CallPolicy::None,
        tools: Vec::new(),
        ..asked
    };
    vec![calling, answering]
}

fn enforced_format(
    template: &Template,
    enforced: &Conversation,
) -> Result<ChatFormat, RequestError> {
    let format = template.render(enforced).map_err(invalid)?.format;
    let unbound = |what| {
        Err(RequestError::Invalid(format!(
            "the model's chat template gives no way to hold an answer to {what}. Leave that out, or \
             set another `chat_template` for this model"
        )))
    };
    match enforced.calls {
        _ if format.binds_whole_answer() => Ok(format),
        CallPolicy::Required => unbound("`tool_choice`"),
        _ if enforced.schema.is_some() => unbound("the schema of `response_format`"),
        _ => Ok(format),
    }
}

/// The grammar for a required call lets any text come first, with which a model that would rather
/// not call fills its whole answer. What begins a call is told only where calls are optional.
fn call_openings(
    template: &Template,
    enforced: &Conversation,
) -> Result<Vec<String>, RequestError> {
    if enforced.calls != CallPolicy::Required || enforced.continues {
        return Ok(Vec::new());
    }
    let optional = Conversation {
        calls: CallPolicy::Auto,
        ..enforced.clone()
    };
    let triggers = template.render(&optional).map_err(invalid)?.format.triggers;
    if triggers.is_empty() {
        // A call is then bare JSON.
        return Ok(vec!["{".into()]);
    }
    let words = triggers.into_iter().map(|trigger| match trigger {
        Trigger::Word(word) => Some(word.trim_ascii_start().to_owned()),
        Trigger::Pattern(_) => None,
    });
    Ok(words.collect::<Option<_>>().unwrap_or_default())
}
