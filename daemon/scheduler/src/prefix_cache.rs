//! What each of the context's sequences holds. A sequence keeps its tokens after its request has
//! ended, so that a later prompt need not read the prefix that it shares with them.

use std::cmp::Reverse;

use crate::{Tenant, Token};

/// The engine's state for each sequence: a KV cache, a sliding window, or a recurrent state.
pub trait Memory {
    /// Whether a sequence can go back to its first `keep` tokens, which are some but not all.
    fn can_keep(&self, sequence: u32, keep: usize) -> bool;

    /// Forgets the tokens after the first `keep`. Gives how many are left: `keep`, or none.
    fn truncate(&mut self, sequence: u32, keep: usize) -> usize;
}

#[derive(Clone, Debug, Default)]
struct Sequence {
    tokens: Vec<Token>,
    /// Any other could tell from the time or the usage what these tokens are.
    tenant: Tenant,
    is_taken: bool,
    /// How many sequences had been released when this one last was.
    released: u64,
}

#[derive(Debug)]
pub struct PrefixCache {
    sequences: Vec<Sequence>,
    releases: u64,
}

impl PrefixCache {
    pub fn new(sequences: u32) -> Self {
        Self {
            sequences: vec![Sequence::default(); sequences as usize],
            releases: 0,
        }
    }

    pub fn len(&self, sequence: u32) -> usize {
        self.sequences[sequence as usize].tokens.len()
    }

    /// The tokens in sequences that no request has.
    pub fn cached(&self) -> usize {
        self.free().map(|(_, free)| free.tokens.len()).sum()
    }

    /// Takes the free sequence that can give the most of `prompt`, and cuts it back to that. One
    /// that would lose most of what it holds is spared for its own conversation, in favour of an
    /// empty one or else the stalest.
    pub fn take(
        &mut self,
        prompt: &[Token],
        tenant: Tenant,
        memory: &mut impl Memory,
    ) -> Option<u32> {
        // The last token has to run, for its output.
        let reusable = &prompt[..prompt.len() - 1];
        let offers = self.free().map(|(index, free)| {
            let held = free.tokens.len();
            let pairs = free
                .tokens
                .iter()
                .zip(reusable)
                .take_while(|_| free.tenant == tenant);
            let shared = pairs.take_while(|(held, wanted)| held == wanted).count();
            let can_keep = shared == held || (shared > 0 && memory.can_keep(index, shared));
            let keep = if can_keep { shared } else { 0 };
            let gain = (2 * keep >= held.min(prompt.len())).then_some(keep);
            (
                gain.unwrap_or(0),
                held == 0,
                Reverse(free.released),
                Reverse(index),
                keep,
            )
        });
        let (.., Reverse(index), keep) = offers.max()?;
        self.truncate(index, keep, memory);
        let taken = &mut self.sequences[index as usize];
        (taken.is_taken, taken.tenant) = (true, tenant);
        Some(index)
    }

    pub fn extend(&mut self, sequence: u32, tokens: &[Token]) {
        self.sequences[sequence as usize].tokens.extend(tokens);
    }

    pub fn release(&mut self, sequence: u32) {
        self.releases += 1;
        let sequence = &mut self.sequences[sequence as usize];
        (sequence.is_taken, sequence.released) = (false, self.releases);
    }

    /// Empties the stalest free sequence. False if none holds anything.
    pub fn evict(&mut self, memory: &mut impl Memory) -> bool {
        let filled = self.free().filter(|(_, free)| !free.tokens.is_empty());
        let stalest = filled.min_by_key(|(_, free)| free.released);
        let index = stalest.map(|(index, _)| index);
        index
            .inspect(|&index| self.truncate(index, 0, memory))
            .is_some()
    }

    fn free(&self) -> impl Iterator<Item = (u32, &Sequence)> {
        (0..).zip(&self.sequences).filter(|(_, it)| !it.is_taken)
    }

    fn truncate(&mut self, sequence: u32, keep: usize, memory: &mut impl Memory) {
        let tokens = &mut self.sequences[sequence as usize].tokens;
        if keep < tokens.len() {
            tokens.truncate(memory.truncate(sequence, keep));
        }
    }
}
