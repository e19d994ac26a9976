//! Validates and tokenises a task.

use berth_ggml::{Token, Vocab};
use berth_protocol::{Chat, Generation, Input, Prompt, RequestDefaults, RequestError, Task};

use super::chat::{Branch, ChatPrompt, Chats, Guide, Tokenizer};
use crate::error::invalid;
use crate::wire::{Answers, ModelFacts, Needs, Stage, Work};

pub struct Preparer<'m> {
    vocab: Vocab<'m>,
    tokenizer: &'m Tokenizer<'m>,
    chats: Chats<'m>,
    longest_token: usize,
}

/// The guide is that of each answer before its first token.
pub type Prepared<'m> = (Work, Option<Guide<'m>>, Needs);

/// One task's way through a preparer.
struct Preparation<'p, 'm> {
    preparer: &'p mut Preparer<'m>,
    model: &'p ModelFacts,
    defaults: &'p RequestDefaults,
    enter: &'p dyn Fn(Stage),
}

impl<'m> Preparer<'m> {
    pub fn new(tokenizer: &'m Tokenizer<'m>) -> Self {
        let vocab = tokenizer.model.vocab();
        let lengths = (0..vocab.size() as Token).map(|token| vocab.bytes(token, true).len());
        Self {
            vocab,
            tokenizer,
            chats: Chats::new(tokenizer),
            longest_token: lengths.max().unwrap_or(0).max(1),
        }
    }

    pub fn keep(&mut self, needs: &Needs) {
        if let Some(source) = &needs.template {
            let _ = self.chats.template(source.as_deref());
        }
        if needs.token_trie {
            let _ = self.tokenizer.token_trie();
        }
    }

    /// `enter` hears of each stage before it begins.
    pub fn prepare(
        &mut self,
        task: Task,
        model: &ModelFacts,
        defaults: &RequestDefaults,
        enter: &dyn Fn(Stage),
    ) -> Result<Prepared<'m>, RequestError> {
        let mut it = Preparation {
            preparer: self,
            model,
            defaults,
            enter,
        };
        let (work, guide) = match task {
            Task::Embed { inputs, dimensions } => (it.embeddings(inputs, dimensions)?, None),
            _ if model.takes_whole_inputs => {
                return Err(RequestError::Invalid(
                    "this model writes no text. Send its inputs to /v1/embeddings".into(),
                ));
            }
            Task::Generate(generation) => it.answers(generation)?,
            Task::Count(chat) => (Work::Count(it.chat(chat)?.0.tokens.len()), None),
        };
        let needs = Needs {
            template: self.chats.source(),
            token_trie: self.tokenizer.has_token_trie(),
        };
        Ok((work, guide, needs))
    }
}

