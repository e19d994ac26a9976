//! Where the log goes: to the journal with its fields, or to standard error as text.
//!
//! Either can stop taking lines. So only one thread writes to it, from a queue that drops what it
//! has no room for.

use std::fmt::{Debug, Write};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{env, io, thread};

use berth_supervisor::DROPPED_LOG_LINES;
use nix::sys::stat::fstat;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::fmt::SubscriberBuilder;
use tracing_subscriber::fmt::format::{DefaultFields, Format};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

const QUEUED_LINES: usize = 4096;
const FLUSH_WAIT: Duration = Duration::from_secs(1);

pub struct Log {
    pub is_journal: bool,
    queue: SyncSender<Entry>,
}

enum Entry {
    Line(Line),
    /// Is dropped once all before it are written.
    Flush(#[expect(dead_code, reason = "it is held for its drop")] SyncSender<()>),
}

struct Line {
    level: Level,
    model: Option<String>,
    message: String,
}

struct Queue(SyncSender<Entry>);

impl Log {
    pub fn start(level: LevelFilter) -> Self {
        let journal = stderr_is_journal()
            .then(tracing_journald::layer)
            .transpose();
        let (is_journal, closed) = (
            matches!(journal, Ok(Some(_))),
            journal.as_ref().err().map(ToString::to_string),
        );
        let destination = match journal {
            Ok(Some(journal)) => {
                // The crate's defaults would make every routine line a notice, which is shown in bold.
                let priorities = PriorityMappings {
                    info: Priority::Informational,
                    debug: Priority::Debug,
                    ..PriorityMappings::new()
                };
                let journal = journal
                    .with_field_prefix(None)
                    .with_priority_mappings(priorities);
                Dispatch::new(tracing_subscriber::registry().with(level).with(journal))
            }
            _ => Dispatch::new(text(level).finish()),
        };
        let (queue, entries) = mpsc::sync_channel(QUEUED_LINES);
        let write = move || tracing::dispatcher::with_default(&destination, || write(entries));
        thread::Builder::new()
            .name("log".into())
            .spawn(write)
            .expect("the system has room for a thread");
        tracing_subscriber::registry()
            .with(level)
            .with(Queue(queue.clone()))
            .init();
        if let Some(error) = closed {
            tracing::warn!(
                "the log has no fields, because the journal's socket is closed: {error}"
            );
        }
        Self { is_journal, queue }
    }

    /// False if the log is not being read.
    pub fn flush(&self) -> bool {
        let (mark, written) = mpsc::sync_channel(0);
        self.queue.try_send(Entry::Flush(mark)).is_ok()
            && written.recv_timeout(FLUSH_WAIT) != Err(mpsc::RecvTimeoutError::Timeout)
    }
}

/// The supervisor always reads it, adds the time, and needs the errors whatever it logs itself.
pub fn start_in_child(level: LevelFilter) {
    text(level.max(LevelFilter::ERROR)).without_time().init();
}

impl<S: Subscriber> Layer<S> for Queue {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut line = Line {
            level: *event.metadata().level(),
            model: None,
            message: String::new(),
        };
        event.record(&mut line);
        if self.0.try_send(Entry::Line(line)).is_err() {
            DROPPED_LOG_LINES.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "model" => self.model = Some(value.into()),
            _ => self.record_debug(field, &value),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.message, " {name}={value:?}"),
        };
    }
}

fn write(entries: Receiver<Entry>) {
    let mut told = 0;
    for entry in entries {
        let Entry::Line(Line {
            level,
            model,
            message,
        }) = entry
        else {
            continue;
        };
        match level {
            Level::ERROR => tracing::error!(model, "{message}"),
            Level::WARN => tracing::warn!(model, "{message}"),
            Level::INFO => tracing::info!(model, "{message}"),
            Level::DEBUG => tracing::debug!(model, "{message}"),
            Level::TRACE => tracing::trace!(model, "{message}"),
        }
        let dropped = DROPPED_LOG_LINES.load(Ordering::Relaxed);
        if dropped > told {
            tracing::warn!(
                "{} lines were dropped, as the log was not being read",
                dropped - told
            );
            told = dropped;
        }
    }
}

fn text(
    level: LevelFilter,
) -> SubscriberBuilder<DefaultFields, Format, LevelFilter, fn() -> io::Stderr> {
    tracing_subscriber::fmt()
        .with_writer(io::stderr as fn() -> _)
        .with_max_level(level)
        .with_target(false)
        // Reporting that the log cannot be written would panic.
        .log_internal_errors(false)
}

/// The variable alone proves nothing: a desktop's terminals inherit it.
fn stderr_is_journal() -> bool {
    let stream = fstat(io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream))
}
