//! Takes a request to its model's worker, and on to the next if that one ends before it begins.

use berth_engine::protocol::{Answer, Task};

use crate::children::{Attempt, Delivery, Errand};
use crate::core::{Ask, Core, Denial};
use crate::metrics::RequestMeter;
use crate::supervisor::Supervisor;

/// One request's answers. Dropping it cancels the request.
pub struct Answers {
    supervisor: Supervisor,
    model: String,
    /// The request, while no worker has it.
    waiting: Option<Errand>,
    attempt: Option<Attempt>,
    /// Why its last worker gave it back.
    setback: String,
    is_accepted: bool,
}

impl Answers {
    /// Returns once a worker has the task. `name` is the client's word for the model.
    pub async fn start(supervisor: &Supervisor, name: String, task: Task) -> Result<Self, Denial> {
        let find = |core: &Core| {
            let model = core.real_name(name);
            match core.model_config(&model) {
                Some(_) => Ok(model),
                None => Err(core.unknown(&model)),
            }
        };
        let found = supervisor.look(find).await?;
        let model = found.inspect_err(|_| _ = supervisor.metrics.unknown_models.inc())?;
        let errand = Errand {
            task: Some(Box::new(task)),
            meter: RequestMeter::new(supervisor.metrics.of(&model)),
            is_suspect: false,
        };
        let mut answers = Self {
            supervisor: supervisor.clone(),
            model,
            waiting: Some(errand),
            attempt: None,
            setback: String::new(),
            is_accepted: false,
        };
        answers.attempt().await?;
        Ok(answers)
    }

    /// Cancelling it loses no answer, but does lose a place in the queue for the next worker.
    pub async fn next(&mut self) -> Answer {
        loop {
            let delivery = match self.attempt().await {
                Ok(attempt) => attempt.next().await,
                Err(denial) => return Answer::Failed(self.explain(&denial)),
            };
            match delivery {
                Delivery::Answer(Answer::Accepted { .. }) if self.is_accepted => {}
                Delivery::Answer(answer) => {
                    self.is_accepted = true;
                    return answer;
                }
                Delivery::Returned(errand, cause) => {
                    (self.waiting, self.setback) = (Some(errand), cause);
                }
            }
        }
    }

    /// Waits for a worker, where the request has none.
    async fn attempt(&mut self) -> Result<&mut Attempt, Denial> {
        if let Some(errand) = &mut self.waiting {
            let model = self.model.clone();
            let granted = self.supervisor.ask(Ask::Answer { model }).await;
            let granted = granted.inspect_err(|denial| errand.meter.deny(denial))?;
            let (worker, defaults) = granted.worker.clone().ok_or(Denial::Stopping)?;
            let start = |errand| worker.start(errand, &defaults, Box::new(granted));
            self.attempt = self.waiting.take().map(start);
        }
        Ok(self.attempt.as_mut().expect("a request waits or is tried"))
    }

    fn explain(&self, denial: &Denial) -> String {
        let Self { model, setback, .. } = self;
        match denial.to_string() {
            denial if denial.contains(setback) => denial,
            denial => format!("{model} stopped answering: {setback}\n{denial}"),
        }
    }
}
