//! Notices that the config's files may have changed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use notify::event::{AccessKind, AccessMode};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Source;

/// A half-written file can be valid, so it is read only once it has been left alone this long.
const QUIET: Duration = Duration::from_millis(300);

/// Watches folders, since a watch on a file ends when an editor renames another over it.
pub struct Watch {
    source: Source,
    changed: Arc<Notify>,
    watcher: Option<RecommendedWatcher>,
}

impl Watch {
    pub fn new(source: Source) -> Self {
        let mut watch = Self {
            source,
            changed: Arc::default(),
            watcher: None,
        };
        watch.renew();
        watch
    }

    /// Returns once something has changed and then come to rest.
    pub async fn changed(&mut self) {
        self.changed.notified().await;
        while timeout(QUIET, self.changed.notified()).await.is_ok() {}
    }

    /// Call it before each reading: folders may have come or gone, and links may lead elsewhere.
    pub fn renew(&mut self) {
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
            .filter_map(|step| step.parent().map(Path::to_owned));
        let folders: BTreeSet<PathBuf> = parents.chain(drop_ins.clone()).collect();

        let matters =
            move |path: &PathBuf| routes.contains(path) || path.parent() == drop_ins.as_deref();
        let changed = self.changed.clone();
        let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            let is_change = |event: Event| {
                event.need_rescan() || (!is_reading(event.kind) && event.paths.iter().any(&matters))
            };
            if event.map_or(true, is_change) {
                changed.notify_one();
            }
        })?;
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
        for step in path.ancestors() {
            let folder = step.parent().and_then(|folder| folder.canonicalize().ok());
            if let Some((folder, name)) = folder.zip(step.file_name())
                && route.insert(folder.join(name))
                && let Ok(target) = step.read_link()
            {
                pending.push(folder.join(target));
            }
        }
    }
    route
}
