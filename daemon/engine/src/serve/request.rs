//! One choice of a task, from its prompt to its last token.

use berth_ggml::Token;

use super::chat::Writer;
use crate::protocol::Piece;

pub struct Request<'m> {
    /// The task's.
    pub id: u64,
    pub choice: u32,
    /// The prompt, then the answer so far.
    pub tokens: Vec<Token>,
    /// How much of the prompt was in the cache when it first had a turn.
    pub cached: Option<usize>,
    pub goal: Goal<'m>,
}

pub enum Goal<'m> {
    Answer(Box<Writer<'m>>),
    /// Of this many values.
    Embedding(usize),
}

impl Request<'_> {
    /// How many more tokens the answer may have.
    pub fn tokens_left(&self) -> usize {
        match &self.goal {
            Goal::Answer(writer) => writer.tokens_left(),
            Goal::Embedding(_) => 0,
        }
    }

    pub fn embeds(&self) -> bool {
        matches!(self.goal, Goal::Embedding(_))
    }

    /// Takes the logits after its last token, or its embedding.
    pub fn advance(&mut self, output: &[f32]) -> Result<Vec<Piece>, &'static str> {
        match &mut self.goal {
            Goal::Answer(writer) => writer.write(output, &mut self.tokens),
            Goal::Embedding(width) => Ok(vec![Piece::Embedding(of_length_one(&output[..*width])?)]),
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
