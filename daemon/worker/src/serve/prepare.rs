//! Validates and tokenises a task, and makes its choices for the runner.

use std::sync::Arc;

use berth_ggml::{Embedder, Model, Sampler, Token, Vocab};
use berth_protocol::{Chat, Generation, Input, Prompt, RequestError, Task, TokenUsage};

use super::chat::{AnswerFormat, Chats, Generator};
use super::choice::{Choice, OutputHandler, Prepared};
use super::control_tokens::ControlTokens;
use super::sampling::Defaults;
use crate::error::invalid;

pub struct Preparer<'m> {
    model: &'m Model,
    vocab: Vocab<'m>,
    chats: Chats<'m>,
    control: ControlTokens,
    context: u32,
    /// No prompt of more bytes fits the context, so none is worth tokenising.
    most_bytes: usize,
    defaults: Defaults,
}

impl<'m> Preparer<'m> {
    pub fn new(model: &'m Model, context: u32) -> Self {
        let vocab = model.vocab();
        let longest_token = (0..vocab.size() as Token)
            .map(|token| vocab.bytes(token, true).len())
            .max()
            .unwrap_or(0);
        // An encoder's table of positions ends where its training did.
        let context = match model.takes_whole_inputs() {
            true => context.min(model.trained_context()),
            false => context,
        };
        Self {
            model,
            vocab,
            chats: Chats::new(model),
            control: ControlTokens::new(vocab.control_tokens()),
            context,
            most_bytes: context as usize * longest_token.max(1),
            defaults: Defaults::of(model),
        }
    }

    pub fn prepare(&mut self, task: Task) -> Result<Prepared<'m>, RequestError> {
        let (prompt_tokens, choices) = match task {
            Task::Embed { inputs, dimensions } => {
                let choices = self.embeddings(inputs, dimensions)?;
                (choices.iter().map(|it| it.prompt.len()).sum(), choices)
            }
            _ if self.model.takes_whole_inputs() => {
                return Err(RequestError::Invalid(
                    "this model writes no text. Send its inputs to /v1/embeddings".into(),
                ));
            }
            Task::Generate(generation) => {
                let choices = self.answers(generation)?;
                (choices.first().map_or(0, |it| it.prompt.len()), choices)
            }
            Task::Count(chat) => (self.chat(chat)?.0.len(), Vec::new()),
        };
        let prompt = prompt_tokens as u32;
        Ok(Prepared {
            usage: TokenUsage {
                prompt,
                ..TokenUsage::default()
            },
            choices: (0..).zip(choices).collect(),
        })
    }

    fn answers(&mut self, mut asked: Generation) -> Result<Vec<Choice<'m>>, RequestError> {
        let prompt = std::mem::replace(&mut asked.prompt, Prompt::Raw(Input::Tokens(Vec::new())));
        let (tokens, formats) = match prompt {
            Prompt::Chat(chat) => {
                self.check_size(
                    "the prompt",
                    chat.messages.iter().map(|it| it.content.len()).sum(),
                )?;
                self.chat(*chat)?
            }
            Prompt::Raw(Input::Text(text)) => {
                self.check_size("the prompt", text.len())?;
                let tokens = self.control.tokenize(self.vocab, &text, str::to_owned)?;
                (self.with_start(tokens), vec![AnswerFormat::default()])
            }
            Prompt::Raw(Input::Tokens(tokens)) => (tokens, vec![AnswerFormat::default()]),
        };
        self.check_known("the prompt", tokens.iter().copied())?;
        self.check_known(
            "`logit_bias`",
            asked.sampling.logit_bias.iter().map(|&(token, _)| token),
        )?;
        if tokens.is_empty() {
            return Err(RequestError::Invalid(
                "the prompt is empty, and this model has no start token to go on from".into(),
            ));
        }
        let room = (self.context as usize)
            .checked_sub(tokens.len())
            .filter(|&room| room > 0);
        let room = room.ok_or(RequestError::TooLong {
            prompt: tokens.len() as u64,
            context: self.context,
        })?;
        let limit = asked
            .max_tokens
            .map_or(room, |most| room.min(most.max(1) as usize));
        let formats: Vec<_> = formats.into_iter().map(Arc::new).collect();
        let answer = |choice| {
            let sampler = Sampler::new(
                self.vocab,
                self.defaults.options(&asked.sampling, choice, limit),
            );
            let generator = Generator::new(self.vocab, &formats, sampler, &asked, limit)?;
            let (prompt, handler) = (tokens.clone(), OutputHandler::Generate(Box::new(generator)));
            Ok(Choice { prompt, handler })
        };
        (0..asked.choices).map(answer).collect()
    }

    fn embeddings(
        &self,
        inputs: Vec<Input>,
        dimensions: Option<u32>,
    ) -> Result<Vec<Choice<'m>>, RequestError> {
        if self.model.embedder() == Embedder::Score {
            return Err(RequestError::Invalid(
                "this model ranks documents, and makes no embeddings".into(),
            ));
        }
        let full = self.model.embedding_width();
        let width = dimensions.map_or(full, |count| count as usize);
        if !(1..=full).contains(&width) {
            return Err(RequestError::Invalid(format!(
                "`dimensions` must be from 1 to {full} for this model"
            )));
        }
        let embedding = |(index, input)| {
            let place = format!("input {index}");
            let tokens = match input {
                Input::Text(text) => {
                    // An encoder's tokenizer drops white space, so bytes say nothing of its tokens.
                    if !self.model.takes_whole_inputs() {
                        self.check_size(&place, text.len())?;
                    }
                    self.vocab.tokenize_document(&text).map_err(invalid)?
                }
                Input::Tokens(tokens) => tokens,
            };
            self.check_known(&place, tokens.iter().copied())?;
            match tokens.len() {
                0 => Err(RequestError::Invalid(format!("{place} is empty"))),
                count if count > self.context as usize => Err(RequestError::InputTooLong {
                    index,
                    tokens: count as u64,
                    context: self.context,
                }),
                _ => Ok(Choice {
                    prompt: tokens,
                    handler: OutputHandler::Embedding(width),
                }),
            }
        };
        inputs.into_iter().enumerate().map(embedding).collect()
    }

    fn chat(&mut self, chat: Chat) -> Result<(Vec<Token>, Vec<AnswerFormat>), RequestError> {
        let (tokens, formats) = self.chats.prepare(chat, &self.control)?;
        Ok((self.with_start(tokens), formats))
    }

    fn with_start(&self, mut tokens: Vec<Token>) -> Vec<Token> {
        if let Some(start) = self
            .vocab
            .start()
            .filter(|start| tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
        tokens
    }

    fn check_size(&self, place: &str, bytes: usize) -> Result<(), RequestError> {
        if bytes <= self.most_bytes {
            return Ok(());
        }
        Err(RequestError::Invalid(format!(
            "{place} has {bytes} bytes, more than the model's context of {} tokens can hold. Shorten \
             it, or raise `context` for this model",
            self.context
        )))
    }

    fn check_known(
        &self,
        place: &str,
        mut tokens: impl Iterator<Item = Token>,
    ) -> Result<(), RequestError> {
        match tokens.find(|&token| !self.vocab.contains(token)) {
            Some(token) => {
                let last = self.vocab.size() - 1;
                Err(RequestError::Invalid(format!(
                    "{place} holds token {token}, and the model's tokens run from 0 to {last}"
                )))
            }
            None => Ok(()),
        }
    }
}
