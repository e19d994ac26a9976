//! Lets up to `parallel` requests share each step, and one context.
//!
//! Nobody knows how long an answer will be, so requests start while there is some room. If the
//! context fills, the newest is preempted, and later reads its tokens again. The oldest always goes
//! on, so all finish.

use std::collections::{BTreeSet, VecDeque};

use berth_plan::ContextShape;

use crate::prefix_cache::PrefixCache;
use crate::sequence::common_prefix;
use crate::{Memory, Output, RequestId, SequenceInput, Step, StepKind, Tenant, Token};

/// A request starts only if every running answer could grow by this much.
const HEADROOM: usize = 128;
/// While answers are streaming, prompts get this share of a step, so that those do not stall.
const PROMPT_SHARE: usize = 4;
/// Fewer tokens are quicker to read again than to wait for, or to end a step for.
const WORTH_A_STEP: usize = 32;

#[derive(Clone, Debug)]
pub struct Request {
    pub id: RequestId,
    pub tenant: Tenant,
    /// The prompt, which is not empty, and then the answer so far.
    pub tokens: Vec<Token>,
    /// How many more there may be. With those, they fit the context.
    pub tokens_left: usize,
    pub output: Output,
    /// Positions in the prompt at which a later one is likely to part from it, in rising order. The
    /// last is where the answer's turn begins.
    pub partings: Vec<usize>,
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
    /// The positions ahead at which a step ends, for a checkpoint.
    stops: BTreeSet<usize>,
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
    pub fn new(shape: ContextShape, whole_inputs: bool, checkpoint_bytes: u64) -> Self {
        Self {
            shape,
            whole_inputs,
            cache: PrefixCache::new(shape.sequences, checkpoint_bytes),
            running: Vec::new(),
            waiting: VecDeque::new(),
            last_output: Output::Logits,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    #[cfg(test)]
    pub(crate) fn checkpoint_bytes(&self) -> usize {
        self.cache.checkpoint_bytes()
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
        let reuses = reuse_prefixes && !self.whole_inputs;
        while !reuses && self.cache.evict(memory) {}
        for running in &mut self.running {
            if running.stops.remove(&self.cache.len(running.sequence)) {
                self.cache.checkpoint(running.sequence, memory);
            }
        }
        let begun = self.admit(memory, reuses);
        self.make_room(memory);

        let (output, counts) = self.divide_batch();
        self.last_output = output;
        let (mut kind, mut inputs) = (StepKind::Decode, Vec::new());
        for (running, count) in self.running.iter_mut().zip(counts).filter(|it| it.1 > 0) {
            let RunningRequest {
                request,
                sequence,
                phase,
                ..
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

    fn admit(&mut self, memory: &mut impl Memory, reuses: bool) -> Vec<(RequestId, usize)> {
        let (mut begun, mut index) = (Vec::new(), 0);
        while self.running.len() < self.shape.parallel as usize
            && let Some((next, _)) = self.waiting.get(index)
        {
            let offer = reuses.then(|| self.cache.offer(&next.tokens, next.tenant, memory));
            let offer = offer.unwrap_or_default();
            if reuses && let Some((leader, common)) = self.leader(next, offer.keep, memory) {
                let stop = Some(common).filter(|_| memory.takes_checkpoints());
                self.running[leader].stops.extend(stop);
                index += 1;
                continue;
            }
            let need = |request: &Request| request.tokens.len() + request.tokens_left.min(HEADROOM);
            let more = |it: &RunningRequest| need(&it.request) - self.cache.len(it.sequence);
            let needed =
                self.cache.held_by_running() + self.running.iter().map(more).sum::<usize>();
            let shared = if offer.is_running { offer.keep } else { 0 };
            if needed + need(next) - shared > self.shape.context as usize {
                break;
            }

            let (request, phase) = self.waiting.remove(index).expect("it was there");
            let turn = request
                .partings
                .last()
                .copied()
                .unwrap_or(request.tokens.len() - 1);
            let sequence = (self.cache).take(&offer, &request.tokens, request.tenant, turn, memory);
            let start = self.cache.len(sequence);
            if phase == Phase::Queued {
                begun.push((request.id, start));
            }
            // A task's other choices go to the back, so that thousands of inputs hold nobody up.
            let is_sibling = |(next, _): &&(Request, _)| next.id.task == request.id.task;
            let siblings = self.waiting.range(index..).take_while(is_sibling).count();
            self.waiting.make_contiguous()[index..].rotate_left(siblings);
            let stops = match reuses && memory.takes_checkpoints() {
                true => stops(&request, start, offer.common),
                false => BTreeSet::new(),
            };
            self.running.push(RunningRequest {
                request,
                phase: Phase::Prefill,
                sequence,
                stops,
            });
        }
        begun
    }

    /// The running request that is about to read the most of `next`'s prompt, and how much. It is
    /// worth waiting for if that is past `keep`.
    fn leader(&self, next: &Request, keep: usize, memory: &impl Memory) -> Option<(usize, usize)> {
        let reusable = &next.tokens[..next.tokens.len() - 1];
        let leaders = self.running.iter().enumerate().filter_map(|(index, it)| {
            let is_reading = it.phase == Phase::Prefill && it.request.tenant == next.tenant;
            let own = &it.request.tokens[..it.request.tokens.len() - 1];
            let common = is_reading.then(|| common_prefix(own, reusable))?;
            // For a new checkpoint, the leader has to end a step there.
            let is_free = !memory.takes_checkpoints() || it.stops.contains(&common);
            let gain = if is_free { 1 } else { WORTH_A_STEP };
            (common > self.cache.len(it.sequence) && common >= WORTH_A_STEP.max(keep + gain))
                .then_some((index, common))
        });
        leaders.max_by_key(|&(_, common)| common)
    }

    /// Evicts cached prefixes, and then preempts the newest requests, until the others fit.
    fn make_room(&mut self, memory: &mut impl Memory) {
        let room = self.shape.context as usize;
        while self.cache.held() + self.running.iter().map(|it| self.unread(it)).sum::<usize>()
            > room
        {
            if !self.cache.evict(memory) {
                let newest = self.running.pop().expect("an empty context has room");
                self.cache.release(newest.sequence);
                self.waiting.push_front((newest.request, Phase::Preempted));
            }
        }
    }

    fn unread(&self, running: &RunningRequest) -> usize {
        running.request.tokens.len() - self.cache.len(running.sequence)
    }

    /// What the next step makes, and how many tokens each running request has in it.
    fn divide_batch(&self) -> (Output, Vec<usize>) {
        let unread = |it: &RunningRequest| self.unread(it);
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
                    let to_stop = running
                        .stops
                        .first()
                        .map(|stop| stop - self.cache.len(running.sequence));
                    let count = to_stop
                        .unwrap_or(unread(running) - held_back(running))
                        .min(for_prompts);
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

/// Where a prompt that is read from `start` on takes checkpoints: at its partings, and where it has
/// itself parted from an earlier prompt.
fn stops(request: &Request, start: usize, common: usize) -> BTreeSet<usize> {
    let turn = request.partings.last().copied();
    let wanted = BTreeSet::from_iter(request.partings.iter().copied().chain([common]));
    let mut last = start;
    let is_far = |&stop: &usize| {
        // The next turn depends on the last of them, however near the others are.
        let gap = if Some(stop) == turn { 1 } else { WORTH_A_STEP };
        let is_far = stop >= (last + gap).max(WORTH_A_STEP) && stop < request.tokens.len();
        last = if is_far { stop } else { last };
        is_far
    };
    wanted.into_iter().filter(is_far).collect()
}
