//! Lets up to `parallel` requests share each step, and one context.
//!
//! Nobody knows how long an answer will be, so requests start while there is some room. If the
//! context fills, the newest is preempted, and later reads its tokens again. The oldest always goes
//! on, so all finish.

use std::collections::VecDeque;

use berth_plan::ContextShape;

use crate::prefix_cache::PrefixCache;
use crate::{Memory, Output, RequestId, SequenceInput, Step, StepKind, Tenant, Token};

/// A request starts only if every running answer could grow by this much.
const HEADROOM: usize = 128;
/// While answers are streaming, prompts get this share of a step, so that those do not stall.
const PROMPT_SHARE: usize = 4;

#[derive(Clone, Debug)]
pub struct Request {
    pub id: RequestId,
    pub tenant: Tenant,
    /// The prompt, which is not empty, and then the answer so far.
    pub tokens: Vec<Token>,
    /// How many more there may be. With those, they fit the context.
    pub tokens_left: usize,
    pub output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Queued,
    Prefill,
    /// Only the token that it has just generated has yet to run.
    Decode,
    /// It has had its output, and is left out of steps until it has made a token of that.
    Sampling,
    Preempted,
}

#[derive(Debug)]
struct RunningRequest {
    request: Request,
    phase: Phase,
    sequence: u32,
}

#[derive(Debug)]
pub struct Scheduler {
    shape: ContextShape,
    /// The model takes each input in one step, and keeps nothing of it.
    whole_inputs: bool,
    cache: PrefixCache,
    /// Oldest first.
    running: Vec<RunningRequest>,
    waiting: VecDeque<(Request, Phase)>,
    last_output: Output,
}

