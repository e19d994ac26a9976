//! Runs the steps that the scheduler plans, and samples their outputs.
//!
//! A token goes to its request's sandbox, which works out the next one's mask while the next step
//! runs. A request whose mask is late sits steps out, so it never holds one up for long.

use std::collections::HashMap;
use std::mem;
use std::net::Shutdown;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use berth_experts::PinControl;
use berth_ggml::Batch;
use berth_plan::Placement;
use berth_protocol::{Answer, Counts, Delta, RequestError, WorkerEvent};
use berth_scheduler::{RequestId, Scheduler};

use super::requests::Event;
use super::sampling::{Defaults, Picker};
use super::task::{Choice, Kind, Logits, Task, of_length_one};
use crate::channel::Outbox;
use crate::load::LoadedModel;
use crate::{Error, heartbeat, wire};

const REPORT_EVERY: Duration = Duration::from_millis(250);
/// A mask may be late by this share of its step, or by the least time, without missing the next.
const GRACE: (u32, Duration) = (8, Duration::from_millis(1));
const NO_OUTPUT: &str = "the model gave no output; it may not be made for this kind of request";

pub struct Runner {
    model: LoadedModel,
    scheduler: Scheduler,
    parallel: u32,
    defaults: Defaults,
    pins: PinControl,
    outbox: Outbox,
    tasks: HashMap<u64, Task>,
    /// The requests that had no mask when the last step ended, and until when they are waited for.
    late: (Vec<RequestId>, Instant),
    tokens: u64,
    reported: (Counts, Instant),
}

impl Runner {
    pub fn new(
        model: LoadedModel,
        placement: &Placement,
        pins: PinControl,
        outbox: Outbox,
    ) -> Self {
        let (shape, whole_inputs) = (placement.shape, model.weights().takes_whole_inputs());
        let mut runner = Self {
            scheduler: Scheduler::new(shape, whole_inputs, placement.checkpoints),
            parallel: shape.parallel,
            defaults: Defaults::of(model.weights()),
            model,
            pins,
            outbox,
            tasks: HashMap::new(),
            late: (Vec::new(), Instant::now()),
            tokens: 0,
            reported: (Counts::default(), Instant::now()),
        };
        runner.report_counts();
        runner
    }

    pub fn run(&mut self, events: &Receiver<Event>) -> Result<(), Error> {
        loop {
            let event = match self.late.0.is_empty() {
                true => events.try_recv().ok(),
                false => events
                    .recv_timeout(self.late.1.saturating_duration_since(Instant::now()))
                    .ok(),
            };
            let event = match event {
                Some(event) => event,
                None if self.step()? => continue,
                None => self.rest(events),
            };
            match event {
                Event::Start(id, task) => {
                    self.model.check_files()?;
                    self.tasks.insert(id, *task);
                    (0..self.parallel).for_each(|_| self.start_choice(id));
                }
                Event::Next(request, next) => {
                    self.choice(request)
                        .into_iter()
                        .zip([next])
                        .for_each(|(it, next)| it.next = Some(next));
                    self.sample(request);
                }
                Event::Ended(request) => drop(self.end(request)),
                Event::Cancel(id) => self.cancel(id),
                Event::Stop => return Ok(()),
            }
        }
    }

    fn rest(&mut self, events: &Receiver<Event>) -> Event {
        if self.scheduler.is_idle() {
            self.model.idle();
            self.report_counts();
        }
        heartbeat::ENGINE.idle();
        let event = events.recv().unwrap_or(Event::Stop);
        heartbeat::ENGINE.busy();
        event
    }

    fn choice(&mut self, request: RequestId) -> Option<&mut Choice> {
        self.tasks
            .get_mut(&request.task)?
            .choices
            .get_mut(&request.choice)
    }

    fn start_choice(&mut self, id: u64) {
        if let Some(request) = self
            .tasks
            .get_mut(&id)
            .and_then(|task| task.start_choice(id))
        {
            self.scheduler.enqueue(request);
        }
    }

    /// Gives the task if that was its last choice.
    fn end(&mut self, request: RequestId) -> Option<Task> {
        self.scheduler.finish(request);
        self.late.0.retain(|&other| other != request);
        self.tasks
            .get_mut(&request.task)?
            .choices
            .remove(&request.choice);
        self.start_choice(request.task);
        self.tasks[&request.task]
            .choices
            .is_empty()
            .then(|| self.tasks.remove(&request.task))?
    }

    fn cancel(&mut self, id: u64) {
        self.tasks.remove(&id);
        self.late.0.retain(|request| request.task != id);
        self.scheduler.cancel(id);
    }

    fn fail(&mut self, id: u64, cause: &str) {
        self.say(id, Err(RequestError::Failed(cause.into())));
        if let Some(Kind::Generate(generation)) = self.tasks.get(&id).map(|task| &task.kind) {
            let _ = generation.sandbox.shutdown(Shutdown::Both);
        }
        self.cancel(id);
    }

