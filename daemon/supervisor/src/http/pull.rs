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
        Ok(pulled)
    }))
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
    // A model whose manifest is damaged can be removed too.
    let folder = app
        .store
        .get(&name)
        .ok()
        .flatten()
        .and_then(|stored| Some(stored.path.parent()?.to_owned()));
    let uses_it = |model: &&ListedModel| {
        folder
            .as_ref()
            .is_some_and(|folder| model.path.starts_with(folder))
    };
    let conflict = |message| Err(ApiError::new(StatusCode::CONFLICT, message));
    if let Some(user) = models
        .iter()
        .filter(uses_it)
        .find(|model| model.origin == ModelOrigin::Configured)
    {
        return conflict(format!(
            "the config's model {} uses the file of {name}. Take it out of the config first",
            user.name
        ));
    }
    if let Some(other) = models
        .iter()
        .find(|model| model.name == name && model.origin != ModelOrigin::Pulled && folder.is_none())
    {
        return conflict(format!(
            "{name} was not pulled, so berth leaves {} alone",
            other.path.display()
        ));
    }
    for user in models.iter().filter(uses_it) {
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
