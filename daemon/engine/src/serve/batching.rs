//! Lets up to `parallel` requests share each step, and one context.
//!
//! Nobody knows how long an answer will be, so requests start while there is some room. If the
//! context fills, the newest gives up its place and later starts again where it was. The oldest
//! always goes on, so all finish.

use std::collections::VecDeque;

use berth_ggml::{Batch, Context, Token};
use berth_plan::ContextShape;

use super::intake::Prepared;
use super::request::Request;
use super::tasks::Tasks;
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
    /// The model takes each input in one step, and keeps nothing of it.
    whole_inputs: bool,
    /// In tokens.
    room: usize,
    sequences: Vec<Sequence>,
    /// Oldest first, each with its sequence.
    running: Vec<(Request<'m>, usize)>,
    waiting: VecDeque<Request<'m>>,
    tasks: Tasks,
    steps: u64,
}

pub struct Step {
    pub tokens: usize,
    pub answers: Vec<(u64, Answer)>,
}

impl<'m> Batcher<'m> {
    pub fn new(context: Context<'m>, shape: ContextShape, whole_inputs: bool) -> Self {
        let sequences = (0..shape.parallel).map(|_| Sequence::default()).collect();
        Self {
            context,
            whole_inputs,
            room: shape.context as usize,
            sequences,
            running: Vec::new(),
            waiting: VecDeque::new(),
            tasks: Tasks::default(),
            steps: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn enqueue(&mut self, id: u64, task: Prepared<'m>) {
        self.tasks.open(id, task.requests.len(), task.prompt_tokens);
        self.waiting.extend(task.requests);
    }

    pub fn cancel(&mut self, id: u64) {
        self.tasks.close(id);
        self.drop_closed();
    }

    /// Runs one step. There must be a request. `begins` hears first of those that are new in it.
    pub fn step(&mut self, reuse_prefixes: bool, begins: impl Fn(u64)) -> berth_ggml::Result<Step> {
        self.steps += 1;
        if !reuse_prefixes || self.whole_inputs {
            self.free_sequences()
                .into_iter()
                .for_each(|sequence| self.truncate(sequence, 0));
        }
        self.admit(begins);
        self.make_room();

        let (shares, embeds) = self.shares();
        let (batch, outputs) = self.fill_batch(&shares);
        let tokens = batch.len();
        if embeds {
            self.context.embed(batch)?;
        } else {
            self.context.step(batch)?;
        }
        let mut outputs = outputs.into_iter();
        self.running.retain_mut(|(request, sequence)| {
            let Some(index) = outputs.next().flatten() else {
                return true;
            };
            let output = match embeds {
                true => self.context.embedding(*sequence as u32, index),
                false => self.context.logits(index),
            };
            let output = output
                .ok_or("the model gave no output; it may not be made for this kind of request");
            let outcome = output.and_then(|output| request.advance(output));
            !self.tasks.hear(request, outcome)
        });
        let answers = self.tasks.take_answers();
        if answers
            .iter()
            .any(|(_, answer)| matches!(answer, Answer::Failed(_)))
        {
            self.drop_closed();
        }
        Ok(Step { tokens, answers })
    }

    fn drop_closed(&mut self) {
        self.running
            .retain(|(request, _)| self.tasks.is_open(request.id));
        self.waiting
            .retain(|request| self.tasks.is_open(request.id));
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

    fn admit(&mut self, begins: impl Fn(u64)) {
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
            if request.cached.is_none() {
                request.cached = Some(self.sequences[sequence].tokens.len());
                begins(request.id);
            }
            // A task's other choices go to the back, so that thousands of inputs hold nobody up.
            let siblings = self.waiting.iter().take_while(|next| next.id == request.id);
            self.waiting.rotate_left(siblings.count());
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

    /// How many tokens each running request has in the next step, and whether it makes embeddings.
    fn shares(&self) -> (Vec<usize>, bool) {
        let unfed = self.running.iter().map(|(request, sequence)| {
            (
                request.tokens.len() - self.sequences[*sequence].tokens.len(),
                request.embeds(),
            )
        });
        if self.whole_inputs {
            return (unfed.map(|(count, _)| count).collect(), true);
        }
        // Each token of such a step takes room for logits, so an input's last token goes alone.
        if unfed.clone().any(|state| state == (1, true)) {
            return (
                unfed.map(|state| usize::from(state == (1, true))).collect(),
                true,
            );
        }
        let mut room = self.context.batch_limit();
        let answering = unfed.clone().filter(|&(count, _)| count == 1).count();
        let mut for_prompts = match answering {
            0 => room,
            _ => (room / PROMPT_SHARE)
                .max(1)
                .min(room.saturating_sub(answering)),
        };
        let shares = unfed.map(|(count, embeds)| {
            let mut share = 1;
            if count > 1 {
                share = (count - usize::from(embeds)).min(for_prompts);
                for_prompts -= share;
            }
            share = share.min(room);
            room -= share;
            share
        });
        (shares.collect(), false)
    }

    /// The batch, and for each running request where its output will be, if its prompt is all in.
    fn fill_batch(&mut self, shares: &[usize]) -> (Batch, Vec<Option<usize>>) {
        let (mut batch, mut outputs) = (Batch::default(), Vec::new());
        for ((request, index), share) in self.running.iter().zip(shares) {
            let (sequence, mut output) = (&mut self.sequences[*index], None);
            sequence.used_at = self.steps;
            for position in sequence.tokens.len()..sequence.tokens.len() + share {
                let (token, is_last) = (
                    request.tokens[position],
                    position + 1 == request.tokens.len(),
                );
                let place =
                    batch.push(token, *index as u32, position, is_last || self.whole_inputs);
                output = is_last.then_some(place);
                sequence.tokens.push(token);
            }
            outputs.push(output);
        }
        (batch, outputs)
    }
}
