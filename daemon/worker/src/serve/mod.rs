//! The worker: loads one model and answers requests until it is stopped.
//!
//! Commands are read on one thread and prompts prepared on another, so that neither a lease nor a
//! running answer waits for a long step or a long prompt.

mod chat;
mod choice;
mod control_tokens;
mod logprobs;
mod prepare;
mod runner;
mod sampling;
mod text;

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use berth_experts::PinControl;
use berth_protocol::{Answer, Command, Load, Task, WorkerEvent};

use self::choice::Prepared;
use self::prepare::Preparer;
use self::runner::Runner;
use crate::channel::{Inbox, Outbox, kill_self};
use crate::load::LoadedModel;
use crate::{Error, heartbeat};

/// The engine walks templates and schemas by recursion.
const PREPARER_STACK: usize = 64 << 20;

pub fn serve(load: &Load, inbox: Inbox, outbox: &Outbox) -> Result<(), Error> {
    let publisher = outbox.clone();
    let (pins, pin_inbox) = PinControl::new(load.live, move |event| publisher.report(event));
    let mut shown = 0.0;
    let model = LoadedModel::load(load, pin_inbox, &mut |share| {
        berth_ggml::note_progress();
        if share >= shown + 0.01 {
            shown = share;
            outbox.report(WorkerEvent::Loading(share));
        }
    })?;
    heartbeat::mark_loaded();

    let (weights, usage, shape) = (model.weights().clone(), model.usage(), load.placement.shape);
    let mut runner = Runner::new(model, shape, pins.clone(), outbox);
    outbox.report(WorkerEvent::Ready(usage));
    let ((tasks, task_queue), (prepared, prepared_queue)) = (mpsc::channel(), mpsc::channel());
    let cancels = prepared.clone();
    thread::scope(|scope| {
        let read = move || read_commands(inbox, &pins, &tasks, &cancels);
        let preparer = || Preparer::new(&weights, shape.context);
        let prepare = move || prepare(preparer(), task_queue, prepared, outbox);
        let named = |name: &str| thread::Builder::new().name(name.into());
        let (reading, preparing) = (
            named("commands"),
            named("prepare").stack_size(PREPARER_STACK),
        );
        (reading.spawn_scoped(scope, read))
            .and(preparing.spawn_scoped(scope, prepare))
            .expect("the system has room for a thread");
        let outcome = runner.run(&prepared_queue);
        // The cause goes first, since freeing a broken device's memory may hang.
        let outcome =
            outcome.inspect_err(|error| outbox.send(&WorkerEvent::Failed(error.to_string())));
        drop(runner);
        // The scope cannot end while the other threads wait for commands.
        outcome.unwrap_or_else(|_| kill_self());
    });
    Ok(())
}

/// Passes on each task by its id, and `None` to cancel it. Closing the queues stops the worker.
fn read_commands(
    mut inbox: Inbox,
    pins: &PinControl,
    tasks: &Sender<(u64, Option<Box<Task>>)>,
    runner: &Sender<(u64, Option<Prepared>)>,
) {
    loop {
        match inbox.receive() {
            Command::Start { id, task } => drop(tasks.send((id, Some(task)))),
            // A running task ends at once. One that is not yet prepared needs the cancel behind it.
            Command::Cancel { id } => drop((runner.send((id, None)), tasks.send((id, None)))),
            Command::Update(live) => pins.update(live),
            Command::Stop => return,
        }
    }
}

fn prepare<'m>(
    mut preparer: Preparer<'m>,
    tasks: Receiver<(u64, Option<Box<Task>>)>,
    runner: Sender<(u64, Option<Prepared<'m>>)>,
    outbox: &Outbox,
) {
    for (id, task) in tasks {
        heartbeat::PREPARER.busy();
        let prepared = task.map(|task| preparer.prepare(*task)).transpose();
        heartbeat::PREPARER.idle();
        let say = |answer| outbox.report(WorkerEvent::Answer { id, answer });
        match prepared {
            Ok(None) => drop(runner.send((id, None))),
            Ok(Some(task)) => {
                let (usage, prompt_tokens) = (task.usage, task.usage.prompt);
                say(Ok(Answer::Accepted { prompt_tokens }));
                match task.choices.is_empty() {
                    true => say(Ok(Answer::Done { usage })),
                    false => drop(runner.send((id, Some(task)))),
                }
            }
            Err(error) => say(Err(error)),
        }
    }
}
