//! Carries a request's answers from its worker's connection to its client, and charges for them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use berth_api::size_text;
use berth_protocol::{Answer, Delta};
use berth_translations::ApiError;
use tokio::sync::mpsc;

use crate::memory::{ANSWERS, Charge};

/// 2,048 embeddings of 8,192 values fit, and so do 650,000 log-probabilities.
const LARGEST: usize = 80 << 20;
/// What a delta takes in the queue, and a log-probability there or as JSON.
const ITEM: usize = 128;

type Item = Result<Answer, ApiError>;

pub struct AnswerSender {
    queue: mpsc::UnboundedSender<Item>,
    charge: Arc<Mutex<Charge>>,
}

/// Dropping it cancels the request.
pub struct Answers {
    queue: mpsc::UnboundedReceiver<Item>,
    charge: Arc<Mutex<Charge>>,
    /// Its reader forgets log-probabilities once it has sent them.
    pub passes_logprobs_on: bool,
    on_leave: Box<dyn Fn() + Send>,
}

pub fn channel(on_leave: impl Fn() + Send + 'static) -> (AnswerSender, Answers) {
    let ((sender, queue), charge) = (
        mpsc::unbounded_channel(),
        Arc::new(Mutex::new(ANSWERS.empty())),
    );
    let sender = AnswerSender {
        queue: sender,
        charge: charge.clone(),
    };
    (
        sender,
        Answers {
            queue,
            charge,
            passes_logprobs_on: false,
            on_leave: Box::new(on_leave),
        },
    )
}

fn lock(charge: &Mutex<Charge>) -> MutexGuard<'_, Charge> {
    charge.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Of its content, and of its log-probabilities.
fn sizes(delta: &Delta) -> (usize, usize) {
    match delta {
        Delta::Text { text, logprobs } => (
            text.len(),
            logprobs.iter().map(|it| ITEM * (1 + it.top.len())).sum(),
        ),
        Delta::Reasoning(text) | Delta::Arguments(text) => (text.len(), 0),
        Delta::Call { id, name } => (ITEM + id.len() + name.len(), 0),
        Delta::Embedding(values) => (ITEM + size_of_val(&values[..]), 0),
        Delta::Finish(_) => (0, 0),
    }
}

impl AnswerSender {
    pub fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    /// Fails for a delta that there is no room for.
    pub fn send(&self, item: Item) -> Result<(), ApiError> {
        if let Ok(Answer::Delta { delta, .. }) = &item {
            let (mut charge, (content, logprobs)) = (lock(&self.charge), sizes(delta));
            let bytes = charge.bytes() + ITEM + content + logprobs;
            if bytes > LARGEST {
                let message = format!(
                    "the answer has grown past {}. Ask for fewer choices, tokens, log-probabilities or inputs, or \
                     stream it and read it as it comes",
                    size_text(LARGEST as u64)
                );
                return Err(ApiError::new(StatusCode::BAD_REQUEST, message));
            }
            charge.resize(bytes)?;
        }
        let _ = self.queue.send(item);
        Ok(())
    }
}

impl Answers {
    /// `None` after the last. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Answer>, ApiError> {
        let answer = self.queue.recv().await.transpose()?;
        if let Some(Answer::Delta { delta, .. }) = &answer {
            let mut charge = lock(&self.charge);
            let bytes =
                charge.bytes() - ITEM - sizes(delta).1 * usize::from(self.passes_logprobs_on);
            charge.resize(bytes)?;
        }
        Ok(answer)
    }

    /// Of all that has come and is still held.
    pub fn bytes(&self) -> usize {
        lock(&self.charge).bytes()
    }
}

impl Drop for Answers {
    fn drop(&mut self) {
        if !self.queue.is_closed() {
            self.queue.close();
            (self.on_leave)();
        }
    }
}
