//! What each of the context's sequences can still give. A sequence keeps its tokens after its request
//! has ended, so that a later prompt need not read the prefix that it shares with them.
//!
//! A prompt resumes from any sequence, also from a running one, in a sequence of its own. A memory
//! that cannot go back resumes at its end, or at a checkpoint.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::sequence::{Checkpoint, Sequence, common_prefix};
use crate::{Memory, Tenant, Token};

/// The best place for a prompt to resume.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    source: u32,
    checkpoint: Option<Rc<Checkpoint>>,
    /// The tokens that need not be read.
    pub keep: usize,
    /// A running request holds them.
    pub is_running: bool,
    /// The most tokens that it has in common with any sequence, whether it can resume there or not.
    pub common: usize,
}

#[derive(Debug)]
pub struct PrefixCache {
    sequences: Vec<Sequence>,
    /// The most bytes of checkpoints.
    budget: usize,
    /// How many requests have taken or released a sequence.
    clock: u64,
}

impl PrefixCache {
    pub fn new(sequences: u32, checkpoint_bytes: u64) -> Self {
        Self {
            sequences: vec![Sequence::default(); sequences as usize],
            budget: checkpoint_bytes as usize,
            clock: 0,
        }
    }

    pub fn len(&self, sequence: u32) -> usize {
        self.sequences[sequence as usize].tokens.len()
    }

    /// The tokens that the context holds, those of several sequences counted once.
    pub fn held(&self) -> usize {
        cells(self.sequences.iter())
    }

    /// The same for the sequences that requests have.
    pub fn held_by_running(&self) -> usize {
        cells(self.sequences.iter().filter(|it| it.is_taken))
    }

    pub fn offer(&self, prompt: &[Token], tenant: Tenant, memory: &impl Memory) -> Offer {
        // The last token has to run, for its output.
        let (reusable, mut best) = (&prompt[..prompt.len() - 1], Offer::default());
        for (source, held) in (0..)
            .zip(&self.sequences)
            .filter(|it| it.1.tenant == tenant)
        {
            let common = common_prefix(&held.tokens, reusable);
            let is_direct =
                common == held.tokens.len() || (common > 0 && memory.can_keep(source, common));
            let earlier = held.checkpoints.iter().rfind(|it| it.position <= common);
            let checkpoint = earlier.filter(|_| !is_direct).cloned();
            let keep = match is_direct {
                true => common,
                false => checkpoint.as_ref().map_or(0, |it| it.position),
            };
            best.common = best.common.max(common);
            // Among equals, a sequence that can simply go on.
            if keep > best.keep || (keep == best.keep && keep > 0 && self.continues(source, common))
            {
                let is_running = held.is_taken;
                best = Offer {
                    source,
                    checkpoint,
                    keep,
                    is_running,
                    ..best
                };
            }
        }
        best
    }

    /// Whether a prompt with this much in common is the next turn of a sequence's own conversation.
    fn continues(&self, sequence: u32, common: usize) -> bool {
        let held = &self.sequences[sequence as usize];
        !held.is_taken && common >= held.turn.min(held.tokens.len())
    }

    /// Takes a sequence that begins with what was offered, if the memory holds to that. There must be
    /// a free one. `turn` is where the answer's turn begins in the prompt.
    pub fn take(
        &mut self,
        offer: &Offer,
        prompt: &[Token],
        tenant: Tenant,
        turn: usize,
        memory: &mut impl Memory,
    ) -> u32 {
        self.clock += 1;
        let Offer {
            source, mut keep, ..
        } = *offer;
        let common = common_prefix(&self.sequences[source as usize].tokens, prompt);
        let loss = |index| self.worth(index, if index == source { keep } else { 0 });
        let cheapest = self.free().min_by(|&a, &b| loss(a).total_cmp(&loss(b)));
        let index = match keep > 0 && self.continues(source, common) {
            true => source,
            false => cheapest.expect("there is a sequence for each running request"),
        };
        if index != source || keep == 0 {
            self.clear(index, memory);
        }
        if keep > 0 {
            self.sequences[source as usize].used = self.clock;
            self.sequences[index as usize] = self.sequences[source as usize].clone();
            let checkpoint = offer
                .checkpoint
                .as_ref()
                .inspect(|it| it.used.set(self.clock));
            let is_there = index == source && keep == self.len(source);
            if !is_there && !memory.resume(source, index, keep, checkpoint.map(|it| &it.bytes[..]))
            {
                keep = 0;
            }
        }
        let taken = &mut self.sequences[index as usize];
        taken.truncate(keep);
        taken.readers.push((self.clock, keep));
        (taken.is_taken, taken.tenant, taken.turn) = (true, tenant, turn);
        index
    }

