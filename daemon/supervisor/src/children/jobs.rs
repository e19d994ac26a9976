//! The short jobs: each starts a child, takes its result and reaps it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_api::{PullProgress, PullRequest, StoredModel};
use berth_plan::{FoundDevice, Placement, Usage};
use berth_protocol::{Job, ModelSpec, Reply};
use berth_store::ModelFiles;
use futures_util::future::{join, join_all, try_join_all};
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::process::{Child, STUCK_AFTER};
use super::watchdog::Silence;
use berth_core::{FileStamp, Finding, Probe, Surveyed, TokenizerCheck};

/// A lent device that has another client never answers.
const REMOTE_PROBE_LIMIT: Duration = Duration::from_secs(5);
/// A driver can take long to wake several cards.
const LOCAL_PROBE_LIMIT: Duration = Duration::from_secs(60);

pub async fn probe(remotes: Vec<String>) -> Probe {
    let local = run(
        Job::Probe { remote: None },
        None,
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
            None,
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

/// Starts no child where the files cannot be read, or still have the stamp `unless`. It is given up
/// after the time `hang` without progress, as a dry run is.
pub async fn survey(
    model: &str,
    spec: &ModelSpec,
    unless: Option<FileStamp>,
    hang: Duration,
) -> Finding {
    let unread = |_| {
        Err(format!(
            "the disk of {} has hung",
            spec.parts.main.display()
        ))
    };
    let opening = try_join_all(spec.parts.paths().map(|path| open(path.to_owned())));
    let parts = match timeout(hang, opening).await.unwrap_or_else(unread) {
        Ok(parts) => parts,
        Err(cause) => return Finding::Failed { cause, stamp: None },
    };
    let stamps = Vec::from_iter(parts.iter().map(ModelFiles::stamp));
    let stamp = FileStamp(BuildHasherDefault::<DefaultHasher>::new().hash_one(stamps));
    if unless == Some(stamp) {
        return Finding::Unchanged;
    }
    let what = format!("the survey of {}", parts[0].path().display());
    match run(
        Job::Survey(spec.clone()),
        Some(model),
        &what,
        hang,
        drop::<()>,
    )
    .await
    {
        Ok(survey) => Finding::Surveyed(Surveyed {
            stamp,
            survey: Arc::new(survey),
            tokenizer: TokenizerCheck::Due,
        }),
        Err(cause) => Finding::Failed {
            cause,
            stamp: Some(stamp),
        },
    }
}

pub async fn check_tokenizer(model: &str, spec: &ModelSpec, hang: Duration) -> Result<(), String> {
    let what = format!(
        "the check of the tokenizer in {}",
        spec.parts.main.display()
    );
    let job = Job::CheckTokenizer(spec.clone());
    run(job, Some(model), &what, hang, drop::<()>).await
}

/// Reads the headers of a model's files, away from the runtime's threads.
pub async fn open(path: PathBuf) -> Result<ModelFiles, String> {
    let opened = spawn_blocking(move || ModelFiles::open(path)).await;
    opened
        .map_err(|error| error.to_string())?
        .map_err(|error| error.to_string())
}

pub async fn check(
    model: &str,
    spec: &ModelSpec,
    placement: Placement,
    hang: Duration,
) -> Result<Usage, String> {
    let job = Job::Check(spec.clone(), placement);
    run(job, Some(model), "the dry run", hang, drop::<()>).await
}

pub async fn pull(
    state_dir: PathBuf,
    request: PullRequest,
    progress: impl FnMut(PullProgress),
) -> Result<StoredModel, String> {
    run(
        Job::Pull { state_dir, request },
        None,
        "the pull",
        Duration::MAX,
        progress,
    )
    .await
}

/// `what` names the job in an error, and `limit` is the longest time without progress. Dropping
/// the future kills the child.
async fn run<T: DeserializeOwned, P: DeserializeOwned>(
    job: Job,
    model: Option<&str>,
    what: &str,
    limit: Duration,
    mut progress: impl FnMut(P),
) -> Result<T, String> {
    let mut child =
        Child::spawn(&job, model).map_err(|error| format!("cannot start {what}: {error}"))?;
    let mut silence = Silence::new();
    let outcome = loop {
        tokio::select! {
            reply = child.receive() => match reply {
                Some(Reply::Progress(step)) => progress(step),
                Some(Reply::Done(result)) => break Some(Ok(result)),
                Some(Reply::Failed(cause)) => break Some(Err(cause)),
                None => break None,
            },
            _ = silence.outlasts(|| limit) => {
                child.kill();
                let limit = humantime::format_duration(limit);
                break Some(Err(format!("{what} got no answer within {limit}")));
            }
        }
        silence.end();
    };
    let ending = timeout(STUCK_AFTER, child.reap()).await;
    let ending = ending
        .as_deref()
        .unwrap_or("fell silent, and cannot be killed");
    outcome.unwrap_or_else(|| Err(format!("{what} {ending}")))
}
