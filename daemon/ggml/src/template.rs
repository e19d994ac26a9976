//! A model's chat template, and the format of the answers that it asks for.

use std::ffi::CString;
use std::ptr::NonNull;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::text::{from_json, to_json, with_sink};
use crate::{Error, Model, Result, sys};

#[derive(Debug)]
pub struct Template(NonNull<sys::berth_template>);

// SAFETY: the parsed template is owned data, tied to no thread.
unsafe impl Send for Template {}

/// Messages and tools are in OpenAI's shapes.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Conversation {
    pub messages: Vec<Value>,
    /// The answer goes on from the last message.
    pub continues: bool,
    pub tools: Vec<Value>,
    pub calls: CallPolicy,
    pub several_calls: bool,
    pub schema: Option<Value>,
    pub reasons: bool,
    pub variables: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CallPolicy {
    #[default]
    None,
    Auto,
    Required,
}

#[derive(Debug, Deserialize)]
pub struct Rendered {
    /// Up to where the model goes on.
    pub prompt: String,
    pub format: ChatFormat,
}

/// How the model sets reasoning, text and tool calls apart in its answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChatFormat {
    /// The end of the prompt, with which the answer's turn begins.
    pub opening: String,
    mapper: i32,
    /// A PEG, as JSON.
    pub parser: String,
    /// The engine would hold the answer to that PEG.
    pub has_grammar: bool,
    /// An argument's members and items have tags of their own.
    pub tags_members: bool,
    /// The grammar holds only from a trigger on.
    pub lazy: bool,
    pub triggers: Vec<Trigger>,
    /// Empty where the model does not reason, or does not mark where it begins to.
    pub reasoning_start: String,
    pub reasoning_ends: Vec<String>,
    /// What the parser has to see, even where it is a control token.
    pub preserved_tokens: Vec<String>,
    /// These end an answer, beside the model's own end tokens.
    pub stops: Vec<String>,
}

/// What a tool call begins with.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    Word(String),
    Pattern(String),
}

impl ChatFormat {
    /// Whether a grammar holds the answer from its first token to its last.
    pub fn binds_whole_answer(&self) -> bool {
        self.has_grammar && !self.lazy
    }
}

impl Template {
    /// From `source`, which is Jinja, or else from the model's file.
    pub fn new(model: &Model, source: Option<&str>) -> Result<Self> {
        // SAFETY: the model is live, and a null name asks for its default template.
        let has_own =
            !unsafe { sys::llama_model_chat_template(model.raw(), std::ptr::null()) }.is_null();
        if source.is_none() && !has_own {
            // The engine would take ChatML without a word, whatever the model was trained on.
            return Err(Error("the model's file has no chat template".into()));
        }
        let unreadable =
            |cause| Error(format!("the model's chat template does not parse: {cause}"));
        let source =
            CString::new(source.unwrap_or("")).map_err(|error| unreadable(error.to_string()))?;
        // SAFETY: the model is live, and the template keeps no pointer to any argument.
        let (raw, cause) = with_sink(|sink, user| unsafe {
            sys::berth_template_new(model.raw(), source.as_ptr(), sink, user)
        });
        NonNull::new(raw).map(Self).ok_or_else(|| unreadable(cause))
    }

    /// Whether it shows the model both the tools and its earlier calls of them.
    pub fn has_tools(&self) -> bool {
        // SAFETY: the template is live.
        unsafe { sys::berth_template_has_tools(self.0.as_ptr()) }
    }

    pub fn render(&self, conversation: &Conversation) -> Result<Rendered> {
        let conversation = to_json(conversation);
        // SAFETY: the template is live, and every argument outlives the call.
        from_json(with_sink(|sink, user| unsafe {
            sys::berth_template_render(self.0.as_ptr(), conversation.as_ptr(), sink, user)
        }))
        .map_err(|cause| {
            Error(format!(
                "the model's chat template refuses this conversation: {cause}"
            ))
        })
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: we own the template.
        unsafe { sys::berth_template_free(self.0.as_ptr()) }
    }
}
