//! Renders a conversation as a prompt, and works out the format of its answer.

mod answer_format;
mod branches;
mod constraint;
mod conversation;
mod delta_parser;
mod guide;
mod partings;
#[cfg(test)]
mod tests;
mod tokenizer;

use berth_ggml::{CallPolicy, Template, Token};
use berth_protocol::{Chat, RequestError};

use self::answer_format::AnswerFormat;
pub use self::guide::{Branch, Guide};
pub use self::tokenizer::Tokenizer;
use crate::error::invalid;
use crate::wire::Stage;

pub struct ChatPrompt {
    pub tokens: Vec<Token>,
    /// Where a later prompt is likely to part from it. The last is where the answer's turn begins.
    pub partings: Vec<usize>,
}

pub struct Chats<'m> {
    tokenizer: &'m Tokenizer<'m>,
    /// The latest template, with its source unless it is the model's own.
    template: Option<(Option<String>, berth_ggml::Result<Template>)>,
}

impl<'m> Chats<'m> {
    pub fn new(tokenizer: &'m Tokenizer<'m>) -> Self {
        Self {
            tokenizer,
            template: None,
        }
    }

    /// The prompt, and the formats, any one of which an answer keeps to.
    pub fn prepare(
        &mut self,
        chat: &Chat,
        source: Option<&str>,
        enter: &dyn Fn(Stage),
    ) -> Result<(ChatPrompt, Vec<Branch<'m>>), RequestError> {
        let tokenizer = self.tokenizer;
        let (vocab, control) = (tokenizer.model.vocab(), &tokenizer.control);
        enter(Stage::Template);
        let template = self.template(source)?;
        let asked = conversation::conversation(chat, template)?;

        let mut shown = asked.clone();
        let escaper = control.escape(&mut shown);
        // The engine derives nothing from the tools as the model sees them, so they may hold any keyword.
        (shown.calls, shown.schema) = (CallPolicy::None, None);
        let rendered = template.render(&shown).map_err(invalid)?;
        enter(Stage::Tokenizer);
        let tokenize = |text: &str| control.tokenize(vocab, text, |text| escaper.unescape(text));
        let tokens = tokenize(&rendered.prompt)?;
        let count = |text: &str| Some(tokenize(text).ok()?.len());
        let partings = partings::of(&shown, &rendered, tokens.len(), count);
        let prompt = ChatPrompt { tokens, partings };

        if asked.calls == CallPolicy::None && asked.schema.is_none() && !asked.continues {
            let format = AnswerFormat::new(rendered.format, chat, vocab, control)?;
            return Ok((
                prompt,
                vec![Branch {
                    format,
                    grammar: None,
                }],
            ));
        }
        // The answer is held to the true text of a schema or of its own beginning, not the escaped one.
        enter(Stage::Grammar);
        Ok((prompt, branches::of(chat, asked, template, tokenizer)?))
    }

    /// Of the latest template.
    pub fn source(&self) -> Option<Option<String>> {
        self.template.as_ref().map(|(source, _)| source.clone())
    }

    pub fn template(&mut self, source: Option<&str>) -> Result<&Template, RequestError> {
        self.template.take_if(|(held, _)| held.as_deref() != source);
        let parse = || {
            (
                source.map(str::to_owned),
                Template::new(self.tokenizer.model, source),
            )
        };
        let (_, template) = self.template.get_or_insert_with(parse);
        template.as_ref().map_err(|error| {
            RequestError::Invalid(format!(
                "{error}. Set `chat_template` for this model, or send a prompt of your own to \
                 /v1/completions"
            ))
        })
    }
}
