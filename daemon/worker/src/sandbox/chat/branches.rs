//! The parser and the grammar for an answer with tools, a schema or a given beginning.

use berth_ggml::{CallPolicy, ChatFormat, Conversation, Template, Trigger};
use berth_grammar::{Detail, Grammar, Outline, Peg, Rules, Schema, Start};
use berth_protocol::{Chat, RequestError, Tool, ToolChoice};
use serde_json::json;

use super::answer_format::AnswerFormat;
use super::conversation::function;
use super::guide::Branch;
use super::tokenizer::Tokenizer;
use crate::error::invalid;

pub fn of<'m>(
    chat: &Chat,
    asked: Conversation,
    template: &Template,
    tokenizer: &'m Tokenizer,
) -> Result<Vec<Branch<'m>>, RequestError> {
    let may_call = |tool: &&Tool| match &chat.tool_choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name == *name,
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    let tools = chat.tools.iter().filter(may_call);
    let tools = tools.map(|it| {
        Ok((
            it.name.clone(),
            Schema::of_tool(&it.name, &it.parameters, it.strict)?,
        ))
    });
    let tools: Vec<_> = tools
        .collect::<Result<_, _>>()
        .map_err(RequestError::Invalid)?;
    let answer = asked
        .schema
        .as_ref()
        .map(Schema::of_answer)
        .transpose()
        .map_err(RequestError::Invalid)?;

    let branch = |calls, tools: &[(String, Schema)], answer: Option<&Schema>| {
        let schema = answer.map(|_| json!({ "type": "object" }));
        let (syntax, peg) = syntax(
            template,
            Conversation {
                calls,
                schema,
                ..asked.clone()
            },
            tools,
        )?;
        let requires_call = calls == CallPolicy::Required;
        let unbound = |what| {
            RequestError::Invalid(format!(
                "the model's chat template gives no way to hold an answer to {what}. Leave that out, or \
                 set another `chat_template` for this model"
            ))
        };
        let start = match calls {
            _ if syntax.binds_whole_answer() => Some(Start::Answer(&syntax.opening)),
            CallPolicy::Required => return Err(unbound("`tool_choice`")),
            _ if answer.is_some() => return Err(unbound("the schema of `response_format`")),
            _ if syntax.has_grammar => Some(triggers(&syntax)),
            _ => peg.has_calls().then_some(Start::Brace),
        };
        let rules = Rules {
            format: &peg,
            tools,
            answer,
            forbids_text: requires_call && !chat.continues,
        };
        let grammar = start.map(|start| {
            Grammar::new(tokenizer.token_trie()?, rules, start).map_err(RequestError::Invalid)
        });
        let grammar = grammar.transpose()?;
        let format = AnswerFormat {
            requires_call,
            ..AnswerFormat::new(syntax, chat, tokenizer.model.vocab(), &tokenizer.control)?
        };
        Ok(Branch { format, grammar })
    };
    match (asked.calls, &answer) {
        // Given both tools and a schema, the engine forgets the tools. So each gets a format of its own.
        (CallPolicy::Auto, Some(answer)) => Ok(vec![
            branch(CallPolicy::Required, &tools, None)?,
            branch(CallPolicy::None, &[], Some(answer))?,
        ]),
        (calls, answer) => Ok(vec![branch(calls, &tools, answer.as_ref())?]),
    }
}

/// Shows the engine as little of the tools as its parser needs.
fn syntax(
    template: &Template,
    mut asked: Conversation,
    tools: &[(String, Schema)],
) -> Result<(ChatFormat, Peg), RequestError> {
    let mut derive = |detail| {
        let outline = Outline::new(tools, detail);
        asked.tools = outline
            .tools
            .iter()
            .map(|(name, parameters)| function(name, "", parameters))
            .collect();
        let mut syntax = template.render(&asked).map_err(invalid)?.format;
        let peg = outline
            .parser(&syntax.parser)
            .map_err(RequestError::Failed)?;
        syntax.parser = peg.save();
        for trigger in &mut syntax.triggers {
            if let Trigger::Word(word) = trigger {
                *word = outline.reveal(word);
            }
        }
        Ok((syntax, peg))
    };
    match derive(Detail::Names)? {
        (syntax, peg) if tools.is_empty() || peg.takes_arguments_whole() => Ok((syntax, peg)),
        (syntax, _) if syntax.tags_members => derive(Detail::Members),
        _ => derive(Detail::Arguments),
    }
}

fn triggers(syntax: &ChatFormat) -> Start<'static> {
    let (mut words, mut patterns) = (Vec::new(), Vec::new());
    for trigger in syntax.triggers.iter().cloned() {
        match trigger {
            Trigger::Word(word) => words.push(word),
            Trigger::Pattern(pattern) => patterns.push(pattern),
        }
    }
    Start::Trigger { words, patterns }
}
