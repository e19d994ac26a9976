//! A set of a vocabulary's tokens.

/// A bit for each token.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mask(pub Vec<u8>);

impl Mask {
    pub fn none(tokens: usize) -> Self {
        Self(vec![0; tokens.div_ceil(8)])
    }

    pub fn has(&self, token: usize) -> bool {
        self.0
            .get(token / 8)
            .is_some_and(|byte| byte >> (token % 8) & 1 == 1)
    }

    pub fn insert(&mut self, token: usize) {
        self.0[token / 8] |= 1 << (token % 8);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&byte| byte == 0)
    }

    pub fn add(&mut self, other: &Self) {
        self.0
            .iter_mut()
            .zip(&other.0)
            .for_each(|(ours, theirs)| *ours |= theirs);
    }

    pub fn remove(&mut self, other: &Self) {
        self.0
            .iter_mut()
            .zip(&other.0)
            .for_each(|(ours, theirs)| *ours &= !theirs);
    }

    pub fn tokens(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len() * 8).filter(|&token| self.has(token))
    }

    /// Lowers the logits of all other tokens to minus infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        for (eight, &byte) in logits
            .chunks_mut(8)
            .zip(&self.0)
            .filter(|(_, byte)| **byte != u8::MAX)
        {
            for (bit, logit) in eight.iter_mut().enumerate() {
                *logit = if byte >> bit & 1 == 1 {
                    *logit
                } else {
                    f32::NEG_INFINITY
                };
            }
        }
    }
}
