//! The control routes that change the store.

use std::env;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use berth_api::control::{Named, PULL, REMOVE};
use berth_api::{HubEnv, ListedModel, ModelOrigin, PullRequest};
use berth_core::{Core, CoreRequest};
use berth_translations::ApiError;
use tokio::task::spawn_blocking;

use super::App;
use super::body::read_json;
use super::control::with_updates;
use crate::children::jobs;

const PROXIES: [&str; 3] = ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"];

pub fn routes() -> Router<App> {
    Router::new()
        .route(PULL, post(pull))
        .route(REMOVE, post(remove))
}

async fn pull(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    let mut request: PullRequest = read_json(request).await?;
    request.env = hub_env(&request.env, &HubEnv::read(|name| env::var(name).ok()));
    let state_dir = app
        .supervisor
        .look(|core| core.config().state_dir.clone())
        .await?;
    Ok(with_updates(move |progress| async move {
        let pulled = jobs::pull(state_dir, request, progress)
            .await
            .map_err(ApiError::failed)?;
        app.supervisor.read_store(&app.store).await;
        remove_old(&app, &pulled.name).await?;
        Ok(pulled)
    }))
}

async fn remove_old(app: &App, name: &str) -> Result<(), ApiError> {
    let look = |core: &Core| (core.config_is_rejected(), core.list());
    let (is_rejected, models) = app.supervisor.look(look).await?;
    // Nobody knows which files such a config names. The next pull removes the others.
    if is_rejected {
        return Ok(());
    }
    let (store, name) = (app.store.clone(), name.to_owned());
    let named = Vec::from_iter(models.into_iter().map(|model| model.path));
    let removed = spawn_blocking(move || store.remove_old(&name, &named))
        .await
        .map_err(ApiError::failed)?;
    removed.unwrap_or_else(|error| tracing::warn!("an earlier pull's files stay: {error}"));
    Ok(())
}

/// The caller's variables, and the daemon's where the caller has none. A token goes only where its
/// owner has said: to that party's endpoint, and the daemon's never through a caller's proxy.
fn hub_env(caller: &HubEnv, daemon: &HubEnv) -> HubEnv {
    let caller_sets = |names: &[&str]| names.iter().any(|name| caller.get(name).is_some());
    let (own_hub, own_proxy) = (
        caller_sets(&["HF_TOKEN", "HF_ENDPOINT"]),
        caller_sets(&PROXIES),
    );
    HubEnv::read(|name| {
        let callers = match name {
            "HF_TOKEN" => own_hub || own_proxy,
            "HF_ENDPOINT" => own_hub,
            "NO_PROXY" => own_proxy || caller_sets(&[name]),
            _ => own_proxy,
        };
        if callers { caller } else { daemon }
            .get(name)
            .map(str::to_owned)
    })
}

async fn remove(State(app): State<App>, request: Request) -> Result<Json<Named>, ApiError> {
    let Named { name } = read_json(request).await?;
    let models = app.supervisor.look(Core::list).await?;
    let (store, stored) = (app.store.clone(), name.clone());
    let sort = move || {
        models
            .into_iter()
            .partition(|model| store.holds(&stored, &model.path))
    };
    let (users, others): (Vec<ListedModel>, _) =
        spawn_blocking(sort).await.map_err(ApiError::failed)?;
    let conflict = |message| Err(ApiError::new(StatusCode::CONFLICT, message));
    if let Some(user) = users
        .iter()
        .find(|model| model.origin == ModelOrigin::Configured)
    {
        return conflict(format!(
            "the config's model {} uses the file of {name}. Take it out of the config first",
            user.name
        ));
    }
    // A model whose manifest is damaged can be removed too.
    let is_stored = matches!(app.store.get(&name), Ok(Some(_)));
    if let Some(other) = others
        .iter()
        .find(|model| model.name == name && model.origin != ModelOrigin::Pulled && !is_stored)
    {
        return conflict(format!(
            "{name} was not pulled, so berth leaves {} alone",
            other.path.display()
        ));
    }
    for user in users.iter().chain(
        others
            .iter()
            .filter(|model| model.name == name && model.origin == ModelOrigin::Pulled),
    ) {
        app.supervisor
            .ask(CoreRequest::Unload(user.name.clone()))
            .await?;
    }
    let (store, removed) = (app.store.clone(), name.clone());
    let outcome = spawn_blocking(move || store.remove(&removed))
        .await
        .map_err(ApiError::failed)?;
    app.supervisor.read_store(&app.store).await;
    outcome.map_err(|error| ApiError::new(StatusCode::CONFLICT, error))?;
    Ok(Json(Named { name }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 3] = ["HF_TOKEN", "HF_ENDPOINT", "HTTPS_PROXY"];

    #[test]
    fn a_token_goes_only_where_its_owner_said() {
        let daemon = HubEnv::read(|name| NAMES.contains(&name).then(|| "daemon".into()));
        let (ours, theirs) = (Some("daemon"), Some("caller"));
        for (set, expected) in [
            ("nothing", [ours, ours, ours]),
            ("HF_TOKEN", [theirs, None, ours]),
            ("HF_ENDPOINT", [None, theirs, ours]),
            ("HTTPS_PROXY", [None, ours, theirs]),
        ] {
            let merged = hub_env(
                &HubEnv::read(|name| (name == set).then(|| "caller".into())),
                &daemon,
            );
            assert_eq!(NAMES.map(|name| merged.get(name)), expected, "{set}");
        }
    }
}