    /// False if no request can go on.
    fn step(&mut self) -> Result<bool, Error> {
        self.copy_late_logits();
        if self.scheduler.is_idle() {
            return Ok(false);
        }
        // A cached prefix changes the shapes of a prompt's steps, and so how sums are rounded.
        let step = self.scheduler.plan(&mut self.model, !self.pins.is_frozen());
        for (request, cached) in step.begun {
            self.outbox.report(WorkerEvent::Began { id: request.task });
            // The choices of a generation have one prompt, which is counted once.
            let task = &self.tasks[&request.task];
            if request.choice == 0 || matches!(task.kind, Kind::Embed { .. }) {
                task.cached.fetch_add(cached as u32, Ordering::Relaxed);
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
        if batch.is_empty() {
            return Ok(false);
        }
        self.tokens += batch.len() as u64;
        let began = Instant::now();
        self.model.step(batch, step.kind, step.output)?;
        self.late.1 = Instant::now() + (began.elapsed() / GRACE.0).max(GRACE.1);
        if self.reported.1.elapsed() >= REPORT_EVERY {
            self.report_counts();
        }
        for (input, index) in outputs {
            self.take_output(input.request, input.sequence, index);
        }
        Ok(true)
    }

    /// The next step overwrites them.
    fn copy_late_logits(&mut self) {
        for request in mem::take(&mut self.late.0) {
            let task = self
                .tasks
                .get_mut(&request.task)
                .expect("an ended request is not late");
            let logits = &mut task
                .choices
                .get_mut(&request.choice)
                .expect("it runs")
                .logits;
            if let Some(Logits::InContext(index)) = *logits {
                *logits = Some(Logits::Copied(
                    self.model
                        .context()
                        .logits(index)
                        .unwrap_or_default()
                        .into(),
                ));
            }
        }
    }

    /// Gives a request the output at `index` of the last step.
    fn take_output(&mut self, request: RequestId, sequence: u32, index: usize) {
        let RequestId { task: id, choice } = request;
        // Another of the task's choices may have failed in this step.
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        let Kind::Embed { width, .. } = task.kind else {
            task.choices.get_mut(&choice).expect("it runs").logits = Some(Logits::InContext(index));
            self.late.0.push(request);
            return self.sample(request);
        };
        let values = self
            .model
            .context()
            .embedding(sequence, index)
            .ok_or(NO_OUTPUT);
        match values.and_then(|values| of_length_one(&values[..width])) {
            Ok(values) => self.say(
                id,
                Ok(Answer::Delta {
                    choice,
                    delta: Delta::Embedding(values),
                }),
            ),
            Err(cause) => return self.fail(id, cause),
        }
        if let Some(Task {
            mut usage, cached, ..
        }) = self.end(request)
        {
            usage.cached = cached.load(Ordering::Relaxed);
            self.report_counts();
            self.say(id, Ok(Answer::Done { usage }));
        }
    }

    /// Does nothing until the request has both its logits and its mask.
    fn sample(&mut self, request: RequestId) {
        let Some(Task {
            kind: Kind::Generate(generation),
            choices,
            ..
        }) = self.tasks.get_mut(&request.task)
        else {
            return;
        };
        let choice = choices
            .get_mut(&request.choice)
            .filter(|it| it.logits.is_some() && it.next.is_some());
        let Some(Choice {
            picker,
            next,
            logits,
        }) = choice
        else {
            return;
        };
        self.late.0.retain(|&other| other != request);
        let (vocab, next, logits) = (
            self.model.weights().vocab(),
            next.take().unwrap_or_default(),
            logits.take(),
        );
        let logits = match &logits {
            Some(Logits::InContext(index)) => self.model.context().logits(*index),
            Some(Logits::Copied(logits)) => Some(&logits[..]),
            None => None,
        };
        let picker = picker.get_or_insert_with(|| {
            Picker::new(vocab, &self.defaults, &generation.answers, request.choice)
        });
        let logits = logits.filter(|it| !it.is_empty()).ok_or(NO_OUTPUT);
        let sampled =
            match logits.and_then(|logits| picker.pick(vocab, &self.defaults, logits, next)) {
                Ok(sampled) => sampled,
                Err(cause) => return self.fail(request.task, cause),
            };
        let sandbox = generation.sandbox.clone();
        match sampled.token.filter(|_| sampled.finish.is_none()) {
            Some(token) => self.scheduler.advance(request, token),
            // It keeps its place until its answer is out, so a crash fails no more than `parallel`.
            None => self.report_counts(),
        }
        if wire::send(&sandbox, &sampled, &[]).is_err() {
            // The request's thread then ends it.
            let _ = sandbox.shutdown(Shutdown::Both);
        }
    }

    fn say(&self, id: u64, answer: Result<Answer, RequestError>) {
        self.outbox.report(WorkerEvent::Answer { id, answer });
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
