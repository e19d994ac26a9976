//! Runs the steps that the scheduler plans, and sends what they bring.

use std::collections::HashMap;
use std::mem;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use berth_experts::PinControl;
use berth_ggml::Batch;
use berth_plan::ContextShape;
use berth_protocol::{Answer, Counts, Delta, RequestError, WorkerEvent};
use berth_scheduler::{Output, Request, RequestId, Scheduler};

use super::choice::{OutputHandler, Prepared};
use crate::channel::Outbox;
use crate::load::LoadedModel;
use crate::{Error, heartbeat};

const REPORT_EVERY: Duration = Duration::from_millis(250);

pub struct Runner<'m> {
    model: LoadedModel,
    scheduler: Scheduler,
    pins: PinControl,
    outbox: &'m Outbox,
    /// A choice leaves its task when it ends, and the last one ends the task.
    tasks: HashMap<u64, Prepared<'m>>,
    tokens: u64,
    reported: (Counts, Instant),
}

impl<'m> Runner<'m> {
    pub fn new(
        model: LoadedModel,
        shape: ContextShape,
        pins: PinControl,
        outbox: &'m Outbox,
    ) -> Self {
        let mut runner = Self {
            scheduler: Scheduler::new(shape, model.weights().takes_whole_inputs()),
            model,
            pins,
            outbox,
            tasks: HashMap::new(),
            tokens: 0,
            reported: (Counts::default(), Instant::now()),
        };
        runner.report_counts();
        runner
    }

    /// Takes each task by its id, and `None` to cancel it, until the queue closes.
    pub fn run(&mut self, queue: &Receiver<(u64, Option<Prepared<'m>>)>) -> Result<(), Error> {
        loop {
            let next = if self.scheduler.is_idle() {
                self.model.idle();
                self.report_counts();
                heartbeat::ENGINE.idle();
                queue.recv().or(Err(TryRecvError::Disconnected))
            } else {
                queue.try_recv()
            };
            heartbeat::ENGINE.busy();
            match next {
                Ok((id, Some(task))) => self.enqueue(id, task)?,
                Ok((id, None)) => self.cancel(id),
                Err(TryRecvError::Empty) => self.step()?,
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
        }
    }

    fn enqueue(&mut self, id: u64, mut task: Prepared<'m>) -> Result<(), Error> {
        self.model.check_files()?;
        for (&index, choice) in &mut task.choices {
            let (output, tokens_left) = match &choice.handler {
                OutputHandler::Generate(generator) => (Output::Logits, generator.tokens_left()),
                OutputHandler::Embedding(_) => (Output::Embedding, 0),
            };
            self.scheduler.enqueue(Request {
                id: RequestId {
                    task: id,
                    choice: index,
                },
                tokens: mem::take(&mut choice.prompt),
                tokens_left,
                output,
            });
        }
        self.tasks.insert(id, task);
        Ok(())
    }

    fn cancel(&mut self, id: u64) {
        self.tasks.remove(&id);
        self.scheduler.cancel(id);
    }

    fn step(&mut self) -> Result<(), Error> {
        // A cached prefix changes the shapes of a prompt's steps, and so how sums are rounded.
        let step = self.scheduler.plan(&mut self.model, !self.pins.is_frozen());
        for (request, cached) in step.begun {
            self.outbox.report(WorkerEvent::Began { id: request.task });
            // The choices of a generation have one prompt, which is counted once.
            let task = self.tasks.get_mut(&request.task).expect("it has a request");
            if request.choice == 0
                || matches!(
                    task.choices[&request.choice].handler,
                    OutputHandler::Embedding(_)
                )
            {
                task.usage.cached += cached as u32;
            }
        }
        let (mut batch, mut outputs) = (Batch::default(), Vec::new());
        for input in &step.inputs {
            for (index, &token) in input.tokens.iter().enumerate() {
                let wants_output = index + input.outputs >= input.tokens.len();
                batch.push(token, input.sequence, input.position + index, wants_output);
            }
            outputs.extend((input.outputs > 0).then_some((input, batch.len() - 1)));
        }
        self.tokens += batch.len() as u64;
        self.model.step(batch, step.kind, step.output)?;
        if self.reported.1.elapsed() >= REPORT_EVERY {
            self.report_counts();
        }
        for (input, index) in outputs {
            self.take_output(input.request, input.sequence, index)?;
        }
        Ok(())
    }

    /// Gives a request the output at `index` of the last step.
    fn take_output(
        &mut self,
        request: RequestId,
        sequence: u32,
        index: usize,
    ) -> Result<(), Error> {
        let (RequestId { task: id, choice }, outbox) = (request, self.outbox);
        let say = |answer| outbox.report(WorkerEvent::Answer { id, answer });
        // Another of the task's choices may have failed in this step.
        let Some(task) = self.tasks.get_mut(&id) else {
            return Ok(());
        };
        let handler = &mut task.choices.get_mut(&choice).expect("it runs").handler;
        let (token, deltas) = match handler.advance(self.model.context(), sequence, index) {
            Ok(advanced) => advanced,
            Err(cause) => {
                say(Err(RequestError::Failed(cause.into())));
                self.cancel(id);
                return Ok(());
            }
        };
        let is_over = deltas.last().is_some_and(Delta::is_last);
        (deltas.into_iter()).for_each(|delta| say(Ok(Answer::Delta { choice, delta })));
        if let Some(token) = token.filter(|_| !is_over) {
            self.scheduler.advance(request, token);
            return Ok(());
        }
        self.scheduler.finish(request);
        if let Some(usage) = task.end(choice) {
            self.tasks.remove(&id);
            self.model.check_files()?;
            self.report_counts();
            say(Ok(Answer::Done { usage }));
        }
        Ok(())
    }

    fn report_counts(&mut self) {
        let executor = self.model.executor();
        let counts = Counts {
            tokens: self.tokens,
            cache: executor.has_cache().then(|| executor.counts()),
        };
        if mem::replace(&mut self.reported, (counts, Instant::now())).0 != counts {
            self.outbox.report(WorkerEvent::Counts(counts));
        }
    }
}
