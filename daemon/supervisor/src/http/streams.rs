//! Sends an answer as server-sent events.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use berth_translations::{ReplyWriter, SseStream, Transcript};
use futures_util::stream;
use tokio::time::{Instant, timeout_at};

use crate::answers::Answers;
use crate::memory::{ANSWERS, Charge, with_scratch};

/// The longest that a stream stays silent, so that clients and proxies do not give up on it.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);

/// For writing all of an answer, with what its writer holds of the request.
pub fn scratch(answers: &Answers, held: &Charge) -> usize {
    3 * (answers.bytes() + held.bytes())
}

pub async fn respond<W: ReplyWriter>(
    writer: W,
    transcript: Transcript,
    mut answers: Answers,
    held: Charge,
) -> Response {
    answers.passes_logprobs_on = !W::REPEATS_ANSWER;
    let events = with_scratch(3 * held.bytes(), || SseStream::new(writer, transcript)).await;
    let texts = stream::unfold(
        (events, answers, held),
        async |(mut events, mut answers, held)| {
            let deadline = Instant::now() + KEEP_ALIVE_INTERVAL;
            loop {
                if let Some(text) = events.take() {
                    return Some((ANSWERS.hold(text), (events, answers, held)));
                }
                let (answer, bytes) = match timeout_at(deadline, answers.next()).await {
                    Ok(answer) => {
                        let answer = answer.transpose()?;
                        let bytes = if events.may_repeat(&answer) {
                            scratch(&answers, &held)
                        } else {
                            0
                        };
                        (Some(answer), bytes)
                    }
                    Err(_) => (None, 3 * held.bytes()),
                };
                let write = move || {
                    match answer {
                        Some(answer) => events.add(answer),
                        None => events.keep_alive(),
                    }
                    events
                };
                events = with_scratch(bytes, write).await;
            }
        },
    );
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        // Or nginx would hold the events back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(texts)).into_response()
}
