//! The worker: loads one model and answers requests until it is stopped.
//!
//! Commands are read on one thread and prompts tokenised on another, so that neither a lease nor
//! a running answer waits for a long step or a long prompt.

mod batching;
mod control_tokens;
mod intake;
mod logprobs;
mod report;
mod request;
mod text;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use berth_experts::{Executor, Streaming};
use berth_ggml::LoadMode;

use self::batching::Batcher;
use self::intake::Intake;
use self::report::Reporter;
use self::request::Request;
use crate::Error;
use crate::channel::{Inbox, Outbox};
use crate::load::{Placed, Running};
use crate::protocol::{Answer, Command, Event, Load, Tuning};

/// The engine's share of the progress bar; the executor has the rest.
const ENGINE_SHARE: f32 = 0.7;

enum Order {
    Start(Box<Request>),
    Cancel(u64),
}

pub fn serve(load: &Load, inbox: Inbox, outbox: &Outbox) -> Result<(), Error> {
    let (commands, command_queue) = mpsc::channel();
    let (tunings, tuning_queue) = mpsc::channel();
    std::thread::spawn(move || read_commands(inbox, &commands, &tunings));

    let mut shown = 0.0;
    let mut progress = |share: f32| {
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

    let reporter = Arc::new(Reporter::new(&executor, outbox.clone()));
    outbox.send(&Event::Ready {
        usage: placed.usage(&context, executor.held()),
        stats: reporter.stats(),
    });
    let watcher = reporter.clone();
    std::thread::spawn(move || watcher.watch(&tuning_queue));

    let shape = load.placement.shape;
    let intake = Intake::new(&placed.model, shape.context);
    let mut batcher = Batcher::new(context, placed.model.vocab(), shape);
    let (orders, order_queue) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || take_in(&intake, &command_queue, &orders, outbox));
        if let Err(error) = run(&mut batcher, &mut executor, &order_queue, &reporter, outbox) {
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

fn take_in(intake: &Intake, commands: &Receiver<Command>, orders: &Sender<Order>, outbox: &Outbox) {
    for command in commands {
        let order = match command {
            Command::Generate { id, request } => match intake.prepare(id, *request) {
                Ok(request) => {
                    outbox.send(&Event::Answer {
                        id,
                        answer: Answer::Accepted,
                    });
                    Order::Start(Box::new(request))
                }
                Err(refusal) => {
                    outbox.send(&Event::Answer {
                        id,
                        answer: Answer::Refused(refusal),
                    });
                    continue;
                }
            },
            Command::Cancel { id } => Order::Cancel(id),
            Command::Tune(_) => unreachable!("the reader hands these to the reporter"),
            // Closing the queue is the order to stop.
            Command::Stop => return,
        };
        let _ = orders.send(order);
    }
}

fn run(
    batcher: &mut Batcher,
    executor: &mut Executor,
    orders: &Receiver<Order>,
    reporter: &Reporter,
    outbox: &Outbox,
) -> Result<(), Error> {
    loop {
        let order = if batcher.is_idle() {
            executor.follow();
            orders.recv().or(Err(TryRecvError::Disconnected))
        } else {
            orders.try_recv()
        };
        match order {
            Ok(Order::Start(request)) => batcher.enqueue(*request),
            Ok(Order::Cancel(id)) => batcher.cancel(id),
            Err(TryRecvError::Disconnected) => return Ok(()),
            Err(TryRecvError::Empty) => {
                // A cached prefix changes the shapes of a prompt's steps, and so how sums are rounded.
                let reuse_prefixes = !executor.handle().is_frozen();
                let step = batcher.step(reuse_prefixes).map_err(|error| {
                    executor
                        .take_error()
                        .map_or(Error::Engine(error), Error::Experts)
                })?;
                executor.tend();
                reporter.count(step.tokens, executor.counts());
                for (id, answer) in step.answers {
                    if matches!(answer, Answer::Done { .. }) {
                        reporter.report();
                    }
                    outbox.send(&Event::Answer { id, answer });
                }
            }
        }
    }
}
