//! The routes that only the control socket has.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use berth_api::control::{self, LoadProgress, ModelRef, Named, PlanRequest, Reloaded, Update};
use berth_api::{DeviceStatus, ListedModel, ModelState, ModelStatus, Plan, Rejection, Status};
use berth_config::{ModelConfig, context_length};
use berth_core::{Core, CoreRequest};
use berth_translations::ApiError;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::App;
use super::body::read_json;
use crate::children::jobs;
use crate::{preview, reload};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub fn routes() -> Router<App> {
    Router::new()
        .route(control::STATUS, get(status))
        .route(control::LIST, get(list))
        .route(control::DEVICES, get(devices))
        .route(control::LOAD, post(load))
        .route(control::UNLOAD, post(unload))
        .route(control::PLAN, post(plan))
        .route(control::RELOAD, post(reload))
}

async fn status(State(app): State<App>) -> Result<Json<Status>, ApiError> {
    Ok(Json(app.supervisor.look(Core::status).await?))
}

/// Both sockets have this one.
pub async fn metrics(State(app): State<App>) -> Result<Response, ApiError> {
    let status = app.supervisor.look(Core::status).await?;
    let page = app.supervisor.metrics.scrape(status);
    Ok(([(CONTENT_TYPE, crate::metrics::CONTENT_TYPE)], page).into_response())
}

async fn list(State(app): State<App>) -> Result<Json<Vec<ListedModel>>, ApiError> {
    app.supervisor.read_store(&app.store).await;
    let mut models = app.supervisor.look(Core::list).await?;
    for model in &mut models {
        model.size = jobs::open(model.path.clone())
            .await
            .ok()
            .map(|files| files.bytes());
    }
    Ok(Json(models))
}

async fn devices(State(app): State<App>) -> Result<Json<Vec<DeviceStatus>>, ApiError> {
    let hardware = app
        .supervisor
        .look(|core| core.config().hardware.clone())
        .await?;
    let ledger = preview::probed_ledger(&app.supervisor, hardware.remotes()).await?;
    Ok(Json(ledger.device_status(&hardware)))
}

async fn load(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    let Target { name, file, .. } = resolve(&app, read_json(request).await?).await?;
    Ok(with_updates(move |progress| async move {
        let status = async || {
            let name = name.clone();
            app.supervisor
                .look(move |core| core.model_status(&name).unwrap_or_default())
                .await
        };
        let mut loading = pin!(app.supervisor.ask(CoreRequest::Load {
            model: name.clone(),
            file
        }));
        let mut shown = None;
        let _loaded = loop {
            if let Ok(granted) = timeout(PROGRESS_INTERVAL, &mut loading).await {
                break granted?;
            }
            let now = load_progress(status().await?);
            if shown.replace(now.clone()) != shown {
                progress(now);
            }
        };
        let mut loaded = status().await?;
        // This call holds the model too, and is no request.
        loaded.active = loaded.active.saturating_sub(1);
        Ok(loaded)
    }))
}

fn load_progress(status: ModelStatus) -> LoadProgress {
    match (status.state, status.progress, status.reason) {
        (_, Some(share), _) => LoadProgress::Loading(share),
        (ModelState::Waiting, _, Some(reason)) => LoadProgress::Waiting(reason),
        (ModelState::Draining, ..) => {
            LoadProgress::Waiting("waiting for its last worker to end".into())
        }
        _ => LoadProgress::Planning,
    }
}

async fn unload(State(app): State<App>, request: Request) -> Result<Json<Named>, ApiError> {
    let target = resolve(&app, read_json(request).await?).await?;
    if let Some(file) = target.file.filter(|_| target.name_is_taken) {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            format!("{} is not loaded", file.display()),
        ));
    }
    let name = target.name;
    app.supervisor
        .ask(CoreRequest::Unload(name.clone()))
        .await?;
    Ok(Json(Named { name }))
}

async fn plan(State(app): State<App>, request: Request) -> Result<Json<Plan>, ApiError> {
    let request: PlanRequest = read_json(request).await?;
    let target = resolve(&app, request.model).await?;
    let (name, mut config) = (target.name, target.config);
    if let Some(context) = request.context {
        config.setup.spec.settings.context = context_length(context);
    }
    let hang = app.supervisor.hang_limit();
    Ok(Json(match request.rig {
        Some(rig) => preview::on_a_rig(&rig, &name, &config.setup, hang)
            .await
            .map_err(Rejection::Failed)?,
        None => preview::on_this_machine(&app.supervisor, &name, &config).await?,
    }))
}

async fn reload(State(app): State<App>) -> Result<Json<Reloaded>, ApiError> {
    Ok(Json(reload::request(&app.reloads, &app.supervisor).await?))
}

/// What an operator means by a model.
struct Target {
    name: String,
    /// Where it was given by its path.
    file: Option<PathBuf>,
    /// The model that has this name is another file.
    name_is_taken: bool,
    /// The defaults, for a file that is no model yet.
    config: ModelConfig,
}

/// A name comes first. Anything else is a path, if it looks like one or leads to a file.
async fn resolve(app: &App, ModelRef { model, folder }: ModelRef) -> Result<Target, Rejection> {
    let path: PathBuf = folder
        .unwrap_or_else(|| "/".into())
        .join(&model)
        .components()
        .collect();
    let is_path = model.contains('/') || model.to_lowercase().ends_with(".gguf") || path.is_file();
    let find = move |core: &Core| {
        let (name, file) = match core.real_name(model) {
            name if core.model_config(&name).is_some() => (name, None),
            _ if is_path => (name_of(&path), Some(path.clone())),
            name => return Err(core.unknown(&name)),
        };
        let known = core.model_config(&name);
        let own = known.filter(|config| file.is_none() || config.setup.path() == path);
        Ok(Target {
            name_is_taken: known.is_some() && own.is_none(),
            config: own.map_or_else(|| core.config().defaults_for(path), Clone::clone),
            name,
            file,
        })
    };
    app.supervisor.look(find).await?
}

/// The name by which requests reach a model that was loaded by its path.
fn name_of(path: &Path) -> String {
    let file = path
        .file_name()
        .unwrap_or(path.as_os_str())
        .to_string_lossy();
    let name = file
        .strip_suffix(".gguf")
        .filter(|stem| !stem.is_empty())
        .unwrap_or(&file);
    name.replace(char::is_control, "_")
}

/// Streams the progress and the outcome of `work`, which is dropped if the caller leaves. A caller
/// who does not keep up misses some of the progress.
pub fn with_updates<T, P, F>(work: impl FnOnce(Box<dyn Fn(P) + Send + Sync>) -> F) -> Response
where
    T: Serialize + Send + 'static,
    P: Serialize + Send + 'static,
    F: Future<Output = Result<T, ApiError>> + Send + 'static,
{
    let (updates, mut inbox) = mpsc::channel(64);
    let reports = updates.clone();
    let work = work(Box::new(move |progress| {
        _ = reports.try_send(Update::Progress(progress))
    }));
    tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = updates.closed() => return,
        };
        let _ = updates
            .send(outcome.map_or_else(|error| Update::Failed(error.to_string()), Update::Done))
            .await;
    });
    let updates = stream::poll_fn(move |context| inbox.poll_recv(context));
    let lines = updates.map(|update| serde_json::to_string(&update).map(|line| line + "\n"));
    (
        [(CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(lines),
    )
        .into_response()
}
