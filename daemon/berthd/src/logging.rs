//! Where the log goes: to the journal with its fields, or to standard error as text.

use std::{env, io};

use nix::sys::stat::fstat;
use tracing::level_filters::LevelFilter;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::fmt::SubscriberBuilder;
use tracing_subscriber::fmt::format::{DefaultFields, Format};
use tracing_subscriber::prelude::*;

pub enum Destination {
    Journal,
    StandardError,
}

pub fn start(level: LevelFilter) -> Destination {
    let journal = stderr_is_journal().then(tracing_journald::layer);
    if let Some(Ok(journal)) = journal {
        // The crate's defaults would make every routine line a notice, which is shown in bold.
        let priorities = PriorityMappings {
            info: Priority::Informational,
            debug: Priority::Debug,
            ..PriorityMappings::new()
        };
        let journal = journal
            .with_field_prefix(None)
            .with_priority_mappings(priorities);
        tracing_subscriber::registry()
            .with(level)
            .with(journal)
            .init();
        return Destination::Journal;
    }
    text(level).init();
    if let Some(Err(error)) = journal {
        tracing::warn!("the log has no fields, because the journal's socket is closed: {error}");
    }
    Destination::StandardError
}

/// The supervisor adds the time, and needs the errors whatever it logs itself.
pub fn start_in_child(level: LevelFilter) -> Destination {
    text(level.max(LevelFilter::ERROR)).without_time().init();
    Destination::StandardError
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