impl Scheduler {
    pub fn new(shape: ContextShape, whole_inputs: bool) -> Self {
        Self {
            shape,
            whole_inputs,
            cache: PrefixCache::new(shape.parallel),
            running: Vec::new(),
            waiting: VecDeque::new(),
            last_output: Output::Logits,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn enqueue(&mut self, request: Request) {
        self.waiting.push_back((request, Phase::Queued));
    }

    /// Takes the token that a request has made of its output. Other steps may have run since, and
    /// one that was preempted meanwhile may have had the same output again.
    pub fn advance(&mut self, id: RequestId, token: Token) {
        let running = self
            .running
            .iter_mut()
            .map(|it| (&mut it.request, &mut it.phase));
        let waiting = self
            .waiting
            .iter_mut()
            .map(|(request, phase)| (request, phase));
        if let Some((request, phase)) = running.chain(waiting).find(|(request, _)| request.id == id)
        {
            request.tokens.push(token);
            request.tokens_left -= 1;
            if *phase == Phase::Sampling {
                *phase = Phase::Decode;
            }
        }
    }

    pub fn finish(&mut self, id: RequestId) {
        self.release(|other| other == id);
    }

    pub fn cancel(&mut self, task: u64) {
        self.release(|other| other.task == task);
    }

    /// The next step, which counts as run from here on. There must be a request.
    pub fn plan(&mut self, memory: &mut impl Memory, reuse_prefixes: bool) -> Step {
        while (!reuse_prefixes || self.whole_inputs) && self.cache.evict(memory) {}
        let begun = self.admit(memory);
        self.make_room(memory);

        let (output, counts) = self.divide_batch();
        self.last_output = output;
        let (mut kind, mut inputs) = (StepKind::Decode, Vec::new());
        for (running, count) in self.running.iter_mut().zip(counts).filter(|it| it.1 > 0) {
            let RunningRequest {
                request,
                sequence,
                phase,
            } = running;
            let position = self.cache.len(*sequence);
            let tokens = request.tokens[position..][..count].to_vec();
            self.cache.extend(*sequence, &tokens);
            if *phase != Phase::Decode {
                kind = StepKind::Prefill;
            }
            let is_read = position + count == request.tokens.len();
            if is_read {
                *phase = Phase::Sampling;
            }
            inputs.push(SequenceInput {
                request: request.id,
                sequence: *sequence,
                position,
                tokens,
                outputs: match self.whole_inputs {
                    true => count,
                    false => usize::from(is_read),
                },
            });
        }
        Step {
            kind,
            output,
            inputs,
            begun,
        }
    }

    fn release(&mut self, is_over: impl Fn(RequestId) -> bool) {
        self.waiting.retain(|(request, _)| !is_over(request.id));
        for running in self.running.extract_if(.., |it| is_over(it.request.id)) {
            self.cache.release(running.sequence);
        }
    }

    fn admit(&mut self, memory: &mut impl Memory) -> Vec<(RequestId, usize)> {
        let need = |request: &Request| request.tokens.len() + request.tokens_left.min(HEADROOM);
        let mut needed: usize = self.running.iter().map(|it| need(&it.request)).sum();
        let mut begun = Vec::new();
        while let Some((next, _)) = self.waiting.front()
            && needed + need(next) <= self.shape.context as usize
            && let Some(sequence) = self.cache.take(&next.tokens, next.tenant, memory)
            && let Some((request, phase)) = self.waiting.pop_front()
        {
            needed += need(&request);
            if phase == Phase::Queued {
                begun.push((request.id, self.cache.len(sequence)));
            }
            // A task's other choices go to the back, so that thousands of inputs hold nobody up.
            let is_sibling = |(next, _): &&(Request, _)| next.id.task == request.id.task;
            let siblings = self.waiting.iter().take_while(is_sibling).count();
            self.waiting.rotate_left(siblings);
            let phase = Phase::Prefill;
            self.running.push(RunningRequest {
                request,
                phase,
                sequence,
            });
        }
        begun
    }

    /// Evicts cached prefixes, and then preempts the newest requests, until the others fit.
    fn make_room(&mut self, memory: &mut impl Memory) {
        let length = |running: &RunningRequest| running.request.tokens.len();
        let room = self.shape.context as usize;
        while self.cache.cached() + self.running.iter().map(length).sum::<usize>() > room {
            if !self.cache.evict(memory) {
                let newest = self.running.pop().expect("an empty context has room");
                self.cache.release(newest.sequence);
                self.waiting.push_front((newest.request, Phase::Preempted));
            }
        }
    }

    /// What the next step makes, and how many tokens each running request has in it.
    fn divide_batch(&self) -> (Output, Vec<usize>) {
        let unread = |it: &RunningRequest| it.request.tokens.len() - self.cache.len(it.sequence);
        if self.whole_inputs {
            return (Output::Embedding, self.running.iter().map(unread).collect());
        }
        // Each token of a step that embeds takes room for logits, so an input's last token goes in
        // a step with only others like it. Such steps take turns with the rest.
        let held_back = |it: &RunningRequest| usize::from(it.request.output == Output::Embedding);
        let is_ready = |it: &&RunningRequest| it.phase != Phase::Sampling;
        let embeds = |it: &RunningRequest| is_ready(&it) && unread(it) == held_back(it);
        let embeds_now = self.running.iter().any(embeds)
            && (self.last_output == Output::Logits
                || self.running.iter().filter(is_ready).all(embeds));
        let decoding = self
            .running
            .iter()
            .filter(|it| matches!(it.phase, Phase::Decode | Phase::Sampling));
        let decoding = decoding.count();
        let mut room = match decoding {
            0 => self.shape.longest_step(),
            _ => self.shape.batch,
        } as usize;
        let mut for_prompts = match decoding {
            0 => room,
            count => (room / PROMPT_SHARE).max(1).min(room.saturating_sub(count)),
        };
        let counts = self.running.iter().map(|running| {
            let count = room.min(match running.phase {
                _ if embeds_now => usize::from(embeds(running)),
                Phase::Decode => 1,
                Phase::Sampling => 0,
                _ => {
                    let count = (unread(running) - held_back(running)).min(for_prompts);
                    for_prompts -= count;
                    count
                }
            });
            room -= count;
            count
        });
        let output = if embeds_now {
            Output::Embedding
        } else {
            Output::Logits
        };
        (output, counts.collect())
    }
}