    /// What it would cost to read again what a sequence alone holds past `keep`. That counts for less
    /// the longer nobody has wanted it.
    fn worth(&self, index: u32, keep: usize) -> f64 {
        let held = &self.sequences[index as usize];
        let others = (0..).zip(&self.sequences).filter(|it| it.0 != index);
        let elsewhere = others.map(|(_, other)| held.shared_with(other)).max();
        let own = held
            .tokens
            .len()
            .saturating_sub(elsewhere.unwrap_or(0).max(keep));
        // An empty sequence comes before one that only repeats another.
        self.fading(own + usize::from(held.tokens.len() > keep), held.used)
    }

    fn fading(&self, tokens: usize, used: u64) -> f64 {
        tokens as f64 / (1 + self.clock - used) as f64
    }

    pub fn extend(&mut self, sequence: u32, tokens: &[Token]) {
        self.sequences[sequence as usize].tokens.extend(tokens);
    }

    pub fn release(&mut self, sequence: u32) {
        self.clock += 1;
        let sequence = &mut self.sequences[sequence as usize];
        (sequence.is_taken, sequence.used) = (false, self.clock);
    }

    /// Empties the stalest free sequence, as each token takes the same room. False if none holds any.
    pub fn evict(&mut self, memory: &mut impl Memory) -> bool {
        let filled = self.free().filter(|&index| self.len(index) > 0);
        let stalest = filled.min_by_key(|&index| self.sequences[index as usize].used);
        stalest
            .inspect(|&index| self.clear(index, memory))
            .is_some()
    }

    /// Takes a checkpoint at a sequence's end, in the place of those that save the least.
    pub fn checkpoint(&mut self, sequence: u32, memory: &impl Memory) {
        let (position, size) = (self.len(sequence), memory.checkpoint_bytes(sequence));
        let last = self.sequences[sequence as usize].checkpoints.last();
        // To resume a sliding window takes the room of one more, for a moment.
        if 2 * size > self.budget || last.is_some_and(|it| it.position == position) {
            return;
        }
        while self.checkpoint_bytes() + 2 * size > self.budget {
            let worth = |(checkpoint, saves): &(&Rc<Checkpoint>, usize)| {
                self.fading(*saves, checkpoint.used.get())
            };
            let least = self
                .checkpoints()
                .into_values()
                .min_by(|a, b| worth(a).total_cmp(&worth(b)));
            let least = Rc::as_ptr(least.expect("some take the room").0);
            (self.sequences.iter_mut())
                .for_each(|it| it.checkpoints.retain(|it| Rc::as_ptr(it) != least));
        }
        let reader = self.sequences[sequence as usize].readers.last();
        let (taker, used) = (reader.expect("a request has it").0, self.clock.into());
        let taken = memory.checkpoint(sequence).map(|bytes| Checkpoint {
            taker,
            position,
            bytes,
            used,
        });
        self.sequences[sequence as usize]
            .checkpoints
            .extend(taken.map(Rc::new));
    }

    pub fn checkpoint_bytes(&self) -> usize {
        self.checkpoints()
            .into_values()
            .map(|it| it.0.bytes.len())
            .sum()
    }

    /// Each one once, with the tokens that it saves over the one before it.
    fn checkpoints(&self) -> BTreeMap<(u64, usize), (&Rc<Checkpoint>, usize)> {
        let mut all = BTreeMap::new();
        for sequence in &self.sequences {
            let mut before = 0;
            for it in &sequence.checkpoints {
                all.insert((it.taker, it.position), (it, it.position - before));
                before = it.position;
            }
        }
        all
    }

    fn free(&self) -> impl Iterator<Item = u32> {
        (0..)
            .zip(&self.sequences)
            .filter(|it| !it.1.is_taken)
            .map(|it| it.0)
    }

    fn clear(&mut self, sequence: u32, memory: &mut impl Memory) {
        if self.len(sequence) > 0 {
            memory.clear(sequence);
        }
        self.sequences[sequence as usize] = Sequence::default();
    }
}

fn cells<'s>(sequences: impl Iterator<Item = &'s Sequence>) -> usize {
    let mut longest = BTreeMap::new();
    for (reader, span) in sequences.flat_map(Sequence::spans) {
        let known: &mut usize = longest.entry(reader).or_default();
        *known = span.len().max(*known);
    }
    longest.into_values().sum()
}