impl<'m> Preparation<'_, 'm> {
    fn answers(
        &mut self,
        mut asked: Generation,
    ) -> Result<(Work, Option<Guide<'m>>), RequestError> {
        let (vocab, context) = (self.preparer.vocab, self.model.context);
        // The same prompt may come again.
        let raw = |tokens: Vec<Token>| {
            let partings = vec![tokens.len().saturating_sub(1)];
            (ChatPrompt { tokens, partings }, vec![Branch::default()])
        };
        let (
            ChatPrompt {
                tokens: prompt,
                partings,
            },
            branches,
        ) = match asked.prompt {
            Prompt::Chat(chat) => {
                self.check_size(
                    "the prompt",
                    chat.messages.iter().map(|it| it.content.len()).sum(),
                )?;
                self.chat(*chat)?
            }
            Prompt::Raw(Input::Text(text)) => {
                self.check_size("the prompt", text.len())?;
                (self.enter)(Stage::Tokenizer);
                let tokens =
                    self.preparer
                        .tokenizer
                        .control
                        .tokenize(vocab, &text, str::to_owned)?;
                raw(self.with_start(tokens))
            }
            Prompt::Raw(Input::Tokens(tokens)) => raw(tokens),
        };
        self.check_known("the prompt", prompt.iter().copied())?;
        self.check_known(
            "`logit_bias`",
            asked.sampling.logit_bias.iter().map(|&(token, _)| token),
        )?;
        if prompt.is_empty() {
            return Err(RequestError::Invalid(
                "the prompt is empty, and this model has no start token to go on from".into(),
            ));
        }
        let room = (context as usize)
            .checked_sub(prompt.len())
            .filter(|&room| room > 0);
        let room = room.ok_or(RequestError::TooLong {
            prompt: prompt.len() as u64,
            context,
        })?;
        asked.sampling.default_to(&self.defaults.sampling);
        let answers = Answers {
            prompt,
            partings,
            choices: asked.choices,
            limit: asked
                .max_tokens
                .map_or(room, |most| room.min(most.max(1) as usize)),
            logprobs: asked.logprobs,
            sampling: asked.sampling,
        };
        Ok((
            Work::Generate(answers),
            Some(Guide::new(vocab, branches, &asked.stop)),
        ))
    }

    fn embeddings(
        &self,
        inputs: Vec<Input>,
        dimensions: Option<u32>,
    ) -> Result<Work, RequestError> {
        let (full, context) = (
            self.model
                .embedding
                .clone()
                .map_err(RequestError::Invalid)?,
            self.model.context,
        );
        let width = dimensions.map_or(full, |count| count as usize);
        if !(1..=full).contains(&width) {
            return Err(RequestError::Invalid(format!(
                "`dimensions` must be from 1 to {full} for this model"
            )));
        }
        (self.enter)(Stage::Tokenizer);
        let tokenized = |(index, input)| {
            let place = format!("input {index}");
            let tokens = match input {
                Input::Text(text) => {
                    // An encoder's tokenizer drops white space, so bytes say nothing of its tokens.
                    if !self.model.takes_whole_inputs {
                        self.check_size(&place, text.len())?;
                    }
                    self.preparer
                        .vocab
                        .tokenize_document(&text)
                        .map_err(invalid)?
                }
                Input::Tokens(tokens) if self.defaults.embed_token_ids => tokens,
                Input::Tokens(_) => {
                    return Err(RequestError::Invalid(format!(
                        "{place} is token ids, which most clients take from OpenAI's tokenizer and which mean other text \
                         to this model. Send text: in LangChain, set `check_embedding_ctx_length=False`. If the ids are \
                         this model's own, set `embed_token_ids = true` for it"
                    )));
                }
            };
            self.check_known(&place, tokens.iter().copied())?;
            match tokens.len() {
                0 => Err(RequestError::Invalid(format!("{place} is empty"))),
                count if count > context as usize => Err(RequestError::InputTooLong {
                    index,
                    tokens: count as u64,
                    context,
                }),
                _ => Ok(tokens),
            }
        };
        let inputs = inputs
            .into_iter()
            .enumerate()
            .map(tokenized)
            .collect::<Result<_, _>>()?;
        Ok(Work::Embed { inputs, width })
    }

    fn chat(&mut self, chat: Chat) -> Result<(ChatPrompt, Vec<Branch<'m>>), RequestError> {
        let source = self.defaults.template.as_deref();
        let (mut prompt, branches) = self.preparer.chats.prepare(&chat, source, self.enter)?;
        let without_start = prompt.tokens.len();
        prompt.tokens = self.with_start(prompt.tokens);
        let added = prompt.tokens.len() - without_start;
        prompt.partings.iter_mut().for_each(|it| *it += added);
        Ok((prompt, branches))
    }

    fn with_start(&self, mut tokens: Vec<Token>) -> Vec<Token> {
        let start = self.preparer.vocab.start();
        tokens.splice(..0, start.filter(|start| tokens.first() != Some(start)));
        tokens
    }

    /// No text of more bytes fits the context, so none is worth tokenising.
    fn check_size(&self, place: &str, bytes: usize) -> Result<(), RequestError> {
        let context = self.model.context;
        if bytes <= context as usize * self.preparer.longest_token {
            return Ok(());
        }
        Err(RequestError::Invalid(format!(
            "{place} has {bytes} bytes, more than the model's context of {context} tokens can hold. Shorten \
             it, or raise `context` for this model"
        )))
    }

    fn check_known(
        &self,
        place: &str,
        mut tokens: impl Iterator<Item = Token>,
    ) -> Result<(), RequestError> {
        let vocab = self.preparer.vocab;
        match tokens.find(|&token| !vocab.contains(token)) {
            Some(token) => Err(RequestError::Invalid(format!(
                "{place} holds token {token}, and the model's tokens run from 0 to {}",
                vocab.size() - 1
            ))),
            None => Ok(()),
        }
    }
}
