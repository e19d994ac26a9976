//! Plays the engine and the runner. At every step it checks what must always hold.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use berth_plan::{ContextShape, KvType};

use crate::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Attention,
    /// A token attends to this many before it, and the cache holds twice as many.
    Window(usize),
    Recurrent,
    /// Says that it can go back, and then cannot.
    Overconfident,
    /// An encoder's.
    WholeInputs,
}

pub const KINDS: [Kind; 5] = [
    Kind::Attention,
    Kind::Window(6),
    Kind::Recurrent,
    Kind::Overconfident,
    Kind::WholeInputs,
];

#[derive(Clone, Default)]
struct Held {
    tokens: Vec<Token>,
    /// For each, the place in the cache that holds it.
    cells: Vec<usize>,
    /// The window's cache has lost the tokens before this one.
    oldest: usize,
}

pub struct Engine {
    kind: Kind,
    sequences: Vec<Held>,
}

/// Whatever a checkpoint stands for.
pub const CHECKPOINT_BYTES: usize = 8;

fn state_after(tokens: &[Token]) -> Vec<u8> {
    BuildHasherDefault::<DefaultHasher>::new()
        .hash_one(tokens)
        .to_ne_bytes()
        .into()
}

impl Memory for Engine {
    fn takes_checkpoints(&self) -> bool {
        !matches!(self.kind, Kind::Attention | Kind::Overconfident)
    }

    fn can_keep(&self, sequence: u32, keep: usize) -> bool {
        let held = &self.sequences[sequence as usize];
        assert!(0 < keep && keep < held.tokens.len());
        match self.kind {
            Kind::Attention | Kind::Overconfident => true,
            Kind::Window(window) => held.oldest <= keep.saturating_sub(window),
            Kind::Recurrent | Kind::WholeInputs => false,
        }
    }

    fn checkpoint_bytes(&self, _: u32) -> usize {
        CHECKPOINT_BYTES
    }

    fn checkpoint(&self, sequence: u32) -> Option<Vec<u8>> {
        assert!(self.takes_checkpoints());
        Some(state_after(&self.sequences[sequence as usize].tokens))
    }

    fn resume(&mut self, from: u32, to: u32, keep: usize, checkpoint: Option<&[u8]>) -> bool {
        assert!(from == to || self.sequences[to as usize].tokens.is_empty());
        let mut held = self.sequences[from as usize].clone();
        match checkpoint {
            Some(state) => assert_eq!(state, state_after(&held.tokens[..keep]), "another state"),
            None => assert!(
                keep == held.tokens.len() || self.can_keep(from, keep),
                "lost state"
            ),
        }
        if let (Kind::Window(window), true) = (self.kind, checkpoint.is_some() || from != to) {
            held.oldest = keep.saturating_sub(window);
        }
        held.tokens.truncate(keep);
        held.cells.truncate(keep);
        let fails = self.kind == Kind::Overconfident;
        self.sequences[to as usize] = if fails { Held::default() } else { held };
        !fails
    }

    fn clear(&mut self, sequence: u32) {
        self.sequences[sequence as usize] = Held::default();
    }
}

/// A request as its client sees it.
pub struct Seen {
    tenant: Tenant,
    pub tokens: Vec<Token>,
    prompt: usize,
    /// The tokens that it has yet to get.
    left: usize,
    output: Output,
    pub cached: Option<usize>,
    /// The step in which it got its last output.
    pub ended: Option<usize>,
    is_cancelled: bool,
}

pub struct World {
    scheduler: Scheduler,
    engine: Engine,
    shape: ContextShape,
    pub reuse_prefixes: bool,
    pub requests: BTreeMap<RequestId, Seen>,
    pub tasks: u64,
    steps: usize,
    /// Every token that has run.
    pub tokens_run: usize,
    /// Of the next task.
    pub tenant: Tenant,
    /// Of the next task, beside the one before its last token.
    pub partings: Vec<usize>,
    /// No token is made of an output until [`World::catch_up`].
    pub is_late: bool,
    late: BTreeSet<RequestId>,
}

