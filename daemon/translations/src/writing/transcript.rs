//! Folds a worker's deltas into an answer. A stream sends each change of this fold, and a whole
//! answer its result, so the two cannot differ.

use berth_protocol::{Answer, Delta, Finish, TokenLogprobs, TokenUsage};

pub struct Transcript {
    pub choices: Vec<Choice>,
    /// Only the prompt's tokens until the answer is done.
    pub usage: TokenUsage,
    pub(super) keeps_logprobs: bool,
}

#[derive(Default)]
pub struct Choice {
    pub parts: Vec<Part>,
    pub finish: Option<Finish>,
    pub calls: usize,
    /// What came after the last call, whose arguments may still grow. A stream cannot go back to
    /// a part that it has closed.
    held: Vec<Delta>,
}

pub struct Part {
    pub kind: Kind,
    /// For a call, the JSON text of its arguments.
    pub text: String,
    pub logprobs: Vec<TokenLogprobs>,
    pub state: State,
}

#[derive(PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    ToolCall { id: String, name: String },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Open,
    Complete,
    /// The tokens ran out in it.
    Cut,
}

/// What has just happened to a choice. The part is always its last.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Opened(&'a Part),
    Grew(&'a Part, Growth<'a>),
    Closed(&'a Part),
    Finished,
}

#[derive(Clone, Copy)]
pub struct Growth<'a> {
    pub text: &'a str,
    pub logprobs: &'a [TokenLogprobs],
}

type Listener<'a> = dyn FnMut(&Choice, Change) + 'a;

impl Transcript {
    pub fn new(choices: u32, prompt_tokens: u32) -> Self {
        Self {
            choices: (0..choices).map(|_| Choice::default()).collect(),
            usage: TokenUsage {
                prompt: prompt_tokens,
                ..TokenUsage::default()
            },
            keeps_logprobs: true,
        }
    }

    /// Whether the answer adds to a part that is open, and so closes none.
    pub(super) fn only_grows(&self, answer: &Answer) -> bool {
        let Answer::Delta { choice, delta } = answer else {
            return false;
        };
        let last = self.choices[*choice as usize].parts.last();
        matches!(
            (delta, last.map(|part| &part.kind)),
            (Delta::Text { .. }, Some(Kind::Text))
                | (Delta::Reasoning(_), Some(Kind::Reasoning))
                | (Delta::Arguments(_), _)
        )
    }

    /// `on_change` hears of each change, with the index of its choice.
    pub fn add(&mut self, answer: Answer, mut on_change: impl FnMut(usize, &Choice, Change)) {
        match answer {
            Answer::Delta { choice, delta } => {
                let index = choice as usize;
                self.choices[index].add(delta, &mut |choice, change| {
                    on_change(index, choice, change)
                });
                let last = self.choices[index].parts.last_mut();
                last.filter(|_| !self.keeps_logprobs)
                    .into_iter()
                    .for_each(|part| part.logprobs.clear());
            }
            Answer::Done { usage } => self.usage = usage,
            Answer::Accepted { .. } => {}
        }
    }
}

impl Choice {
    pub fn add(&mut self, delta: Delta, on_change: &mut Listener) {
        match delta {
            Delta::Reasoning(_) | Delta::Text { .. } if self.is_in_call() => self.held.push(delta),
            Delta::Reasoning(_) | Delta::Text { .. } => self.add_prose(delta, on_change),
            Delta::Call { id, name } => {
                self.release_held(on_change);
                self.close(State::Complete, on_change);
                self.calls += 1;
                self.open(Kind::ToolCall { id, name }, on_change);
            }
            Delta::Arguments(text) => self.grow(&text, &[], on_change),
            Delta::Finish(finish) => {
                self.release_held(on_change);
                let cut = finish == Finish::Length;
                self.close(if cut { State::Cut } else { State::Complete }, on_change);
                self.finish = Some(finish);
                on_change(self, Change::Finished);
            }
            Delta::Embedding(_) => {}
        }
    }

    /// The text of all parts of one kind.
    pub fn joined(&self, kind: &Kind) -> String {
        let parts = self.parts.iter().filter(|part| part.kind == *kind);
        parts.map(|part| part.text.as_str()).collect()
    }

    fn is_in_call(&self) -> bool {
        let last = self.parts.last();
        last.is_some_and(|part| matches!(part.kind, Kind::ToolCall { .. }))
    }

    fn release_held(&mut self, on_change: &mut Listener) {
        for delta in std::mem::take(&mut self.held) {
            self.add_prose(delta, on_change);
        }
    }

    fn add_prose(&mut self, delta: Delta, on_change: &mut Listener) {
        let (kind, text, logprobs) = match delta {
            Delta::Reasoning(text) => (Kind::Reasoning, text, Vec::new()),
            Delta::Text { text, logprobs } => (Kind::Text, text, logprobs),
            _ => return,
        };
        if self.parts.last().is_none_or(|part| part.kind != kind) {
            self.close(State::Complete, on_change);
            self.open(kind, on_change);
        }
        self.grow(&text, &logprobs, on_change);
    }

    fn open(&mut self, kind: Kind, on_change: &mut Listener) {
        self.parts.push(Part {
            kind,
            text: String::new(),
            logprobs: Vec::new(),
            state: State::Open,
        });
        on_change(self, Change::Opened(&self.parts[self.parts.len() - 1]));
    }

    fn grow(&mut self, text: &str, logprobs: &[TokenLogprobs], on_change: &mut Listener) {
        let Some(last) = self.parts.len().checked_sub(1) else {
            return;
        };
        self.parts[last].text.push_str(text);
        self.parts[last].logprobs.extend_from_slice(logprobs);
        on_change(
            self,
            Change::Grew(&self.parts[last], Growth { text, logprobs }),
        );
    }

    fn close(&mut self, state: State, on_change: &mut Listener) {
        let Some(last) = self.parts.len().checked_sub(1) else {
            return;
        };
        // Clients parse the arguments even of a tool that takes none.
        if self.is_in_call() && state == State::Complete && self.parts[last].text.is_empty() {
            self.grow("{}", &[], on_change);
        }
        self.parts[last].state = state;
        on_change(self, Change::Closed(&self.parts[last]));
    }
}
