//! A request's sandbox: the process that runs all that a client's or a file's data could make slow,
//! large or deep. That is its template, tokenizer and grammar, and the parser of its answer.
//!
//! A worker has threads and a GPU, so it cannot fork. Its fork server has only the tokenizer.

mod chat;
mod control_tokens;
mod prepare;
mod text;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{io, thread};

use berth_ggml::Model;
use berth_protocol::{JobReply, RequestError};
use berth_sandbox::{give_back_heap, give_way, limit_memory, limit_time, own_memory};
use nix::sys::prctl;

use self::chat::{Guide, Tokenizer};
use self::prepare::Preparer;
use crate::wire::{self, Limits, Order, Report, STACK, Sampled, Setup, Stage};

/// For the fork server's own copy of what a sandbox has built in less.
const KEEPING: Limits = Limits {
    memory: 256 << 20,
    time: Duration::ZERO,
    is_large: false,
};

/// Says whether the tokenizer could be built, and then takes orders until the socket closes.
pub fn serve_forks(path: &Path, worker: &UnixStream) -> io::Result<ExitCode> {
    let _ = prctl::set_name(c"berthd-forks");
    let model = match Model::load_tokenizer(path) {
        Ok(model) => model,
        Err(error) => {
            wire::send(worker, &JobReply::<()>::Failed(error.to_string()), &[])?;
            return Ok(ExitCode::FAILURE);
        }
    };
    let tokenizer = Tokenizer::new(&model);
    let mut preparer = Preparer::new(&tokenizer);
    give_back_heap();
    wire::send(worker, &JobReply::<()>::Done(()), &[])?;
    loop {
        match wire::receive(worker)?.0 {
            Order::Fork => {
                let socket = berth_sandbox::take_socket(worker)?;
                let to_tell = socket.try_clone()?;
                if let Err(error) =
                    berth_sandbox::fork(socket, |socket| drop(serve(&mut preparer, socket)))
                {
                    let _ = Report::Failed(RequestError::Failed(format!(
                        "cannot start a process for the request: {error}"
                    )))
                    .send(&to_tell);
                }
            }
            Order::Keep(needs) => {
                within(KEEPING, || preparer.keep(&needs))?;
                limit_memory(None)?;
                give_back_heap();
            }
        }
    }
}

fn within<T: Send>(limits: Limits, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    limit_time(limits.time);
    limit_memory(Some(limits.memory + STACK as u64))?;
    thread::scope(|scope| {
        let thread = thread::Builder::new()
            .stack_size(STACK)
            .spawn_scoped(scope, || {
                if limits.is_large {
                    give_way();
                }
                work()
            });
        Ok(thread?.join().expect("a panic aborts"))
    })
}

fn serve(preparer: &mut Preparer, worker: &UnixStream) -> io::Result<()> {
    let _ = prctl::set_name(c"berthd-request");
    let at_start = own_memory()?;
    let (
        Setup {
            model,
            defaults,
            limits,
        },
        text,
    ) = wire::receive(worker)?;
    let prepared = within(limits, move || {
        let task = serde_json::from_slice(&text).expect("the supervisor has written it");
        drop(text);
        let enter = |stage| drop(Report::Stage(stage).send(worker));
        preparer.prepare(task, &model, &defaults, &enter)
    })?;
    let (work, guide, needs) = match prepared {
        // The worker words it, as it does any other death.
        Err(error) if error.to_string().contains("std::bad_alloc") => return Ok(()),
        Err(error) => return Report::Failed(error).send(worker),
        Ok(prepared) => prepared,
    };
    let first = guide.map(|mut guide| Ok((guide.next()?, guide)));
    let first = match first.transpose() {
        Ok(first) => first,
        Err(error) => return Report::Failed(RequestError::Invalid(error)).send(worker),
    };
    if limits.is_large {
        give_back_heap();
    }
    let memory = own_memory()?.saturating_sub(at_start);
    Report::Prepared {
        work,
        needs,
        memory,
    }
    .send(worker)?;
    let Some((next, guide)) = first else {
        return Ok(());
    };
    Report::First(next).send(worker)?;
    Report::Stage(Stage::Answer).send(worker)?;
    follow(&guide, limits, worker)
}

/// Takes each token while the worker runs the step after it.
fn follow(at_start: &Guide, limits: Limits, worker: &UnixStream) -> io::Result<()> {
    let mut guides = HashMap::new();
    loop {
        let (sampled @ Sampled { choice, .. }, _) = wire::receive(worker)?;
        limit_time(limits.time);
        let guide = guides.entry(choice).or_insert_with(|| at_start.clone());
        let report = guide.report(sampled);
        if let Report::Ended { .. } = report {
            guides.remove(&choice);
        }
        report.send(worker)?;
    }
}
