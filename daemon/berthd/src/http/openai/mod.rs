//! OpenAI's chat and completion routes.

mod reply;
mod request;

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use self::reply::{Ending, Text, Writer};
use self::request::{Api, Call};
use super::inference::{Answering, Progress};
use super::{ApiError, App, read_json};
use berth_engine::protocol::{Finish, Piece};

pub async fn models(State(app): State<App>) -> Result<Json<Value>, ApiError> {
    let models = app.supervisor.look(|core| core.list()).await?.into_iter();
    let describe =
        |name| json!({ "id": name, "object": "model", "created": 0, "owned_by": "berth" });
    let data: Vec<_> = models.map(|model| describe(model.name)).collect();
    Ok(Json(json!({ "object": "list", "data": data })))
}

pub async fn chat(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    answer(&app, Call::parse(Api::Chat, read_json(request).await?)?).await
}

pub async fn completion(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    answer(
        &app,
        Call::parse(Api::Completion, read_json(request).await?)?,
    )
    .await
}

async fn answer(app: &App, call: Call) -> Result<Response, ApiError> {
    let mut writer = Writer::new(&call);
    let mut answering = call.inference.start(&app.supervisor).await?;
    if call.stream {
        return Ok(event_stream(writer, answering));
    }
    let mut whole = Text::default();
    loop {
        match next(&mut answering).await? {
            Ok(text) => {
                whole.text += &text.text;
                whole.logprobs.extend(text.logprobs);
            }
            Err(ending) => return Ok(Json(writer.whole(&whole, &ending)).into_response()),
        }
    }
}

async fn next(answering: &mut Answering) -> Result<Result<Text, Ending>, ApiError> {
    let mut finish = Finish::End;
    loop {
        match answering.next().await? {
            Progress::Piece {
                piece: Piece::Text { text, logprobs },
                ..
            } => return Ok(Ok(Text { text, logprobs })),
            Progress::Piece {
                piece: Piece::Finish(why),
                ..
            } => finish = why,
            Progress::Piece { .. } => {}
            Progress::Done(usage) => return Ok(Err(Ending { finish, usage })),
        }
    }
}

/// A stream that cannot finish ends in an error event, and without `[DONE]`.
fn event_stream(writer: Writer, answering: Answering) -> Response {
    let event = |data: Value| format!("data: {data}\n\n");
    let opening = stream::iter(writer.opening().map(event));
    let rest = stream::unfold(Some((writer, answering)), move |state| async move {
        let (mut writer, mut answering) = state?;
        Some(match next(&mut answering).await {
            Ok(Ok(text)) => (event(writer.chunk(&text)), Some((writer, answering))),
            Ok(Err(ending)) => {
                let closing: String = writer.closing(&ending).into_iter().map(event).collect();
                (closing + "data: [DONE]\n\n", None)
            }
            Err(error) => (event(json!(error.body())), None),
        })
    });
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (
        headers,
        Body::from_stream(opening.chain(rest).map(Ok::<_, Infallible>)),
    )
        .into_response()
}
