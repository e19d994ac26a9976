//! The worker: loads one model and answers requests until it is stopped.
//!
//! Commands are read on one thread and prompts prepared on another, so that neither a lease nor a
//! running answer waits for a long step or a long prompt.

mod chat;
mod choice;
mod control_tokens;
mod intake;
mod logprobs;
mod runner;
mod sampling;
mod text;

use std::sync::mpsc::{self, Receiver, Sender};

use berth_experts::PinControl;
use berth_protocol::{Answer, Command, Event, Load, Task};

use self::choice::Prepared;
use self::intake::Intake;
use self::runner::Runner;
use crate::channel::{Inbox, Outbox};
use crate::load::LoadedModel;
use crate::{Error, heartbeat};

/// The engine walks templates and schemas by recursion.
const INTAKE_STACK: usize = 64 << 20;

pub fn serve(load: &Load, inbox: Inbox, outbox: &Outbox) -> Result<(), Error> {
    let publisher = outbox.clone();
    let (pins, pin_inbox) = PinControl::new(load.live, move |event| publisher.report(event));
    let mut shown = 0.0;
    let model = LoadedModel::load(load, pin_inbox, &mut |share| {
        berth_ggml::note_progress();
        if share >= shown + 0.01 {
            shown = share;
            outbox.report(Event::Loading(share));
        }
    })?;
    heartbeat::mark_loaded();

    let (weights, usage, shape) = (model.weights().clone(), model.usage(), load.placement.shape);
    let runner = Runner::new(model, shape, pins.clone(), outbox);
    outbox.report(Event::Ready(usage));
    let ((tasks, task_queue), (prepared, prepared_queue)) = (mpsc::channel(), mpsc::channel());
    heartbeat::spawn_named("commands", move || read_commands(inbox, &pins, &tasks));
    std::thread::scope(|scope| {
        let prepare = || {
            prepare(
                Intake::new(&weights, shape.context),
                task_queue,
                prepared,
                outbox,
            )
        };
        let thread = std::thread::Builder::new().name("prepare".into());
        (thread.stack_size(INTAKE_STACK).spawn_scoped(scope, prepare))
            .expect("the system has room for a thread");
        // The scope cannot end while the other thread waits for tasks, so a failure ends the process.
        if let Err(error) = runner.run(&prepared_queue) {
            outbox.report(Event::Failed(error.to_string()));
        }
    });
    Ok(())
}

/// Passes on each task by its id, and `None` to cancel it. Closing that queue stops the worker.
fn read_commands(mut inbox: Inbox, pins: &PinControl, tasks: &Sender<(u64, Option<Box<Task>>)>) {
    loop {
        match inbox.receive() {
            Command::Start { id, task } => drop(tasks.send((id, Some(task)))),
            Command::Cancel { id } => drop(tasks.send((id, None))),
            Command::Update(live) => pins.update(live),
            Command::Stop => return,
        }
    }
}

fn prepare<'m>(
    mut intake: Intake<'m>,
    tasks: Receiver<(u64, Option<Box<Task>>)>,
    runner: Sender<(u64, Option<Prepared<'m>>)>,
    outbox: &Outbox,
) {
    for (id, task) in tasks {
        heartbeat::INTAKE.busy();
        let prepared = task.map(|task| intake.prepare(*task)).transpose();
        heartbeat::INTAKE.idle();
        let say = |answer| outbox.report(Event::Answer { id, answer });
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
