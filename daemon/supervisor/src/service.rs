//! What the service manager hears: readiness, a status line, signs of life, and stopping.

use std::env;
use std::time::Duration;

use berth_api::{ModelState, Status};
use berth_core::Core;
use sd_notify::NotifyState;

use crate::handle::Supervisor;

/// With these, a child could speak for the service.
pub const VARIABLES: [&str; 5] = [
    NOTIFY_SOCKET,
    "WATCHDOG_USEC",
    "WATCHDOG_PID",
    "LISTEN_FDNAMES",
    "JOURNAL_STREAM",
];
const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";

/// The most that the status line lags.
const STATUS_PERIOD: Duration = Duration::from_secs(1);
/// For ending the workers, once the requests have had their time.
const STOP_MARGIN: Duration = Duration::from_secs(30);
/// The manager drops a message of over 4 KiB.
const NAMES_SHOWN: usize = 3;
const NAME_LENGTH: usize = 40;

/// Reports until the core has stopped. Each report waits for the core, so one that hangs falls
/// silent, and the watchdog ends it.
pub async fn report(supervisor: Supervisor) {
    if env::var_os(NOTIFY_SOCKET).is_none() {
        return;
    }
    let watchdog = sd_notify::watchdog_enabled();
    let period = watchdog.map_or(STATUS_PERIOD, |limit| STATUS_PERIOD.min(limit / 3));
    let mut shown = None;
    while let Ok(line) = supervisor.look(status_line).await {
        let states = [
            shown.is_none().then_some(NotifyState::Ready),
            (shown.as_ref() != Some(&line)).then_some(NotifyState::Status(&line)),
            watchdog.and(Some(NotifyState::Watchdog)),
        ];
        let states: Vec<_> = states.into_iter().flatten().collect();
        if !states.is_empty() {
            notify(&states);
        }
        shown = Some(line);
        tokio::time::sleep(period).await;
    }
}

/// Also asks for the time that `limits.stop` gives the requests, whatever the unit allows.
pub async fn report_stopping(supervisor: &Supervisor) {
    if let Ok(limit) = supervisor.look(|core| core.config().limits.stop).await {
        let micros = limit.saturating_add(STOP_MARGIN).as_micros();
        let more_time = format!("EXTEND_TIMEOUT_USEC={micros}");
        notify(&[NotifyState::Stopping, NotifyState::Custom(&more_time)]);
    }
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot report to the service manager: {error}");
    }
}

fn status_line(core: &Core) -> String {
    let line = describe(&core.status());
    if core.is_stopping() {
        format!("stopping; {line}")
    } else {
        line
    }
}

fn describe(status: &Status) -> String {
    use ModelState::{Draining, Failed, Loading, Ready, Waiting};
    let in_state = |state| {
        let models = status.models.iter().filter(|model| model.state == state);
        let mut names: Vec<String> = models.map(|model| printable(&model.name)).collect();
        if names.len() > NAMES_SHOWN {
            let others = names.split_off(NAMES_SHOWN).len();
            names.push(format!("{others} more"));
        }
        (!names.is_empty()).then(|| format!("{state}: {}", names.join(", ")))
    };
    let states = [Ready, Loading, Waiting, Draining, Failed];
    let mut parts: Vec<_> = states.into_iter().filter_map(in_state).collect();
    if parts.is_empty() {
        parts.push("no model is loaded".into());
    }
    if status.config_error.is_some() {
        parts.push("the config on disk is rejected, see `ctl status`".into());
    }
    parts.join("; ")
}

/// A line break in a file's name would begin another message to the manager.
fn printable(name: &str) -> String {
    let visible = name.chars().filter(|letter| !letter.is_control());
    visible.take(NAME_LENGTH).collect()
}

#[cfg(test)]
mod tests {
    use berth_api::ModelStatus;

    use super::*;

    #[test]
    fn the_status_is_one_short_line_whatever_the_names() {
        let model = |name: &str, state| ModelStatus {
            name: name.into(),
            state,
            ..ModelStatus::default()
        };
        let mut models = vec![model(&"é".repeat(500), ModelState::Failed); 100];
        models.push(model("a\nMAINPID=1", ModelState::Ready));
        models.push(model("idle", ModelState::Unloaded));
        let status = Status {
            models,
            ..Status::default()
        };
        let name = "é".repeat(NAME_LENGTH);
        assert_eq!(
            describe(&status),
            format!("ready: aMAINPID=1; failed: {name}, {name}, {name}, 97 more")
        );
    }
}
