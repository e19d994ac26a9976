//! A child's `main`: reads its job and does it.

use std::fmt::Display;
use std::process::ExitCode;

use berth_protocol::{Job, JobReply, WorkerEvent};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use serde::Serialize;

use crate::channel::{self, Outbox};
use crate::kv_trial::KvTrial;
use crate::{Error, heartbeat, load, probe, pull, sandbox, serve};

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
    let (beats, progress) = (outbox.clone(), Some(JobReply::<()>::Progress(())));
    match inbox.receive() {
        Job::Probe { remote } => {
            heartbeat::start(None, beats, None::<()>);
            answer(&outbox, probe::probe(remote.as_deref()))
        }
        Job::Survey(spec) => {
            let trial = KvTrial::start(&spec).map_err(Error::Fork);
            heartbeat::start(None, beats, progress);
            answer(&outbox, trial.and_then(|trial| trial.survey(&spec)))
        }
        Job::CheckTokenizer(spec) => {
            heartbeat::start(None, beats, progress);
            answer(&outbox, load::check_tokenizer(&spec))
        }
        Job::DryRun(spec, placement) => {
            heartbeat::start(Some(&placement), beats, progress);
            answer(&outbox, load::dry_run(&spec, &placement))
        }
        Job::Pull { state_dir, request } => {
            heartbeat::start(None, beats, None::<()>);
            let progress = |progress| outbox.send(&JobReply::<(), _>::Progress(progress));
            answer(&outbox, pull::pull(&state_dir, &request, progress))
        }
        // It has no heartbeat, as it must have no other thread.
        Job::ForkServer(path) => {
            sandbox::serve_forks(&path, inbox.socket()).unwrap_or(ExitCode::FAILURE)
        }
        Job::Serve(load) => {
            let _ = prctl::set_name(c"berthd-worker");
            heartbeat::start(Some(&load.placement), beats, Some(WorkerEvent::Heartbeat));
            match serve::serve(&load, inbox, &outbox) {
                Ok(()) => ExitCode::SUCCESS,
                Err(error) => {
                    outbox.send(&WorkerEvent::Failed(error.to_string()));
                    ExitCode::FAILURE
                }
            }
        }
    }
}

fn answer<T: Serialize, E: Display>(outbox: &Outbox, outcome: Result<T, E>) -> ExitCode {
    let (reply, code): (JobReply<T>, _) = match outcome {
        Ok(value) => (JobReply::Done(value), ExitCode::SUCCESS),
        Err(error) => (JobReply::Failed(error.to_string()), ExitCode::FAILURE),
    };
    outbox.send(&reply);
    code
}
