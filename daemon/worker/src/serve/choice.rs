//! A task's choices, and what each makes of the model's outputs.

use std::collections::BTreeMap;

use berth_ggml::{Context, Token};
use berth_protocol::{Delta, TokenUsage};

use super::chat::Generator;

/// A task that is valid and fits.
pub struct Prepared<'m> {
    /// Of the prompt, and of the choices that have ended.
    pub usage: TokenUsage,
    /// Those that have not, by their index.
    pub choices: BTreeMap<u32, Choice<'m>>,
}

pub struct Choice<'m> {
    pub prompt: Vec<Token>,
    pub handler: OutputHandler<'m>,
}

pub enum OutputHandler<'m> {
    Generate(Box<Generator<'m>>),
    /// Of this many values.
    Embedding(usize),
}

impl Prepared<'_> {
    /// Gives the task's usage if that was its last choice.
    pub fn end(&mut self, choice: u32) -> Option<TokenUsage> {
        if let OutputHandler::Generate(generator) = self.choices.remove(&choice)?.handler {
            self.usage.completion += generator.written() as u32;
            self.usage.reasoning += generator.reasoning_tokens();
        }
        self.choices.is_empty().then_some(self.usage)
    }
}

impl OutputHandler<'_> {
    /// Takes the output at `index` of the last step. Gives the next token, if any, and its deltas.
    pub fn advance(
        &mut self,
        context: &Context,
        sequence: u32,
        index: usize,
    ) -> Result<(Option<Token>, Vec<Delta>), &'static str> {
        let none = "the model gave no output; it may not be made for this kind of request";
        match self {
            Self::Generate(generator) => generator.next_token(context.logits(index).ok_or(none)?),
            Self::Embedding(width) => {
                let values = &context.embedding(sequence, index).ok_or(none)?[..*width];
                Ok((None, vec![Delta::Embedding(of_length_one(values)?)]))
            }
        }
    }
}

fn of_length_one(values: &[f32]) -> Result<Vec<f32>, &'static str> {
    let length = values
        .iter()
        .map(|&value| f64::from(value).powi(2))
        .sum::<f64>()
        .sqrt();
    if !length.is_normal() {
        return Err("the model gave no usable embedding; its file may be damaged");
    }
    Ok(values
        .iter()
        .map(|&value| (f64::from(value) / length) as f32)
        .collect())
}
