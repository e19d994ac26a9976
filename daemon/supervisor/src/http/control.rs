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
use berth_api::{DeviceStatus, ListedModel, ModelState, ModelStatus, Plan, Status};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::App;
use super::body::read_json;
use crate::children::jobs;
use crate::preview;
use berth_api::Rejection;
use berth_config::{ModelConfig, context_length};
use berth_core::{Ask, Core};
use berth_translations::ApiError;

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
        let mut loading = pin!(app.supervisor.ask(Ask::Load {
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
                progress.send(now);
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
    let Target { name, file, config } = resolve(&app, read_json(request).await?).await?;
    if let Some(file) = file.filter(|file| *file != config.setup.path()) {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            format!("{} is not loaded", file.display()),
        ));
    }
    app.supervisor
        .ask(Ask::Unload {
            model: name.clone(),
        })
        .await?;
    Ok(Json(Named { name }))
}

async fn plan(State(app): State<App>, request: Request) -> Result<Json<Plan>, ApiError> {
    let request: PlanRequest = read_json(request).await?;
    let Target {
        name,
        file,
        mut config,
    } = resolve(&app, request.model).await?;
    if let Some(file) = file.filter(|file| *file != config.setup.path()) {
        config = app
            .supervisor
            .look(|core| core.config().defaults_for(file))
            .await?;
    }
    if let Some(context) = request.context {
        config.setup.spec.settings.context = context_length(context);
    }
    Ok(Json(match request.rig {
        Some(rig) => {
            preview::on_a_rig(&rig, &name, &config.setup, app.supervisor.hang_limit()).await?
        }
        None => preview::on_this_machine(&app.supervisor, &name, &config).await?,
    }))
}

async fn reload(State(app): State<App>) -> Result<Json<Reloaded>, ApiError> {
    Ok(Json(app.reloads.reload().await?))
}

/// What an operator means by a model.
struct Target {
    name: String,
    /// Where it was given by its path.
    file: Option<PathBuf>,
    /// Of the model that has this name, which may be another file's; else the defaults.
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
    let model = app.supervisor.look(|core| core.real_name(model)).await?;
    let find = move |core: &Core| match core.model_config(&model) {
        Some(config) => Ok(Target {
            config: config.clone(),
            name: model,
            file: None,
        }),
        None if is_path => {
            let name = name_of(&path);
            let config = core
                .model_config(&name)
                .cloned()
                .unwrap_or_else(|| core.config().defaults_for(path.clone()));
            Ok(Target {
                name,
                file: Some(path),
                config,
            })
        }
        None => Err(core.unknown(&model)),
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

/// Reports on slow work to a caller who may not keep up, and then misses some reports.
pub struct Progress<T, P>(mpsc::Sender<Update<T, P>>);

impl<T, P> Progress<T, P> {
    pub fn send(&self, progress: P) {
        let _ = self.0.try_send(Update::Progress(progress));
    }
}

/// Streams the progress and the outcome of `work`, which is dropped if the caller leaves.
pub fn with_updates<T, P, F>(work: impl FnOnce(Progress<T, P>) -> F) -> Response
where
    T: Serialize + Send + 'static,
    P: Serialize + Send + 'static,
    F: Future<Output = Result<T, ApiError>> + Send + 'static,
{
    let (updates, mut inbox) = mpsc::channel(64);
    let work = work(Progress(updates.clone()));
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
