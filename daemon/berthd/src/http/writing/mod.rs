//! Runs a generation and answers with it, whole or as a stream, in the words of any API.

pub mod logprobs;
#[cfg(test)]
mod properties;
pub mod transcript;

use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use berth_engine::protocol::{Generation, Task};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::time::timeout;

use self::transcript::{Choice, Step, Transcript};
use super::inference::{Answering, Inference, Progress};
use super::{ApiError, App};

/// The longest that a stream stays silent, so that clients and proxies do not give up on it.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

/// One API's words for an answer.
pub trait Writer: Send + 'static {
    fn whole(&mut self, transcript: &Transcript) -> Value;

    fn begin(&mut self, transcript: &Transcript, events: &mut Events);
    fn step(&mut self, index: usize, choice: &Choice, step: Step, events: &mut Events);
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
    pub fn data(&mut self, data: impl Display) {
        let _ = write!(self.0, "data: {data}\n\n");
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

/// A request that has been read.
pub struct Call<W> {
    pub model: String,
    pub generation: Generation,
    pub stream: bool,
    pub writer: W,
}

impl<W: Writer> Call<W> {
    pub async fn answer(mut self, app: &App) -> Result<Response, ApiError> {
        let choices = self.generation.choices;
        let inference = Inference {
            model: self.model,
            task: Task::Generate(self.generation),
        };
        let mut answering = inference.start(&app.supervisor).await?;
        let mut transcript = Transcript::new(choices, answering.prompt_tokens);
        if self.stream {
            return Ok(Telling::new(self.writer, transcript).into_response(answering));
        }
        while !fold(&mut transcript, answering.next().await?, |_, _, _| {}) {}
        Ok(Json(self.writer.whole(&transcript)).into_response())
    }
}

/// Says whether the answer is done.
fn fold(
    transcript: &mut Transcript,
    progress: Progress,
    mut tell: impl FnMut(usize, &Choice, Step),
) -> bool {
    match progress {
        Progress::Piece {
            choice: index,
            piece,
        } => {
            transcript.choices[index].add(piece, &mut |choice, step| tell(index, choice, step));
            false
        }
        Progress::Done(usage) => {
            transcript.usage = usage;
            true
        }
    }
}

type News = Result<Progress, ApiError>;

/// A stream on its way.
struct Telling<W> {
    writer: W,
    transcript: Transcript,
    unsent: Events,
    ended: bool,
}

impl<W: Writer> Telling<W> {
    fn new(mut writer: W, transcript: Transcript) -> Self {
        let mut unsent = Events::default();
        writer.begin(&transcript, &mut unsent);
        Self {
            writer,
            transcript,
            unsent,
            ended: false,
        }
    }

    /// `None` is a silence.
    fn hear(&mut self, news: Option<News>) {
        let (writer, events) = (&mut self.writer, &mut self.unsent);
        match news {
            Some(Ok(progress)) => {
                self.ended = fold(&mut self.transcript, progress, |index, choice, step| {
                    writer.step(index, choice, step, events);
                });
                if self.ended {
                    writer.end(&self.transcript, events);
                }
            }
            Some(Err(error)) => {
                writer.fail(&self.transcript, error, events);
                self.ended = true;
            }
            None => writer.keep_alive(&self.transcript, events),
        }
    }

    async fn next(&mut self, news: &mut BoxStream<'_, News>) -> Option<String> {
        // Some pieces make no event, so the silence is timed over all of them.
        let until_event = async {
            while self.unsent.0.is_empty() && !self.ended {
                self.hear(news.next().await);
            }
        };
        if timeout(LONGEST_SILENCE, until_event).await.is_err() {
            self.hear(None);
        }
        Some(std::mem::take(&mut self.unsent.0)).filter(|text| !text.is_empty())
    }

    fn into_response(self, answering: Answering) -> Response {
        // As a stream, a wait outlasts the silences in it, and keeps its place in any queue.
        let news = stream::unfold(answering, |mut answering| async {
            Some((answering.next().await, answering))
        });
        let events = stream::unfold((self, news.boxed()), |(mut telling, mut news)| async {
            Some((telling.next(&mut news).await?, (telling, news)))
        });
        let headers = [
            (CONTENT_TYPE, "text/event-stream"),
            (CACHE_CONTROL, "no-cache"),
            // Or nginx would hold the events back.
            (HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        (headers, Body::from_stream(events.map(Ok::<_, Infallible>))).into_response()
    }
}

pub fn random_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

pub fn unix_time() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.unwrap_or_default().as_secs()
}
