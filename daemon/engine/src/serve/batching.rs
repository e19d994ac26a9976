//! Lets up to `parallel` requests share each step, and one context.
//!
//! Nobody knows how long an answer will be, so requests start while there is some room. If the
//! context fills, the newest gives up its place and later starts again where it was. The oldest
//! always goes on, so all finish.

use std::collections::VecDeque;

use berth_ggml::{Batch, Context, Token, Vocab};
use berth_plan::ContextShape;

use super::request::Request;
use crate::protocol::Answer;

/// A request starts only if every running answer could grow by this much.
const HEADROOM: usize = 128;
/// While answers are streaming, prompts get this share of a step, so that those do not stall.
const PROMPT_SHARE: usize = 4;

/// One of the context's sequences. It keeps its tokens after a request, for the next to reuse.
#[derive(Default)]
struct Sequence {
    tokens: Vec<Token>,
    /// The step in which it was last used.
    used_at: u64,
}

pub struct Batcher<'m> {
    context: Context<'m>,
    vocab: Vocab<'m>,
    /// In tokens.
    room: usize,
    sequences: Vec<Sequence>,
    /// Oldest first, each with its sequence.
    running: Vec<(Request, usize)>,
    waiting: VecDeque<Request>,
    steps: u64,
}

pub struct Step {
    pub tokens: usize,
    pub answers: Vec<(u64, Answer)>,
}

impl<'m> Batcher<'m> {
    pub fn new(context: Context<'m>, vocab: Vocab<'m>, shape: ContextShape) -> Self {
        let sequences = (0..shape.parallel).map(|_| Sequence::default()).collect();
        Self {
            context,
            vocab,
            room: shape.context as usize,
            sequences,
            running: Vec::new(),
            waiting: VecDeque::new(),
            steps: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn enqueue(&mut self, request: Request) {
        self.waiting.push_back(request);
    }

    pub fn cancel(&mut self, id: u64) {
        self.running.retain(|(request, _)| request.id != id);
        self.waiting.retain(|request| request.id != id);
    }

    /// Runs one step. There must be a request.
    pub fn step(&mut self, reuse_prefixes: bool) -> berth_ggml::Result<Step> {
        self.steps += 1;
        if !reuse_prefixes {
            self.free_sequences()
                .into_iter()
                .for_each(|sequence| self.truncate(sequence, 0));
        }
        self.admit();
        self.make_room();

        let (batch, outputs) = self.fill_batch();
        let mut step = Step {
            tokens: batch.len(),
            answers: Vec::new(),
        };
        self.context.step(batch)?;
        let mut outputs = outputs.into_iter();
        self.running.retain_mut(|(request, _)| {
            let id = request.id;
            let say = |answer| step.answers.push((id, answer));
            !outputs
                .next()
                .flatten()
                .is_some_and(|index| request.advance(self.context.logits(index), self.vocab, say))
        });
        Ok(step)
    }

    fn free_sequences(&self) -> Vec<usize> {
        (0..self.sequences.len())
            .filter(|free| self.running.iter().all(|(_, taken)| taken != free))
            .collect()
    }

    fn truncate(&mut self, sequence: usize, keep: usize) {
        if keep < self.sequences[sequence].tokens.len() {
            let kept = self.context.truncate(sequence as u32, keep);
            self.sequences[sequence].tokens.truncate(kept);
        }
    }

    fn admit(&mut self) {
        let need = |request: &Request| request.tokens.len() + request.tokens_left().min(HEADROOM);
        while let Some(next) = self.waiting.front() {
            let needed = need(next)
                + self
                    .running
                    .iter()
                    .map(|(request, _)| need(request))
                    .sum::<usize>();
            let Some((sequence, shared)) = self
                .choose_sequence(&next.tokens)
                .filter(|_| needed <= self.room)
            else {
                return;
            };
            let mut request = self.waiting.pop_front().expect("it was just seen");
            // The last token runs again, for its logits.
            self.truncate(sequence, shared.min(request.tokens.len() - 1));
            request
                .cached
                .get_or_insert(self.sequences[sequence].tokens.len());
            self.running.push((request, sequence));
        }
    }

    /// The free sequence that shares the most with `tokens`, and how much. One that would lose
    /// most of what it holds is spared for its own conversation, in favour of the stalest.
    fn choose_sequence(&self, tokens: &[Token]) -> Option<(usize, usize)> {
        let candidates = self.free_sequences().into_iter().map(|sequence| {
            (
                sequence,
                self.sequences[sequence]
                    .tokens
                    .iter()
                    .zip(tokens)
                    .take_while(|(held, wanted)| held == wanted)
                    .count(),
            )
        });
        candidates.max_by_key(|&(sequence, shared)| {
            let Sequence {
                tokens: held,
                used_at,
            } = &self.sequences[sequence];
            let worth_it = 2 * shared >= held.len().min(tokens.len());
            (
                if worth_it { shared } else { 0 },
                std::cmp::Reverse(*used_at),
            )
        })
    }

    /// Drops what free sequences hold, stalest first, and then the newest requests, until every
    /// running request's tokens fit.
    fn make_room(&mut self) {
        loop {
            let mut free = self.free_sequences();
            free.retain(|&sequence| !self.sequences[sequence].tokens.is_empty());
            let held: usize = free
                .iter()
                .map(|&sequence| self.sequences[sequence].tokens.len())
                .sum();
            if held
                + self
                    .running
                    .iter()
                    .map(|(request, _)| request.tokens.len())
                    .sum::<usize>()
                <= self.room
            {
                return;
            }
            match free
                .into_iter()
                .min_by_key(|&sequence| self.sequences[sequence].used_at)
            {
                Some(stalest) => self.truncate(stalest, 0),
                None => self
                    .waiting
                    .push_front(self.running.pop().expect("an empty context has room").0),
            }
        }
    }

    /// The batch, and for each running request where its logits will be, if its prompt is all in.
    fn fill_batch(&mut self) -> (Batch, Vec<Option<usize>>) {
        let unfed = |(request, sequence): &(Request, usize)| {
            request.tokens.len() - self.sequences[*sequence].tokens.len()
        };
        let unfed: Vec<usize> = self.running.iter().map(unfed).collect();
        let (limit, answering) = (
            self.context.batch_limit(),
            unfed.iter().filter(|&&count| count == 1).count(),
        );
        let mut for_prompts = if answering > 0 {
            (limit / PROMPT_SHARE).max(1)
        } else {
            limit
        };
        for_prompts = for_prompts.min(limit.saturating_sub(answering));

        let (mut batch, mut outputs) = (Batch::default(), Vec::new());
        for ((request, index), unfed) in self.running.iter().zip(unfed) {
            let count = if unfed == 1 {
                1
            } else {
                unfed.min(for_prompts)
            }
            .min(limit - batch.len());
            for_prompts -= if unfed == 1 { 0 } else { count };
            let (sequence, mut output) = (&mut self.sequences[*index], None);
            sequence.used_at = self.steps;
            for position in sequence.tokens.len()..sequence.tokens.len() + count {
                let is_last = position + 1 == request.tokens.len();
                output =
                    Some(batch.push(request.tokens[position], *index as u32, position, is_last))
                        .filter(|_| is_last);
                sequence.tokens.push(request.tokens[position]);
            }
            outputs.push(output);
        }
        (batch, outputs)
    }
}
