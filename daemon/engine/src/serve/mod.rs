//! The worker: loads one model and answers requests until it is stopped.
//!
//! Commands are read on one thread and prompts tokenised on another, so that neither a lease nor
//! a running answer waits for a long step or a long prompt.

mod batching;
mod chat;
mod control_tokens;
mod file_guard;
mod intake;
mod logprobs;
mod report;
mod request;
mod sampling;
mod tasks;
mod text;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use berth_experts::{Executor, Streaming};
use berth_ggml::LoadMode;

use self::batching::Batcher;
use self::file_guard::FileGuard;
use self::intake::{Intake, Prepared};
use self::report::Reporter;

use crate::channel::{Inbox, Outbox};
use crate::load::{Placed, Running};
use crate::protocol::{Answer, Command, Event, Load, TokenUsage, Tuning};
use crate::{Error, pulse};

/// The engine's share of the progress bar; the executor has the rest.
const ENGINE_SHARE: f32 = 0.7;

/// The engine walks templates and schemas by recursion.
const INTAKE_STACK: usize = 64 << 20;

enum Order<'m> {
    Start(u64, Prepared<'m>),
    Cancel(u64),
}

pub fn serve(load: &Load, inbox: Inbox, outbox: &Outbox) -> Result<(), Error> {
    let (commands, command_queue) = mpsc::channel();
    let (tunings, tuning_queue) = mpsc::channel();
    pulse::spawn_named("commands", move || {
        read_commands(inbox, &commands, &tunings)
    });

    let mut shown = 0.0;
    let mut progress = |share: f32| {
        berth_ggml::note_progress();
        if share >= shown + 0.01 {
            shown = share;
            outbox.send(&Event::Loading(share));
        }
    };
    let mode = if load.mmap {
        LoadMode::Map
    } else {
        LoadMode::Copy
    };
    let placed = Placed::load(
        &load.path,
        &load.placement,
        mode,
        load.kernels,
        &mut |share| progress(share * ENGINE_SHARE),
    )?;
    let context = placed.context(load.threads)?;
    let running = Running {
        threads: load.threads,

        tuning: load.tuning,
        streaming: Streaming::Measured,
        heat_dir: Some(&load.heat_dir),
    };
    let mut executor = placed.executor(&context, running, &mut |share| {
        progress(ENGINE_SHARE + share * (1.0 - ENGINE_SHARE))
    })?;

    let mut files = FileGuard::new(&placed.files, load.mmap)?;
    pulse::mark_loaded();
    let reporter = Arc::new(Reporter::new(&executor, outbox.clone()));
    outbox.send(&Event::Ready {
        usage: placed.usage(&context, executor.held()),
        stats: reporter.stats(),
    });
    let watcher = reporter.clone();
    pulse::spawn_named("reporter", move || watcher.watch(&tuning_queue));

    let shape = load.placement.shape;
    let intake = Intake::new(&placed.model, shape.context);
    let mut batcher = Batcher::new(context, shape, placed.model.takes_whole_inputs());
    let (orders, order_queue) = mpsc::channel();
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .name("intake".into())
            .stack_size(INTAKE_STACK)
            .spawn_scoped(scope, move || {
                take_in(intake, &command_queue, &orders, outbox)
            })
            .expect("a thread for the intake");
        if let Err(error) = run(
            &mut batcher,
            &mut executor,
            &mut files,
            &order_queue,
            &reporter,
            outbox,
        ) {
            // The scope cannot end while the intake waits for commands.
            drop(executor);
            report::fail(outbox, &error);
        }
    });
    Ok(())
}

fn read_commands(mut inbox: Inbox, commands: &Sender<Command>, tunings: &Sender<Tuning>) {
    loop {
        // A receiver is gone only when the process is about to end.
        match inbox.receive() {
            Command::Tune(tuning) => drop(tunings.send(tuning)),
            command => drop(commands.send(command)),
        }
    }
}

fn take_in<'m>(
    mut intake: Intake<'m>,
    commands: &Receiver<Command>,
    orders: &Sender<Order<'m>>,
    outbox: &Outbox,
) {
    for command in commands {
        let order = match command {
            Command::Start { id, task } => {
                let say = |answer| outbox.send(&Event::Answer { id, answer });
                let task = match pulse::INTAKE.switched(|| intake.prepare(id, *task)) {
                    Ok(task) => task,
                    Err(refusal) => {
                        say(Answer::Refused(refusal));
                        continue;
                    }
                };
                let prompt = task.prompt_tokens;
                say(Answer::Accepted {
                    prompt_tokens: prompt,
                });
                if task.requests.is_empty() {
                    say(Answer::Done {
                        usage: TokenUsage {
                            prompt,
                            ..TokenUsage::default()
                        },
                    });
                    continue;
                }
                Order::Start(id, task)
            }
            Command::Cancel { id } => Order::Cancel(id),
            Command::Tune(_) => unreachable!("the reader hands these to the reporter"),
            // Closing the queue is the order to stop.
            Command::Stop => return,
        };
        let _ = orders.send(order);
    }
}

fn run<'m>(
    batcher: &mut Batcher<'m>,
    executor: &mut Executor,
    files: &mut FileGuard,
    orders: &Receiver<Order<'m>>,
    reporter: &Reporter,
    outbox: &Outbox,
) -> Result<(), Error> {
    let handle = executor.handle();
    loop {
        handle.set_busy(!batcher.is_idle());
        let order = if batcher.is_idle() {
            executor.follow();
            pulse::ENGINE
                .switched(|| orders.recv())
                .or(Err(TryRecvError::Disconnected))
        } else {
            orders.try_recv()
        };
        match order {
            Ok(Order::Start(id, task)) => {
                files.check()?;
                batcher.enqueue(id, task);
            }
            Ok(Order::Cancel(id)) => batcher.cancel(id),
            Err(TryRecvError::Disconnected) => return Ok(()),
            Err(TryRecvError::Empty) => {
                // A cached prefix changes the shapes of a prompt's steps, and so how sums are rounded.
                let reuse_prefixes = !handle.is_frozen();
                let begins = |id| outbox.send(&Event::Began { id });
                let step = batcher.step(reuse_prefixes, begins).map_err(|error| {
                    executor
                        .take_error()
                        .map_or(Error::Engine(error), Error::Experts)
                })?;
                berth_ggml::note_progress();
                files.check_now_and_then()?;
                executor.tend();
                reporter.count(step.tokens, executor.counts());
                for (id, answer) in step.answers {
                    if matches!(answer, Answer::Done { .. }) {
                        files.check()?;
                        reporter.report();
                    }
                    outbox.send(&Event::Answer { id, answer });
                }
            }
        }
    }
}
