//! What the prefix cache asks of the engine.

/// The engine's state for each sequence: a KV cache, a sliding window, or a recurrent state.
pub trait Memory {
    /// It cannot go back to every token, and has room to resume from checkpoints.
    fn takes_checkpoints(&self) -> bool;

    /// Whether a sequence can go back to its first `keep` tokens, which are some but not all.
    fn can_keep(&self, sequence: u32, keep: usize) -> bool;

    /// The size that [`Self::checkpoint`] would have.
    fn checkpoint_bytes(&self, sequence: u32) -> usize;

    /// The part of a sequence's state that later tokens overwrite.
    fn checkpoint(&self, sequence: u32) -> Option<Vec<u8>>;

    /// Leaves `to`, which is empty or is `from`, with the first `keep` tokens of `from`. The two then
    /// share the room that those take. A checkpoint, if given, was taken after just those tokens.
    /// False if that failed, and `to` is empty.
    fn resume(&mut self, from: u32, to: u32, keep: usize, checkpoint: Option<&[u8]>) -> bool;

    fn clear(&mut self, sequence: u32);
}
