//! Notices that the config's files may have changed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_config::{Config, ConfigError, Source, is_drop_in};
use futures_util::FutureExt;
use notify::event::{AccessKind, AccessMode, CreateKind, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::timeout;

/// Half an edit can be valid, so the files are read only once they have been left alone this long.
const QUIET: Duration = Duration::from_millis(300);
/// The longest wait for a writer to close its file, or for edits to pause.
const PATIENCE: Duration = Duration::from_secs(30);
/// How late the event may come of a write that overlapped a reading.
const EVENT_DELAY: Duration = Duration::from_millis(50);

/// Watches folders, since a watch on a file ends when an editor renames another over it.
pub struct Watch {
    source: Source,
    changes: Arc<Changes>,
    watcher: Option<RecommendedWatcher>,
}

#[derive(Default)]
struct Changes {
    changed: Notify,
    /// Files that have been written to and not yet closed.
    unfinished: Mutex<BTreeSet<PathBuf>>,
}

impl Changes {
    fn unfinished(&self) -> MutexGuard<'_, BTreeSet<PathBuf>> {
        let locked = self.unfinished.lock();
        locked.unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, kind: EventKind, path: &Path) {
        // One that was linked into place has its content already, and nobody closes it.
        let is_new_file = || {
            let found = path.symlink_metadata();
            found.is_ok_and(|found| found.is_file() && found.len() == 0)
        };
        let mut unfinished = self.unfinished();
        match kind {
            EventKind::Modify(ModifyKind::Data(_)) => _ = unfinished.insert(path.into()),
            EventKind::Create(CreateKind::File) if is_new_file() => {
                unfinished.insert(path.into());
            }
            EventKind::Modify(ModifyKind::Metadata(_)) => {}
            _ => _ = unfinished.remove(path),
        }
        self.changed.notify_one();
    }
}

impl Watch {
    pub fn new(source: Source) -> Self {
        let mut watch = Self {
            source,
            changes: Arc::default(),
            watcher: None,
        };
        watch.renew();
        watch
    }

    /// Returns once something has changed and then come to rest.
    pub async fn changed(&mut self) {
        self.changes.changed.notified().await;
        self.rest().await;
    }

    /// The config as it stood at a time when nobody was writing it.
    pub async fn read(&mut self) -> Result<Config, ConfigError> {
        const TRIES: usize = 5;
        if !self.changes.unfinished().is_empty() {
            self.rest().await;
        }
        for _ in 1..TRIES {
            self.changes.changed.notified().now_or_never();
            self.renew();
            let config = self.source.read();
            if timeout(EVENT_DELAY, self.changes.changed.notified())
                .await
                .is_err()
            {
                return config;
            }
            self.rest().await;
        }
        self.renew();
        self.source.read()
    }

    async fn rest(&mut self) {
        let changes = &self.changes;
        let rested = timeout(PATIENCE, async {
            while timeout(QUIET, changes.changed.notified()).await.is_ok()
                || !changes.unfinished().is_empty()
            {}
        });
        if rested.await.is_err() {
            changes.unfinished().clear();
        }
    }

    /// Folders may have come or gone, and links may lead elsewhere.
    fn renew(&mut self) {
        match self.watcher() {
            Ok(watcher) => self.watcher = Some(watcher),
            Err(error) => tracing::warn!("edits to the config will need `ctl reload`: {error}"),
        }
    }

    fn watcher(&self) -> notify::Result<RecommendedWatcher> {
        let drop_ins = self.source.drop_in_folder();
        let mut paths = self.source.files().unwrap_or_default();
        paths.extend(self.source.named_files().unwrap_or_default());
        paths.extend([self.source.file().to_owned(), drop_ins.clone()]);
        let routes: BTreeSet<PathBuf> = paths.iter().flat_map(|path| route_to(path)).collect();
        // Events name a folder as it was first watched, so each goes by its real path.
        let drop_ins = drop_ins.canonicalize().ok();
        let parents = routes
            .iter()
            .filter_map(|entry| entry.parent().map(Path::to_owned));
        let folders: BTreeSet<PathBuf> = parents.chain(drop_ins.clone()).collect();

        let matters = move |path: &&PathBuf| {
            routes.contains(*path) || (path.parent() == drop_ins.as_deref() && is_drop_in(path))
        };
        let changes = self.changes.clone();
        let listen = move |event: notify::Result<Event>| match event {
            Ok(event) if is_reading(event.kind) => {}
            Ok(event) if !event.need_rescan() => {
                let paths = event.paths.iter().filter(&matters);
                paths.for_each(|path| changes.note(event.kind, path));
            }
            _ => changes.changed.notify_one(),
        };
        let mut watcher = notify::recommended_watcher(listen)?;
        for folder in folders {
            match watcher.watch(&folder, RecursiveMode::NonRecursive) {
                Err(error) if folder.read_dir().is_ok() => return Err(error),
                // A folder on the way may be one that this user can enter but not read.
                _ => {}
            }
        }
        Ok(watcher)
    }
}

/// Reading the config must not count as a change to it.
fn is_reading(kind: EventKind) -> bool {
    kind.is_access() && kind != EventKind::Access(AccessKind::Close(AccessMode::Write))
}

/// Every folder entry that `path` passes through, links and their targets included. Replacing any
/// of them changes what it names.
fn route_to(path: &Path) -> BTreeSet<PathBuf> {
    let mut route = BTreeSet::new();
    let mut pending = vec![path.to_owned()];
    while let Some(path) = pending.pop() {
        for entry in path.ancestors() {
            let folder = entry.parent().and_then(|folder| folder.canonicalize().ok());
            if let Some((folder, name)) = folder.zip(entry.file_name())
                && route.insert(folder.join(name))
                && let Ok(target) = entry.read_link()
            {
                pending.push(folder.join(target));
            }
        }
    }
    route
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[tokio::test]
    async fn every_way_of_replacing_a_file_is_seen_and_reading_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for file in ["one/berth.toml", "two/berth.toml", "elsewhere.toml"].map(at) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        symlink("one", at("current")).unwrap();
        let source = Source::find(Some(&at("current/berth.toml")));
        let mut watch = Watch::new(source.clone());

        source.read().unwrap();
        fs::write(at("one/model.gguf"), "").unwrap();
        assert!(
            timeout(Duration::from_millis(600), watch.changed())
                .await
                .is_err()
        );

        let edits: [&dyn Fn() -> std::io::Result<()>; 6] = [
            &|| fs::write(at("one/berth.toml"), "# in place"),
            &|| {
                fs::write(at("one/new"), "")
                    .and_then(|()| fs::rename(at("one/new"), at("one/berth.toml")))
            },
            &|| symlink("two", at("next")).and_then(|()| fs::rename(at("next"), at("current"))),
            &|| fs::create_dir(at("two/conf.d")),
            &|| symlink("../../elsewhere.toml", at("two/conf.d/a.toml")),
            &|| fs::write(at("elsewhere.toml"), "# behind a link"),
        ];
        for (index, edit) in edits.iter().enumerate() {
            edit().unwrap();
            assert!(
                timeout(Duration::from_secs(30), watch.changed())
                    .await
                    .is_ok(),
                "edit {index}"
            );
            watch.read().await.unwrap();
        }
    }
}
