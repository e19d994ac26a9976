//! OpenAI's embeddings route.

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_engine::protocol::{Input, Piece, Task};
use serde::Serialize;
use serde_json::{Value, json};

use super::fields::Fields;
use super::inference::{Inference, Progress};
use super::{ApiError, App, read_json, reading};

const MOST_INPUTS: usize = 2048;

/// Typed, because millions of numbers would take many times their size as JSON values.
#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Encoded,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Floats(Vec<f32>),
    Base64(String),
}

pub async fn embed(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    let mut fields = Fields::new(read_json(request).await?)?;
    let model = reading::model(&mut fields)?;
    let task = Task::Embed {
        inputs: inputs(&mut fields)?,
        dimensions: fields.whole("dimensions", 1..=u32::MAX)?,
    };
    let encode = match fields.word("encoding_format", &["float", "base64"])? {
        Some("base64") => base64,
        _ => Encoded::Floats,
    };
    fields.finish(&["user"])?;

    let inference = Inference {
        model: model.clone(),
        task,
    };
    let mut answering = inference.start(&app.supervisor).await?;
    let mut data = Vec::new();
    let usage = loop {
        match answering.next().await? {
            Progress::Piece {
                choice,
                piece: Piece::Embedding(values),
            } => data.push(Embedding {
                object: "embedding",
                index: choice,
                embedding: encode(values),
            }),
            Progress::Piece { .. } => {}
            Progress::Done(usage) => break usage,
        }
    };
    data.sort_by_key(|embedding| embedding.index);
    let list = List {
        object: "list",
        data,
        model,
        usage: json!({ "prompt_tokens": usage.prompt, "total_tokens": usage.prompt }),
    };
    // The largest batch takes long enough to write that other requests would notice.
    let written = tokio::task::spawn_blocking(|| Json(list).into_response());
    written.await.map_err(ApiError::failed)
}

fn inputs(fields: &mut Fields) -> Result<Vec<Input>, ApiError> {
    let inputs = reading::inputs(fields, "input")?;
    if inputs.len() > MOST_INPUTS {
        let problem = format!("has {} items, and the limit is {MOST_INPUTS}", inputs.len());
        return Err(fields.fault("input", &problem));
    }
    let is_empty = |input: &Input| match input {
        Input::Text(text) => text.is_empty(),
        Input::Tokens(tokens) => tokens.is_empty(),
    };
    match inputs.iter().position(is_empty) {
        Some(index) => Err(fields.fault(&format!("input[{index}]"), "is empty. Leave it out")),
        None => Ok(inputs),
    }
}

fn base64(values: Vec<f32>) -> Encoded {
    let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
    Encoded::Base64(BASE64_STANDARD.encode(bytes))
}
