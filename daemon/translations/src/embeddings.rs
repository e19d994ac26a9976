//! OpenAI's embeddings API.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_protocol::{Answer, Delta, Input, Task};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{ApiError, Fields, reading};

const MAX_INPUTS: usize = 2048;

pub struct List {
    pub model: String,
    vectors: Vec<(u32, Vec<f32>)>,
    tokens: u32,
    encode: fn(Vec<f32>) -> Encoded,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: u32,
    embedding: Encoded,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Floats(Vec<f32>),
    Base64(String),
}

/// Gives the task, and the reply that its answers go into.
pub fn parse(mut fields: Fields) -> Result<(Task, List), ApiError> {
    let model = reading::model(&mut fields)?;
    let task = Task::Embed {
        inputs: inputs(&mut fields)?,
        dimensions: fields.integer("dimensions", 1..=u32::MAX)?,
    };
    let encode = match fields.one_of("encoding_format", &["float", "base64"])? {
        Some("base64") => base64,
        _ => Encoded::Floats,
    };
    fields.finish(&["user"])?;
    Ok((
        task,
        List {
            model,
            vectors: Vec::new(),
            tokens: 0,
            encode,
        },
    ))
}

impl List {
    pub fn add(&mut self, answer: Answer) {
        match answer {
            Answer::Delta {
                choice,
                delta: Delta::Embedding(values),
            } => self.vectors.push((choice, values)),
            Answer::Done { usage } => self.tokens = usage.prompt,
            Answer::Accepted { .. } | Answer::Delta { .. } => {}
        }
    }

    /// The reply's JSON, a vector at a time: all of it can be hundreds of megabytes.
    pub fn into_pieces(mut self) -> impl Iterator<Item = String> {
        self.vectors.sort_by_key(|&(index, _)| index);
        let vectors = self.vectors.into_iter().map(move |(index, values)| {
            let embedding = Embedding {
                object: "embedding",
                index,
                embedding: (self.encode)(values),
            };
            let comma = if index == 0 { "" } else { "," };
            comma.to_owned() + &serde_json::to_string(&embedding).expect("every key is a string")
        });
        let usage = json!({ "prompt_tokens": self.tokens, "total_tokens": self.tokens });
        let end = format!(r#"],"model":{},"usage":{usage}}}"#, Value::from(self.model));
        [r#"{"object":"list","data":["#.to_owned()]
            .into_iter()
            .chain(vectors)
            .chain([end])
    }
}

fn inputs(fields: &mut Fields) -> Result<Vec<Input>, ApiError> {
    let inputs = reading::inputs(fields, "input")?;
    if inputs.len() > MAX_INPUTS {
        let problem = format!("has {} items, and the limit is {MAX_INPUTS}", inputs.len());
        return Err(fields.error("input", &problem));
    }
    let is_empty = |input: &Input| match input {
        Input::Text(text) => text.is_empty(),
        Input::Tokens(tokens) => tokens.is_empty(),
    };
    match inputs.iter().position(is_empty) {
        Some(index) => Err(fields.error(&format!("input[{index}]"), "is empty. Leave it out")),
        None => Ok(inputs),
    }
}

fn base64(values: Vec<f32>) -> Encoded {
    let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
    Encoded::Base64(BASE64_STANDARD.encode(bytes))
}
