//! A child's `main`: reads its job and does it.

use std::fmt::Display;
use std::process::ExitCode;

use berth_ggml::Model;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use serde::Serialize;

use crate::channel::{self, Inbox, Outbox};
use crate::protocol::{Event, Job, Reply};
use crate::{load, probe, pull, pulse, serve, survey};

pub fn run_child() -> ExitCode {
    // A terminal signals the whole process group, but it is for the supervisor to drain and stop us.
    let _ = SigSet::from_iter([Signal::SIGINT, Signal::SIGHUP]).thread_block();
    // A panic on any thread must end the child, or its requests would wait for ever.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    let (mut inbox, outbox) = match channel::open() {
        Ok(channel) => channel,
        Err(error) => {
            tracing::error!("no socket to the supervisor: {error}");
            return ExitCode::FAILURE;
        }
    };
    let (job, pulses) = (inbox.receive(), outbox.clone());
    let progress = Reply::<()>::Progress(());
    match &job {
        Job::Survey { .. } | Job::CheckTokenizer { .. } => {
            pulse::start(None, move || pulses.send(&progress))
        }
        Job::Check { placement, .. } => {
            pulse::start(Some(placement), move || pulses.send(&progress))
        }
        Job::Serve(load) => {
            let _ = prctl::set_name(c"berthd-worker");
            pulse::start(Some(&load.placement), move || pulses.send(&Event::Pulse));
        }
        Job::Probe { .. } | Job::Pull { .. } => {}
    }
    match job {
        Job::Probe { remote } => answer(inbox, &outbox, || probe::probe(remote.as_deref())),
        Job::Survey {
            path,
            wishes,
            kernels,
        } => answer(inbox, &outbox, || survey::survey(&path, &wishes, kernels)),
        Job::CheckTokenizer { path } => answer(inbox, &outbox, || Model::check_tokenizer(&path)),
        Job::Check { path, placement } => answer(inbox, &outbox, || load::check(&path, &placement)),
        Job::Pull { state_dir, request } => answer(inbox, &outbox, || {
            pull::pull(&state_dir, &request, |progress| {
                outbox.send(&Reply::<(), _>::Progress(progress))
            })
        }),
        Job::Serve(load) => match serve::serve(&load, inbox, &outbox) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                outbox.send(&Event::Failed(error.to_string()));
                ExitCode::FAILURE
            }
        },
    }
}

fn answer<T: Serialize, E: Display>(
    mut inbox: Inbox,
    outbox: &Outbox,
    job: impl FnOnce() -> Result<T, E>,
) -> ExitCode {
    // Nothing more is sent, so this only ends the process if the supervisor goes first.
    pulse::spawn_named("commands", move || inbox.receive::<()>());
    let (reply, code): (Reply<T>, _) = match job() {
        Ok(value) => (Reply::Done(value), ExitCode::SUCCESS),
        Err(error) => (Reply::Failed(error.to_string()), ExitCode::FAILURE),
    };
    outbox.send(&reply);
    code
}
