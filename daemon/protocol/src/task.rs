//! What a client can ask of a model, whichever API it speaks.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    Generate(Generation),
    /// Each input is a choice, which gets one [`Delta::Embedding`](crate::Delta::Embedding).
    Embed {
        inputs: Vec<Input>,
        /// Keeps only the first so many values of each.
        dimensions: Option<u32>,
    },
    /// Runs nothing, and takes a prompt longer than the context. The count is in the usage.
    Count(Chat),
}

/// What a model's config says about its tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestDefaults {
    /// Jinja, in place of the model's own.
    pub template: Option<String>,
    pub sampling: Sampling,
    /// Token ids to embed are taken to be the model's own.
    pub embed_token_ids: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Generation {
    pub prompt: Prompt,
    /// How many answers, at least one.
    pub choices: u32,
    /// For each choice, reasoning included. `None`: until the model stops or the context is full.
    pub max_tokens: Option<u32>,
    /// These end an answer's text, and not its reasoning or a tool call.
    pub stop: Vec<String>,
    /// Asks for log-probabilities, with this many alternatives for each token.
    pub logprobs: Option<u32>,
    pub sampling: Sampling,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Prompt {
    /// Goes through the model's template. Control tokens anywhere in it stay text.
    Chat(Box<Chat>),
    /// Taken as it is, control tokens included.
    Raw(Input),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Text(String),
    Tokens(Vec<i32>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The last message is the assistant's, and the answer goes on from its text.
    pub continues: bool,
    pub tools: Vec<Tool>,
    /// One that asks for a call has a tool to match.
    pub tool_choice: ToolChoice,
    /// An answer holds at most one tool call.
    pub single_call: bool,
    /// A JSON schema that the answer's text keeps to.
    pub schema: Option<Value>,
    pub reasoning: Reasoning,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// The speaker's.
    pub name: Option<String>,
    /// The assistant's, from an earlier answer.
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's result answers.
    pub tool_call_id: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON schema of an object.
    pub parameters: Value,
    /// A keyword of the schema that cannot be enforced is refused, and not left to the model.
    pub strict: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// As the client sent them: an object, or a string that should be the JSON text of one.
    pub arguments: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// A model that does not reason takes any of these, and answers as it always does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reasoning {
    /// Such as "low" or "high", for the template.
    pub effort: Option<String>,
    /// The most tokens of reasoning. 0 turns it off.
    pub budget: Option<u32>,
}

/// A field that is `None` takes the config's default, or else the model file's, or else berth's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(i32, f32)>,
    /// Keeps going past the model's end-of-text tokens, for benchmarks.
    pub ignore_eos: bool,
}

impl Sampling {
    pub const TEMPERATURE: RangeInclusive<f32> = 0.0..=2.0;
    /// For `top_p` and `min_p`.
    pub const SHARE: RangeInclusive<f32> = 0.0..=1.0;
    pub const REPEAT_PENALTY: RangeInclusive<f32> = 0.1..=10.0;
    /// For presence and frequency.
    pub const PENALTY: RangeInclusive<f32> = -2.0..=2.0;

    pub fn default_to(&mut self, usual: &Self) {
        self.temperature = self.temperature.or(usual.temperature);
        self.top_p = self.top_p.or(usual.top_p);
        self.top_k = self.top_k.or(usual.top_k);
        self.min_p = self.min_p.or(usual.min_p);
        self.repeat_penalty = self.repeat_penalty.or(usual.repeat_penalty);
        self.presence_penalty = self.presence_penalty.or(usual.presence_penalty);
        self.frequency_penalty = self.frequency_penalty.or(usual.frequency_penalty);
    }
}
