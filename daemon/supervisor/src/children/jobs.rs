//! The short jobs: each starts a child, takes its result and reaps it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_api::{PullProgress, PullRequest, StoredModel};
use berth_core::{FileStamp, NamedSpec, ProbeResult, SurveyOutcome, Surveyed, TokenizerCheck};
use berth_plan::{FoundDevice, Placement, Usage};
use berth_protocol::{Job, JobReply};
use berth_store::ModelFiles;
use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::process::{Child, STUCK_AFTER};
use super::watchdog::Watchdog;

/// A lent device that has another client never answers.
const REMOTE_PROBE_LIMIT: Duration = Duration::from_secs(5);
/// A driver can take long to wake several cards.
const LOCAL_PROBE_LIMIT: Duration = Duration::from_secs(60);

pub async fn probe(remote: Option<String>) -> ProbeResult {
    let job = Job::Probe {
        remote: remote.clone(),
    };
    let Some(endpoint) = remote else {
        return ProbeResult::Local(run(job, None, "the probe", LOCAL_PROBE_LIMIT).await);
    };
    let what = format!("the probe of rpc://{endpoint}");
    let found = run::<Vec<FoundDevice>>(job, None, &what, REMOTE_PROBE_LIMIT).await;
    let none = format!("rpc://{endpoint} offers no device");
    ProbeResult::Remote(
        endpoint,
        found.and_then(|found| found.into_iter().next().ok_or(none)),
    )
}

/// Starts no child where the files cannot be read, or still have the stamp `unless`. It is given up
/// after the time `hang` without progress, as a dry run is.
pub async fn survey(model: &NamedSpec, unless: Option<FileStamp>, hang: Duration) -> SurveyOutcome {
    let main = &model.spec.parts.main;
    let unread = |_| Err(format!("the disk of {} has hung", main.display()));
    let opening = try_join_all(model.spec.parts.paths().map(|path| open(path.to_owned())));
    let parts = match timeout(hang, opening).await.unwrap_or_else(unread) {
        Ok(parts) => parts,
        Err(cause) => return SurveyOutcome::Failed { cause, stamp: None },
    };
    let stamps = Vec::from_iter(parts.iter().map(ModelFiles::stamp));
    let stamp = FileStamp(BuildHasherDefault::<DefaultHasher>::new().hash_one(stamps));
    if unless == Some(stamp) {
        return SurveyOutcome::Unchanged;
    }
    let what = format!("the survey of {}", parts[0].path().display());
    match run(
        Job::Survey(model.spec.clone()),
        Some(&model.name),
        &what,
        hang,
    )
    .await
    {
        Ok(survey) => SurveyOutcome::Surveyed(Surveyed {
            stamp,
            survey: Arc::new(survey),
            tokenizer: TokenizerCheck::Due,
        }),
        Err(cause) => SurveyOutcome::Failed {
            cause,
            stamp: Some(stamp),
        },
    }
}

pub async fn check_tokenizer(model: &NamedSpec, hang: Duration) -> Result<(), String> {
    let main = &model.spec.parts.main;
    let what = format!("the check of the tokenizer in {}", main.display());
    let job = Job::CheckTokenizer(model.spec.clone());
    run(job, Some(&model.name), &what, hang).await
}

/// Reads the headers of a model's files, away from the runtime's threads.
pub async fn open(path: PathBuf) -> Result<ModelFiles, String> {
    let opened = spawn_blocking(move || ModelFiles::open(path)).await;
    opened
        .map_err(|error| error.to_string())?
        .map_err(|error| error.to_string())
}

pub async fn dry_run(
    model: &NamedSpec,
    placement: Placement,
    hang: Duration,
) -> Result<Usage, String> {
    let job = Job::DryRun(model.spec.clone(), placement);
    run(job, Some(&model.name), "the dry run", hang).await
}

pub async fn pull(
    state_dir: PathBuf,
    request: PullRequest,
    progress: impl FnMut(PullProgress),
) -> Result<StoredModel, String> {
    let job = Job::Pull { state_dir, request };
    run_with_progress(job, None, "the pull", Duration::MAX, progress).await
}

async fn run<T: DeserializeOwned>(
    job: Job,
    model: Option<&str>,
    what: &str,
    limit: Duration,
) -> Result<T, String> {
    run_with_progress(job, model, what, limit, |()| {}).await
}

/// `what` names the job in an error, and `limit` is the longest time without progress. Dropping
/// the future kills the child.
async fn run_with_progress<T: DeserializeOwned, P: DeserializeOwned>(
    job: Job,
    model: Option<&str>,
    what: &str,
    limit: Duration,
    mut progress: impl FnMut(P),
) -> Result<T, String> {
    let mut child =
        Child::spawn(&job, model).map_err(|error| format!("cannot start {what}: {error}"))?;
    let mut watchdog = Watchdog::new();
    let outcome = loop {
        tokio::select! {
            reply = child.receive() => match reply {
                Some(JobReply::Progress(done)) => progress(done),
                Some(JobReply::Done(result)) => break Some(Ok(result)),
                Some(JobReply::Failed(cause)) => break Some(Err(cause)),
                None => break None,
            },
            _ = watchdog.expired(|| limit) => {
                child.kill();
                let limit = humantime::format_duration(limit);
                break Some(Err(format!("{what} got no answer within {limit}")));
            }
        }
        watchdog.reset();
    };
    let exit = timeout(STUCK_AFTER, child.reap()).await;
    let exit = exit
        .as_deref()
        .unwrap_or("fell silent, and cannot be killed");
    outcome.unwrap_or_else(|| Err(format!("{what} {exit}")))
}