/// Room for two checkpoints of each sequence.
fn budget(shape: ContextShape) -> usize {
    (2 * shape.sequences as usize + 1) * CHECKPOINT_BYTES
}

impl World {
    pub fn new(kind: Kind, context: u32, parallel: u32, batch: u32) -> Self {
        let whole_inputs = kind == Kind::WholeInputs;
        let shape = ContextShape {
            context,
            parallel,
            sequences: parallel + 2,
            kv: KvType::F16,
            batch: if whole_inputs { context } else { batch },
            pipelined: false,
        };
        Self::of_shape(kind, shape)
    }

    pub fn of_shape(kind: Kind, shape: ContextShape) -> Self {
        let (whole_inputs, sequences) = (kind == Kind::WholeInputs, shape.sequences);
        Self {
            scheduler: Scheduler::new(shape, whole_inputs, budget(shape) as u64),
            engine: Engine {
                kind,
                sequences: vec![Held::default(); sequences as usize],
            },
            shape,
            reuse_prefixes: true,
            requests: BTreeMap::new(),
            tasks: 0,
            steps: 0,
            tokens_run: 0,
            tenant: 0,
            partings: Vec::new(),
            is_late: false,
            late: BTreeSet::new(),
        }
    }

    /// A task whose choices each get this many tokens, or an embedding for none. Both the prompt
    /// and the answer are cut to fit. Gives the first choice.
    pub fn submit(&mut self, prompt: &[Token], answer: usize, choices: u32) -> RequestId {
        let context = self.shape.context as usize;
        let prompt = &prompt[..prompt.len().min(context - 1)];
        let (left, output) = match (answer, self.engine.kind) {
            (0, _) | (_, Kind::WholeInputs) => (0, Output::Embedding),
            _ => (answer.min(context - prompt.len()), Output::Logits),
        };
        self.tasks += 1;
        let id = |choice| RequestId {
            task: self.tasks,
            choice,
        };
        for id in (0..choices).map(id) {
            let tokens = prompt.to_vec();
            let request = Request {
                id,
                tenant: self.tenant,
                tokens: tokens.clone(),
                tokens_left: left,
                output,
                partings: (self
                    .partings
                    .iter()
                    .copied()
                    .filter(|&it| it < tokens.len() - 1))
                .chain([tokens.len() - 1])
                .collect(),
            };
            self.scheduler.enqueue(request);
            let seen = Seen {
                tenant: self.tenant,
                prompt: tokens.len(),
                tokens,
                left,
                output,
                cached: None,
                ended: None,
                is_cancelled: false,
            };
            self.requests.insert(id, seen);
        }
        id(0)
    }

    pub fn cancel(&mut self, task: u64) {
        self.scheduler.cancel(task);
        self.late.retain(|id| id.task != task);
        let own = self.requests.iter_mut().filter(|(id, _)| id.task == task);
        own.for_each(|(_, seen)| seen.is_cancelled = true);
    }

    /// Runs a request alone to its end.
    pub fn answer(&mut self, prompt: &[Token], answer: usize) -> &Seen {
        let id = self.submit(prompt, answer, 1);
        self.drain();
        &self.requests[&id]
    }

    pub fn drain(&mut self) -> Vec<Step> {
        self.catch_up();
        let steps: Vec<_> = std::iter::from_fn(|| self.step()).take(100_000).collect();
        let is_over = |seen: &Seen| seen.ended.is_some() || seen.is_cancelled;
        assert!(self.requests.values().all(is_over), "a request never ends");
        steps
    }

