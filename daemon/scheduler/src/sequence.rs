//! What one of the context's sequences holds.

use std::ops::Range;
use std::rc::Rc;

use crate::{Tenant, Token};

/// Sequences with the same prefix have the same one.
#[derive(Debug)]
pub(crate) struct Checkpoint {
    /// The number of the request that took it.
    pub taker: u64,
    /// The tokens before it.
    pub position: usize,
    pub bytes: Vec<u8>,
    /// When it was taken or last resumed from.
    pub used: std::cell::Cell<u64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Sequence {
    pub tokens: Vec<Token>,
    /// Any other could tell from the time or the usage what these tokens are.
    pub tenant: Tenant,
    pub is_taken: bool,
    /// When it was last released or resumed from.
    pub used: u64,
    /// Where its last answer began, with the opening of that turn. The conversation's next prompt
    /// has the tokens up to here, and may have the answer in another form or not at all.
    pub turn: usize,
    /// In the order of their positions.
    pub checkpoints: Vec<Rc<Checkpoint>>,
    /// For each request that read some of the tokens, in order: its number, and the first of them.
    /// Sequences that have a token from the same request hold it once.
    pub readers: Vec<(u64, usize)>,
}

pub(crate) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Sequence {
    pub(crate) fn truncate(&mut self, keep: usize) {
        self.tokens.truncate(keep);
        self.checkpoints.retain(|it| it.position <= keep);
        self.readers.retain(|&(_, first)| first < keep);
    }

    /// The positions that each reader has read.
    pub(crate) fn spans(&self) -> impl Iterator<Item = (u64, Range<usize>)> {
        let ends = (self.readers.iter().skip(1).map(|it| it.1)).chain([self.tokens.len()]);
        (self.readers.iter().zip(ends)).map(|(&(reader, first), end)| (reader, first..end))
    }

    /// How many of its first tokens it holds together with `other`.
    pub(crate) fn shared_with(&self, other: &Self) -> usize {
        let pairs = self.spans().zip(other.spans());
        let alike = pairs.take_while(|(ours, theirs)| ours.0 == theirs.0);
        alike
            .last()
            .map_or(0, |(ours, theirs)| ours.1.end.min(theirs.1.end))
    }
}
