//! The handle through which any tokio task reaches the core.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_api::Rejection;
use berth_config::Config;
use berth_core::{CallerId, Core, CoreReply, CoreRequest, Event, Reconfigured, WorkerId};
use berth_protocol::Answer;
use berth_store::Store;
use berth_translations::ApiError;
use tokio::sync::{mpsc, oneshot, watch};

use crate::answers::{self, AnswerSender, Answers};
use crate::metrics::Metrics;
use crate::pending::{PendingRequest, WrittenTask};

#[derive(Clone)]
pub struct Supervisor {
    pub inbox: mpsc::UnboundedSender<Message>,
    /// `limits.hang`, as it changes.
    pub hang: watch::Receiver<Duration>,
    pub metrics: Arc<Metrics>,
}

pub type ReplySender<T> = oneshot::Sender<Result<T, Rejection>>;

pub enum Message {
    Event(Event),
    /// With the model's name as the client gave it.
    Task(String, WrittenTask, AnswerSender),
    Retry(PendingRequest),
    /// Some request has lost its client.
    ClientLeft,
    Request(CallerId, CoreRequest, ReplySender<CoreReply>),
    Reconfigure(Box<Config>, Vec<WorkerId>, ReplySender<Reconfigured>),
    Look(Box<dyn FnOnce(&Core) + Send>),
}

/// Tells the core when its caller is gone, whether or not there was a reply.
pub struct CallerGuard(pub CallerId, Supervisor);

impl Drop for CallerGuard {
    fn drop(&mut self) {
        self.1.tell(Event::Leave(self.0));
    }
}

impl Supervisor {
    pub fn hang_limit(&self) -> Duration {
        *self.hang.borrow()
    }

    pub fn tell(&self, event: Event) {
        self.send(Message::Event(event));
    }

    /// Returns once the model is loaded and has accepted the task, so that every refusal comes
    /// before a stream begins. Gives the prompt's tokens too.
    pub async fn submit(
        &self,
        model: String,
        task: WrittenTask,
    ) -> Result<(u32, Answers), ApiError> {
        let supervisor = self.clone();
        let (sender, mut answers) = answers::channel(move || supervisor.send(Message::ClientLeft));
        self.send(Message::Task(model, task, sender));
        match answers.next().await? {
            Some(Answer::Accepted { prompt_tokens }) => Ok((prompt_tokens, answers)),
            Some(_) => Err(ApiError::failed("the model's worker answered out of order")),
            None => Err(Rejection::Stopping.into()),
        }
    }

    /// Finds another worker for a request whose own has ended, for this cause, before it began.
    pub fn retry(&self, mut request: PendingRequest, cause: &str) {
        (request.guard, request.returned_for) = (None, Some(cause.into()));
        self.send(Message::Retry(request));
    }

    pub fn new_caller(&self) -> CallerGuard {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        CallerGuard(CallerId(NEXT.fetch_add(1, Ordering::Relaxed)), self.clone())
    }

    /// Dropping the future withdraws the request. A model stays loaded until the guard is dropped.
    pub async fn ask(&self, request: CoreRequest) -> Result<(CoreReply, CallerGuard), Rejection> {
        let guard = self.new_caller();
        let reply = self
            .call(|sender| Message::Request(guard.0, request, sender))
            .await?;
        Ok((reply, guard))
    }

    pub async fn reconfigure(
        &self,
        config: Config,
        unaffected: Vec<WorkerId>,
    ) -> Result<Reconfigured, Rejection> {
        self.call(|sender| Message::Reconfigure(Box::new(config), unaffected, sender))
            .await
    }

    /// Reads the core's state, as it is after everything that it has been told so far.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Core) -> T + Send + 'static,
    ) -> Result<T, Rejection> {
        self.call(|sender| Message::Look(Box::new(|core| drop(sender.send(Ok(look(core)))))))
            .await
    }

    /// Tells the core what the store holds now.
    pub async fn read_store(&self, store: &Store) {
        // One reading at a time, so that an older one never follows a newer.
        static TURN: Mutex<()> = Mutex::new(());
        let (supervisor, store) = (self.clone(), store.clone());
        let read = move || {
            let _turn = TURN.lock();
            let readable = (store.list().into_iter())
                .filter_map(|model| model.inspect_err(|error| tracing::warn!("{error}")).ok());
            supervisor.tell(Event::Pulled(
                readable.map(|model| (model.name, model.path)).collect(),
            ));
        };
        let _ = tokio::task::spawn_blocking(read).await;
    }

    async fn call<T>(
        &self,
        message: impl FnOnce(ReplySender<T>) -> Message,
    ) -> Result<T, Rejection> {
        let (sender, outcome) = oneshot::channel();
        self.send(message(sender));
        outcome.await.map_err(|_| Rejection::Stopping)?
    }

    fn send(&self, message: Message) {
        // Once the core has stopped, dropping the message tells whoever waits for a reply.
        let _ = self.inbox.send(message);
    }
}
