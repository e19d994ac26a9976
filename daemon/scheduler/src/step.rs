//! What one step of the model is to do.

pub type Token = i32;

/// Whose a request is.
pub type Tenant = u128;

/// One choice of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    pub task: u64,
    pub choice: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StepKind {
    /// It holds only tokens that the model has just generated, however many.
    #[default]
    Decode,
    /// It holds some of a prompt, perhaps beside such tokens.
    Prefill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Logits,
    Embedding,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub kind: StepKind,
    pub output: Output,
    /// Oldest request first. None if every request waits for its token.
    pub inputs: Vec<SequenceInput>,
    /// The requests whose wait is over, each with the tokens of its prompt that were cached.
    pub begun: Vec<(RequestId, usize)>,
}

/// The tokens that a step adds to one sequence.
#[derive(Debug, PartialEq, Eq)]
pub struct SequenceInput {
    pub request: RequestId,
    pub sequence: u32,
    /// Of the first token.
    pub position: usize,
    pub tokens: Vec<Token>,
    /// How many of its last tokens want an output. None do until the request's tokens are all in.
    pub outputs: usize,
}
