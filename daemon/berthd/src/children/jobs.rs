//! The short jobs: each starts a child, takes its result and reaps it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_api::{PullProgress, PullRequest, StoredModel};
use berth_engine::protocol::{Job, Reply};
use berth_plan::{FoundDevice, Placement, Usage};
use berth_store::ModelFiles;
use futures_util::future::{join, join_all};
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::process::Child;
use crate::core::{FileStamp, Finding, Probe, Subject, Surveyed};

/// A lent device that has another client never answers.
const REMOTE_PROBE_LIMIT: Duration = Duration::from_secs(5);
/// A driver can take long to wake several cards.
const LOCAL_PROBE_LIMIT: Duration = Duration::from_secs(60);
const DRY_RUN_LIMIT: Duration = Duration::from_secs(300);

pub async fn probe(remotes: Vec<String>) -> Probe {
    let local = run(
        Job::Probe { remote: None },
        "devices",
        "the probe",
        LOCAL_PROBE_LIMIT,
        drop::<()>,
    );
    let remote = remotes.into_iter().map(async |endpoint| {
        let id = format!("rpc://{endpoint}");
        let job = Job::Probe {
            remote: Some(endpoint.clone()),
        };
        let found: Result<Vec<FoundDevice>, _> = run(
            job,
            &id,
            &format!("the probe of {id}"),
            REMOTE_PROBE_LIMIT,
            drop::<()>,
        )
        .await;
        let first = found.and_then(|found| {
            found
                .into_iter()
                .next()
                .ok_or(format!("{id} offers no device"))
        });
        (endpoint, first)
    });
    let (local, remote) = join(local, join_all(remote)).await;
    Probe { local, remote }
}

/// Starts no child where the files cannot be read, or still have the stamp `unless`.
pub async fn survey(model: &str, subject: &Subject, unless: Option<FileStamp>) -> Finding {
    let files = match open(subject.path.clone()).await {
        Ok(files) => files,
        Err(cause) => return Finding::Failed { cause, stamp: None },
    };
    let stamp = FileStamp(BuildHasherDefault::<DefaultHasher>::new().hash_one(files.stamp()));
    if unless == Some(stamp) {
        return Finding::Unchanged;
    }
    let first_shard = files.path().to_owned();
    let job = Job::Survey {
        path: first_shard.clone(),
        wishes: subject.wishes,
    };
    let what = format!("the survey of {}", first_shard.display());
    match run(job, model, &what, DRY_RUN_LIMIT, drop::<()>).await {
        Ok(survey) => Finding::Surveyed(Surveyed {
            first_shard,
            stamp,
            survey: Arc::new(survey),
        }),
        Err(cause) => Finding::Failed {
            cause,
            stamp: Some(stamp),
        },
    }
}

/// Reads the headers of a model's files, away from the runtime's threads.
pub async fn open(path: PathBuf) -> Result<ModelFiles, String> {
    let opened = spawn_blocking(move || ModelFiles::open(path)).await;
    opened
        .map_err(|error| error.to_string())?
        .map_err(|error| error.to_string())
}

pub async fn check(model: &str, path: PathBuf, placement: Placement) -> Result<Usage, String> {
    run(
        Job::Check { path, placement },
        model,
        "the dry run",
        DRY_RUN_LIMIT,
        drop::<()>,
    )
    .await
}

pub async fn pull(
    state_dir: PathBuf,
    request: PullRequest,
    progress: impl FnMut(PullProgress),
) -> Result<StoredModel, String> {
    run(
        Job::Pull { state_dir, request },
        "pull",
        "the pull",
        Duration::MAX,
        progress,
    )
    .await
}

/// `what` names the job in an error. Dropping the future kills the child.
async fn run<T: DeserializeOwned, P: DeserializeOwned>(
    job: Job,
    about: &str,
    what: &str,
    limit: Duration,
    mut progress: impl FnMut(P),
) -> Result<T, String> {
    let mut child =
        Child::spawn(&job, about).map_err(|error| format!("cannot start {what}: {error}"))?;
    let outcome = timeout(limit, async {
        loop {
            match child.receive().await? {
                Reply::Progress(step) => progress(step),
                Reply::Done(result) => return Some(Ok(result)),
                Reply::Failed(cause) => return Some(Err(cause)),
            }
        }
    });
    let outcome = outcome.await.unwrap_or_else(|_| {
        child.kill();
        Some(Err(format!("{what} got no answer within {limit:?}")))
    });
    let ending = child.reap().await;
    outcome.unwrap_or_else(|| Err(format!("{what} {ending}")))
}
