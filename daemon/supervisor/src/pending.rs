//! A client's request, from its arrival until its last answer.

use axum::body::Bytes;
use berth_api::Rejection;
use berth_protocol::{Answer, RequestError, Tenant};
use berth_translations::ApiError;

use crate::answers::AnswerSender;
use crate::metrics::RequestMeter;

/// A task as a worker takes it.
pub struct WrittenTask {
    pub tenant: Tenant,
    pub line: Bytes,
}

/// The driver holds it until the core grants a worker, and then that worker's connection does. If
/// the worker ends before it has begun on the request, the request goes back to the driver.
pub struct PendingRequest {
    pub model: String,
    /// Kept to the end, since its charge also bounds what the worker holds of it.
    pub task: WrittenTask,
    pub has_begun: bool,
    pub meter: RequestMeter,
    /// Keeps its place in the core. It goes with the worker's last answer and not when the client
    /// has read that, so a client that stops reading holds nothing but its own answer.
    pub guard: Option<Box<dyn Send + Sync>>,
    /// Why its last worker gave it back.
    pub returned_for: Option<String>,
    is_accepted: bool,
    /// Gone once the request is over.
    answers: Option<AnswerSender>,
}

impl PendingRequest {
    pub fn new(
        model: String,
        task: WrittenTask,
        meter: RequestMeter,
        answers: AnswerSender,
    ) -> Self {
        Self {
            model,
            task,
            has_begun: false,
            meter,
            guard: None,
            returned_for: None,
            is_accepted: false,
            answers: Some(answers),
        }
    }

    /// Whether it is not over, and its client is still there.
    pub fn is_open(&self) -> bool {
        (self.answers.as_ref()).is_some_and(|answers| !answers.is_closed())
    }

    pub fn answer(&mut self, answer: Result<Answer, RequestError>) {
        self.meter.record(&answer);
        match answer {
            // A second worker accepts it again.
            Ok(Answer::Accepted { .. }) if std::mem::replace(&mut self.is_accepted, true) => {}
            Ok(Answer::Accepted { .. } | Answer::Delta { .. }) => {
                if let Some(Err(error)) = self
                    .answers
                    .as_ref()
                    .map(|to| to.send(answer.map_err(Into::into)))
                {
                    self.meter
                        .record(&Err(RequestError::Invalid(error.to_string())));
                    self.end(Err(error));
                }
            }
            last => self.end(last.map_err(Into::into)),
        }
    }

    /// Ends it for the cause that its worker has ended for.
    pub fn fail(&mut self, cause: &str) {
        let failure = format!("{} stopped answering: {cause}", self.model);
        self.answer(Err(RequestError::Failed(failure)));
    }

    pub fn reject(&mut self, rejection: Rejection) {
        self.meter.reject(&rejection);
        match (self.returned_for.take(), rejection.to_string()) {
            (None, _) => self.end(Err(rejection.into())),
            (Some(cause), text) if text.contains(&cause) => self.end(Err(ApiError::failed(text))),
            (Some(cause), text) => self.fail(&format!("{cause}\n{text}")),
        }
    }

    /// The guard goes first, so that a client's next request never counts against this one.
    fn end(&mut self, last: Result<Answer, ApiError>) {
        self.guard = None;
        self.answers.take().inspect(|to| drop(to.send(last)));
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        // Only a driver that has stopped lets go of such a one.
        if self.is_open() {
            self.reject(Rejection::Stopping);
        }
    }
}
