//! Writes a generation's answers, whole or as a stream, in the words of any API.

pub mod json;
pub mod logprobs;
#[cfg(test)]
mod properties;
pub mod transcript;

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use berth_protocol::{Answer, Generation};
use serde_json::Value;

use self::json::Json;
use self::transcript::{Change, Choice, Transcript};
use crate::ApiError;

/// Writes an answer in one API's JSON: whole, or change by change as events.
pub trait ReplyWriter: Send + 'static {
    /// Whether a stream says the whole answer again at its end.
    const REPEATS_ANSWER: bool = false;

    /// What it keeps of the request.
    fn held_bytes(&self) -> usize {
        0
    }

    fn whole_value(&mut self, transcript: &Transcript) -> Value;

    fn whole(&mut self, transcript: &Transcript) -> String {
        Json(&self.whole_value(transcript)).to_string()
    }

    fn begin(&mut self, transcript: &Transcript, events: &mut Events);
    fn change(&mut self, index: usize, choice: &Choice, change: Change, events: &mut Events);
    fn end(&mut self, transcript: &Transcript, events: &mut Events);
    fn fail(&mut self, transcript: &Transcript, error: ApiError, events: &mut Events);

    fn keep_alive(&mut self, _: &Transcript, events: &mut Events) {
        events.comment();
    }
}

/// The text of some server-sent events.
#[derive(Default)]
pub struct Events(String);

impl Events {
    pub fn data(&mut self, data: Value) {
        let _ = write!(self.0, "data: {}\n\n", Json(&data));
    }

    pub fn done(&mut self) {
        self.0.push_str("data: [DONE]\n\n");
    }

    /// An event that is named after its `type`.
    pub fn named(&mut self, data: Value) {
        let _ = writeln!(
            self.0,
            "event: {}",
            data["type"].as_str().unwrap_or_default()
        );
        self.data(data);
    }

    pub fn comment(&mut self) {
        self.0.push_str(": waiting\n\n");
    }
}

/// A parsed request to generate, with the writer of its API's reply.
pub struct GenerationRequest<W> {
    pub model: String,
    pub generation: Generation,
    pub stream: bool,
    pub writer: W,
}

/// An answer as server-sent events.
pub struct SseStream<W> {
    writer: W,
    transcript: Transcript,
    unsent: Events,
}

impl<W: ReplyWriter> SseStream<W> {
    pub fn new(mut writer: W, mut transcript: Transcript) -> Self {
        transcript.keeps_logprobs = W::REPEATS_ANSWER;
        let mut unsent = Events::default();
        writer.begin(&transcript, &mut unsent);
        Self {
            writer,
            transcript,
            unsent,
        }
    }

    pub fn add(&mut self, answer: Result<Answer, ApiError>) {
        let (writer, events) = (&mut self.writer, &mut self.unsent);
        match answer {
            Ok(answer) => {
                let is_done = matches!(answer, Answer::Done { .. });
                let on_change = |index, choice: &Choice, change: Change| {
                    writer.change(index, choice, change, events)
                };
                self.transcript.add(answer, on_change);
                if is_done {
                    writer.end(&self.transcript, events);
                }
            }
            Err(error) => writer.fail(&self.transcript, error, events),
        }
    }

    /// Whether the events for this answer may say again all that the stream has said.
    pub fn may_repeat(&self, answer: &Result<Answer, ApiError>) -> bool {
        W::REPEATS_ANSWER
            && !answer
                .as_ref()
                .is_ok_and(|answer| self.transcript.only_grows(answer))
    }

    pub fn keep_alive(&mut self) {
        self.writer.keep_alive(&self.transcript, &mut self.unsent);
    }

    /// The events since the last call. Some answers make none.
    pub fn take(&mut self) -> Option<String> {
        Some(std::mem::take(&mut self.unsent.0)).filter(|text| !text.is_empty())
    }
}

pub fn random_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

pub fn unix_time() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.unwrap_or_default().as_secs()
}
