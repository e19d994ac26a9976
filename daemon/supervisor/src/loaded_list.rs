//! The list of loaded models on disk, from which they return after a restart.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use berth_core::SavedModel;
use berth_versioned::{self as versioned, Unreadable};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

const FILE: &str = "loaded.json";
const VERSION: u32 = 1;
/// How long a reply waits for the list to reach the disk.
const WRITE_WAIT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    models: Vec<SavedModel>,
}

/// Writes in the background, so that a slow disk never holds up the core.
pub struct LoadedList {
    /// The newest list, and how many there have been.
    newest: watch::Sender<(Vec<SavedModel>, u64)>,
    /// How many lists have been tried.
    tried: watch::Receiver<u64>,
    overdue_at: Instant,
}

impl LoadedList {
    /// Gives what the list holds. One that cannot be used is never written over.
    pub fn open(state_dir: &Path) -> (Self, Vec<SavedModel>) {
        let (newest, lists) = watch::channel((Vec::new(), 0));
        let (count, tried) = watch::channel(0);
        let models = match read(&state_dir.join(FILE)) {
            Ok(models) => {
                tokio::spawn(keep_written(state_dir.to_owned(), lists, count));
                models
            }
            Err(error) => {
                tracing::warn!(
                    "{} is left alone, so no model returns after a restart: {error}",
                    state_dir.join(FILE).display()
                );
                Vec::new()
            }
        };
        let list = Self {
            newest,
            tried,
            overdue_at: Instant::now(),
        };
        (list, models)
    }

    pub fn replace(&mut self, models: Vec<SavedModel>) {
        self.newest.send_modify(|list| *list = (models, list.1 + 1));
        self.overdue_at = Instant::now() + WRITE_WAIT;
    }

    /// The wait for a write that is under way, if one is and it is not overdue.
    pub fn writing(&self) -> Option<impl Future<Output = ()> + use<>> {
        let (mut tried, newest, until) =
            (self.tried.clone(), self.newest.borrow().1, self.overdue_at);
        let is_behind = *tried.borrow() < newest && Instant::now() < until;
        is_behind.then_some(async move {
            let _ = timeout_at(until, tried.wait_for(|&tried| tried >= newest)).await;
        })
    }
}

/// Sets a damaged file aside.
fn read(path: &Path) -> io::Result<Vec<SavedModel>> {
    match versioned::read::<Stored>(path, VERSION) {
        Ok(stored) => Ok(stored.map(|stored| stored.models).unwrap_or_default()),
        Err(damage @ Unreadable::Damaged(_)) => {
            let time = humantime::format_rfc3339_millis(SystemTime::now());
            let aside = path.with_added_extension(format!("damaged-{time}"));
            fs::rename(path, &aside)?;
            tracing::warn!("{FILE} is set aside as {}, as {damage}", aside.display());
            Ok(Vec::new())
        }
        Err(other) => Err(io::Error::other(other)),
    }
}

async fn keep_written(
    folder: PathBuf,
    mut lists: watch::Receiver<(Vec<SavedModel>, u64)>,
    tried: watch::Sender<u64>,
) {
    let mut is_failing = false;
    loop {
        let patience = if is_failing { RETRY } else { Duration::MAX };
        if let Ok(Err(_closed)) = timeout(patience, lists.changed()).await {
            return;
        }
        let ((models, count), folder) = (lists.borrow_and_update().clone(), folder.clone());
        let stored = Stored {
            version: VERSION,
            models,
        };
        let write = move || versioned::write(&folder.join(FILE), &folder, &stored);
        let outcome = spawn_blocking(write)
            .await
            .unwrap_or_else(|error| Err(error.into()));
        match &outcome {
            Err(error) if !is_failing => tracing::warn!(
                "cannot save {FILE}, so a restart would bring back an earlier set of models: {error}"
            ),
            Ok(()) if is_failing => tracing::info!("{FILE} is up to date again"),
            _ => {}
        }
        is_failing = outcome.is_err();
        tried.send_replace(count);
    }
}
