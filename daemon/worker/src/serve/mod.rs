//! The worker: loads one model and answers requests until it is stopped.
//!
//! Commands are read on a thread that parses no task, so that neither a lease nor a cancel waits
//! for a long step or a long prompt.

mod allowance;
mod fork_server;
mod logprobs;
mod requests;
mod runner;
pub mod sampling;
mod task;

use std::sync::{Arc, mpsc};
use std::thread;

use berth_experts::PinControl;
use berth_protocol::{Command, Load, WorkerEvent};
use berth_store::ModelFiles;

use self::fork_server::ForkServer;
use self::requests::{Event, Requests};
use self::runner::Runner;
use crate::channel::{Inbox, Outbox, kill_self};
use crate::load::LoadedModel;
use crate::{Error, heartbeat};

pub fn serve(load: &Load, inbox: Inbox, outbox: &Outbox) -> Result<(), Error> {
    let publisher = outbox.clone();
    let (pins, pin_inbox) = PinControl::new(load.live, move |event| publisher.report(event));
    let files = ModelFiles::open(&load.spec.parts.main)?;
    let mut server = ForkServer::start(files.path()).map_err(Error::ForkServer)?;
    let mut shown = 0.0;
    let model = LoadedModel::load(load, pin_inbox, &mut |share| {
        berth_ggml::note_progress();
        if share >= shown + 0.01 {
            shown = share;
            outbox.report(WorkerEvent::Loading(share));
        }
    })?;
    server.wait_until_ready()?;
    // The two processes have each opened the path for themselves.
    if let Some(shard) = files.stamp().changed_shard() {
        return Err(Error::ChangedWhileLoading(shard.into()));
    }
    heartbeat::mark_loaded();

    let (usage, (to_runner, events)) = (model.usage(), mpsc::channel());
    let requests = Arc::new(Requests {
        server,
        model: model.facts(),
        runner: to_runner,
        outbox: outbox.clone(),
        open: Default::default(),
        changed: Default::default(),
    });
    let mut runner = Runner::new(model, &load.placement, pins.clone(), outbox.clone());
    outbox.report(WorkerEvent::Ready(usage));
    let reading = thread::Builder::new().name("commands".into());
    reading
        .spawn(move || read_commands(inbox, &pins, &requests))
        .expect("the system has room for a thread");
    // The cause goes first, since freeing a broken device's memory may hang.
    let outcome = runner
        .run(&events)
        .inspect_err(|error| outbox.send(&WorkerEvent::Failed(error.to_string())));
    drop(runner);
    outcome.unwrap_or_else(|_| kill_self());
    Ok(())
}

fn read_commands(mut inbox: Inbox, pins: &PinControl, requests: &Arc<Requests>) {
    loop {
        match inbox.receive() {
            Command::Start {
                id,
                tenant,
                defaults,
            } => requests.start(id, tenant, defaults, inbox.line()),
            Command::Cancel { id } => requests.cancel(id),
            Command::Update(live) => pins.update(live),
            Command::Stop => return requests.tell(Event::Stop),
        }
    }
}