    pub fn step(&mut self) -> Option<Step> {
        if self.scheduler.is_idle() {
            return None;
        }
        self.steps += 1;
        let step = self.scheduler.plan(&mut self.engine, self.reuse_prefixes);
        for &(id, cached) in &step.begun {
            let Seen { tenant, tokens, .. } = &self.requests[&id];
            let has_sent = |it: &Seen| {
                it.tenant == *tenant
                    && it.cached.is_some()
                    && it.tokens.starts_with(&tokens[..cached])
            };
            assert!(
                cached == 0 || self.requests.values().any(has_sent),
                "another tenant's prefix"
            );
            let seen = self.requests.get_mut(&id).unwrap();
            assert_eq!(seen.cached.replace(cached), None, "begun twice");
            assert!(cached < seen.prompt && (self.reuse_prefixes || cached == 0));
        }
        let holds_prompt = |input: &SequenceInput| {
            let seen = &self.requests[&input.request];
            input.position < seen.prompt.max(seen.tokens.len() - 1)
        };
        if step.inputs.iter().any(holds_prompt) {
            assert_eq!(step.kind, StepKind::Prefill);
        }
        let tokens: usize = step.inputs.iter().map(|input| input.tokens.len()).sum();
        let outputs: usize = step.inputs.iter().map(|input| input.outputs).sum();
        let whole_inputs = self.engine.kind == Kind::WholeInputs;
        assert!(tokens > 0 || !self.late.is_empty());
        assert!(tokens <= self.shape.longest_step() as usize);
        assert!(outputs <= self.shape.outputs(whole_inputs) as usize);
        assert!(step.output == Output::Logits || outputs == tokens);

        step.inputs.iter().for_each(|it| self.run(it, step.output));
        assert!(step.inputs.len() <= self.shape.parallel as usize);
        assert!(self.held() <= self.shape.context as usize);
        assert!(self.scheduler.checkpoint_bytes() < budget(self.shape));
        Some(step)
    }

    /// The places in the cache that are taken.
    pub fn held(&self) -> usize {
        let mut cells = Vec::from_iter(self.engine.sequences.iter().flat_map(|held| &held.cells));
        cells.sort();
        cells.dedup();
        cells.len()
    }

    fn run(&mut self, input: &SequenceInput, output: Output) {
        let held = &mut self.engine.sequences[input.sequence as usize];
        let seen = self.requests.get_mut(&input.request).unwrap();
        assert!(seen.cached.is_some() && seen.ended.is_none() && !seen.is_cancelled);
        assert_eq!(input.position, held.tokens.len());
        held.tokens.extend(&input.tokens);
        held.cells
            .extend((self.tokens_run..).take(input.tokens.len()));
        self.tokens_run += input.tokens.len();
        if let Kind::Window(window) = self.engine.kind {
            assert!(held.oldest <= input.position.saturating_sub(window));
            held.oldest = (held.oldest).max(held.tokens.len().saturating_sub(2 * window));
        }
        assert!(seen.tokens.starts_with(&held.tokens), "another's tokens");
        assert_eq!(input.outputs > 0, held.tokens == seen.tokens);
        if input.outputs == 0 {
            return;
        }
        assert_eq!(output, seen.output);
        self.late.insert(input.request);
        if !self.is_late || output == Output::Embedding {
            self.sample(input.request);
        }
    }

    pub fn catch_up(&mut self) {
        self.is_late = false;
        self.late.clone().into_iter().for_each(|id| self.sample(id));
    }

    fn sample(&mut self, id: RequestId) {
        self.late.remove(&id);
        let seen = self.requests.get_mut(&id).unwrap();
        if seen.output == Output::Logits {
            // Like a greedy model's, the next token follows from those before it.
            seen.tokens.push(seen.tokens.iter().sum::<Token>() % 7);
            seen.left -= 1;
        }
        match (seen.left, seen.tokens.last()) {
            (1.., Some(&token)) => self.scheduler.advance(id, token),
            _ => {
                seen.ended = Some(self.steps);
                self.scheduler.finish(id);
            }
        }
    }
}
