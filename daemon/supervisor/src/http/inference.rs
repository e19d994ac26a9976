//! The routes of OpenAI's and Anthropic's APIs. Each reads a request through its translation,
//! submits the task, and writes the answers back through that translation.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderName};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use berth_api::Rejection;
use berth_protocol::Task;
use berth_translations::{
    ApiError, Fields, GenerationRequest, ReplyWriter, Transcript, anthropic, embeddings, models,
    openai, responses,
};
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::Value;
use tokio::task::yield_now;

use super::body::read_json_with;
use super::{App, streams};
use crate::listeners::Caller;
use crate::memory::{ANSWERS, BODIES, with_scratch};
use crate::pending::WrittenTask;

const JSON: [(HeaderName, &str); 1] = [(CONTENT_TYPE, "application/json")];

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(one_model))
        .route("/v1/chat/completions", generation(openai::parse_chat))
        .route("/v1/completions", generation(openai::parse_completion))
        .route("/v1/embeddings", post(embed))
        .route("/v1/responses", generation(responses::parse))
        .route("/v1/messages", generation(anthropic::parse))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

/// Reads the request into a task, and whatever else its translation gives.
async fn read_task<T: Send + 'static>(
    request: Request,
    parse: impl FnOnce(Fields) -> Result<(Task, T), ApiError> + Send + 'static,
) -> Result<(WrittenTask, T), ApiError> {
    let caller = request.extensions().get().copied();
    let Caller(tenant) = caller
        .ok_or_else(|| ApiError::failed("the system did not say whose connection this is"))?;
    let digest = move |body| {
        let (task, rest) = parse(Fields::new(body)?)?;
        let mut line = serde_json::to_vec(&task).expect("every key is a string");
        line.push(b'\n');
        Ok((
            WrittenTask {
                tenant,
                line: BODIES.hold(line)?,
            },
            rest,
        ))
    };
    read_json_with(request, digest).await
}

fn generation<W: ReplyWriter>(
    parse: fn(Fields) -> Result<GenerationRequest<W>, ApiError>,
) -> MethodRouter<App> {
    post(async move |State(app): State<App>, request: Request| {
        let split = move |fields| {
            let GenerationRequest {
                model,
                generation,
                stream,
                writer,
            } = parse(fields)?;
            let rest = (model, generation.choices, stream, writer);
            Ok((Task::Generate(generation), rest))
        };
        let (task, (model, choices, stream, mut writer)) = read_task(request, split).await?;
        let mut held = BODIES.empty();
        held.resize(writer.held_bytes())?;
        let (prompt_tokens, mut answers) = app.supervisor.submit(model, task).await?;
        let mut transcript = Transcript::new(choices, prompt_tokens);
        if stream {
            return Ok(streams::respond(writer, transcript, answers, held).await);
        }
        while let Some(answer) = answers.next().await? {
            transcript.add(answer, |_, _, _| {});
        }
        let whole = with_scratch(streams::scratch(&answers, &held), move || {
            let text = writer.whole(&transcript);
            drop((transcript, answers));
            ANSWERS.hold(text)
        });
        Ok::<_, ApiError>((JSON, whole.await?).into_response())
    })
}

async fn embed(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    let (task, mut list) = read_task(request, embeddings::parse).await?;
    let (_, mut answers) = app.supervisor.submit(list.model.clone(), task).await?;
    while let Some(answer) = answers.next().await? {
        list.add(answer);
    }
    let pieces = stream::iter(list.into_pieces()).then(move |piece| {
        // The vectors are charged for until the last is written.
        let _ = &answers;
        yield_now().map(|()| Ok::<_, Infallible>(piece))
    });
    Ok((JSON, Body::from_stream(pieces)).into_response())
}

async fn count_tokens(State(app): State<App>, request: Request) -> Result<Json<Value>, ApiError> {
    let parse =
        |fields| anthropic::parse_count(fields).map(|(model, chat)| (Task::Count(chat), model));
    let (task, model) = read_task(request, parse).await?;
    let (tokens, mut answers) = app.supervisor.submit(model, task).await?;
    // Leaving before the end would count as a cancel.
    answers.next().await?;
    Ok(Json(anthropic::token_count(tokens)))
}

async fn list_models(State(app): State<App>, headers: HeaderMap) -> Result<Json<Value>, ApiError> {
    Ok(Json(models::list(
        &names(&app).await?,
        is_anthropic(&headers),
    )))
}

async fn one_model(
    State(app): State<App>,
    headers: HeaderMap,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    if !names(&app).await?.contains(&name) {
        let hint = "/v1/models lists them all".into();
        return Err(Rejection::Unknown { name, hint }.into());
    }
    Ok(Json(models::one(&name, is_anthropic(&headers))))
}

async fn names(app: &App) -> Result<Vec<String>, Rejection> {
    let names = app.supervisor.look(|core| {
        let models = core.list().into_iter().map(|model| model.name);
        let aliases = core.aliases().map(|(alias, _)| alias.clone());
        models.chain(aliases).collect()
    });
    names.await
}

/// Anthropic's clients say so in every request.
fn is_anthropic(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

/// Puts any error on Anthropic's routes into its envelope. It lies outside every layer that refuses.
pub async fn rewrap_errors(request: Request, next: Next) -> Response {
    let applies =
        request.uri().path().starts_with("/v1/messages") || is_anthropic(request.headers());
    let mut response = next.run(request).await;
    if applies && let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = anthropic::envelope(&error).to_string().into();
    }
    response
}
