//! A prepared task, as the runner holds it until its last choice has ended.

use std::collections::BTreeMap;
use std::mem;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use berth_ggml::Token;
use berth_protocol::{Tenant, TokenUsage};
use berth_scheduler::{Output, Request, RequestId};

use super::sampling::Picker;
use crate::wire::{Answers, Next};

pub struct Task {
    tenant: Tenant,
    /// Of its prompt.
    pub usage: TokenUsage,
    /// Shared with the request's thread, which reports a generation's usage.
    pub cached: Arc<AtomicU32>,
    pub kind: Kind,
    /// Those that the scheduler has, or whose end the sandbox has yet to confirm.
    pub choices: BTreeMap<u32, Choice>,
    started: u32,
}

pub enum Kind {
    Generate(Generation),
    Embed {
        inputs: Vec<Vec<Token>>,
        width: usize,
    },
}

pub struct Generation {
    pub answers: Box<Answers>,
    pub first: Next,
    pub sandbox: Arc<UnixStream>,
}

/// A token is sampled once both `next` and `logits` are there.
#[derive(Default)]
pub struct Choice {
    pub picker: Option<Picker>,
    pub next: Option<Next>,
    pub logits: Option<Logits>,
}

pub enum Logits {
    /// At this index of the last step.
    InContext(usize),
    Copied(Vec<f32>),
}

impl Task {
    pub fn new(tenant: Tenant, usage: TokenUsage, cached: Arc<AtomicU32>, kind: Kind) -> Self {
        Self {
            tenant,
            usage,
            cached,
            kind,
            choices: BTreeMap::new(),
            started: 0,
        }
    }

    /// Choices are started only as others end, since each takes a copy of the prompt and a sampler.
    pub fn start_choice(&mut self, task: u64) -> Option<Request> {
        let (choice, mut state, mut partings) = (self.started, Choice::default(), Vec::new());
        let (tokens, tokens_left, output) = match &mut self.kind {
            Kind::Embed { inputs, .. } => (
                mem::take(inputs.get_mut(choice as usize)?),
                0,
                Output::Embedding,
            ),
            Kind::Generate(Generation { answers, .. }) if choice == answers.choices => return None,
            Kind::Generate(Generation { answers, first, .. }) => {
                state.next = Some(first.clone());
                partings.clone_from(&answers.partings);
                (answers.prompt.clone(), answers.limit, Output::Logits)
            }
        };
        self.started += 1;
        self.choices.insert(choice, state);
        Some(Request {
            id: RequestId { task, choice },
            tenant: self.tenant,
            tokens,
            tokens_left,
            output,
            partings,
        })
    }
}

pub fn of_length_one(values: &[f32]) -> Result<Vec<f32>, &'static str> {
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
