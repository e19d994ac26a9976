//! The routes of OpenAI's and Anthropic's APIs. Each reads a request through its translation,
//! submits the task, and writes the answers back through that translation.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderName};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use berth_api::Rejection;
use berth_protocol::Task;
use berth_translations::{
    ApiError, Fields, GenerationRequest, ReplyWriter, SseStream, Transcript, anthropic, embeddings,
    models, openai, responses,
};
use futures_util::stream;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::App;
use super::body::read_json;
use crate::handle::Answers;

/// The longest that a stream stays silent, so that clients and proxies do not give up on it.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);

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

fn generation<W: ReplyWriter>(
    parse: fn(Fields) -> Result<GenerationRequest<W>, ApiError>,
) -> MethodRouter<App> {
    post(async move |State(app): State<App>, request: Request| {
        let mut asked = parse(Fields::new(read_json(request).await?)?)?;
        let (choices, task) = (asked.generation.choices, Task::Generate(asked.generation));
        let (prompt_tokens, mut answers) = app.supervisor.submit(asked.model, task).await?;
        let mut transcript = Transcript::new(choices, prompt_tokens);
        if asked.stream {
            return Ok(stream_response(
                SseStream::new(asked.writer, transcript),
                answers,
            ));
        }
        while let Some(answer) = answers.next().await? {
            transcript.add(answer, |_, _, _| {});
        }
        Ok::<_, ApiError>(Json(asked.writer.whole(&transcript)).into_response())
    })
}

fn stream_response<W: ReplyWriter>(events: SseStream<W>, answers: Answers) -> Response {
    let texts = stream::unfold((events, answers), async |(mut events, mut answers)| {
        let deadline = Instant::now() + KEEP_ALIVE_INTERVAL;
        loop {
            if let Some(text) = events.take() {
                return Some((Ok::<_, Infallible>(text), (events, answers)));
            }
            match timeout_at(deadline, answers.next()).await {
                Ok(answer) => events.add(answer.transpose()?),
                Err(_) => events.keep_alive(),
            }
        }
    });
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        // Or nginx would hold the events back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(texts)).into_response()
}

async fn embed(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    let (task, mut list) = embeddings::parse(Fields::new(read_json(request).await?)?)?;
    let (_, mut answers) = app.supervisor.submit(list.model.clone(), task).await?;
    while let Some(answer) = answers.next().await? {
        list.add(answer);
    }
    // The largest batch takes long enough to write that other requests would notice.
    let written = tokio::task::spawn_blocking(|| Json(list).into_response());
    written.await.map_err(ApiError::failed)
}

async fn count_tokens(State(app): State<App>, request: Request) -> Result<Json<Value>, ApiError> {
    let (model, chat) = anthropic::parse_count(Fields::new(read_json(request).await?)?)?;
    let (tokens, mut answers) = app.supervisor.submit(model, Task::Count(chat)).await?;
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
