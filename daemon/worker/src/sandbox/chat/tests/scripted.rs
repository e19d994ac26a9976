//! The real templates, parsers and grammars, with a model that follows a script.

use std::sync::{Arc, LazyLock};

use berth_ggml::{LoadMode, Model, ModelOptions, Token};
use berth_protocol::{
    Chat, Delta, Finish, Generation, Message, Prompt, RequestDefaults, RequestError, Sampling, Task,
};
use berth_test_models::tokenizer::END_OF_TURN;
use berth_test_models::{Family, Spec};

use crate::sandbox::chat::{Guide, Tokenizer};
use crate::sandbox::prepare::Preparer;
use crate::serve::sampling::{Defaults, Picker};
use crate::wire::{Answers, ModelFacts, Report, Work};

pub const TAGGED: &str = include_str!("../../../../../../tests/data/chatml-tools.jinja");

/// Only its vocabulary is used, in which nearly every token is a byte.
pub static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let path = Spec::smallest(Family::Dense).write(folder.path().join("m.gguf"));
    let options = ModelOptions {
        mode: LoadMode::DryRun,
        ..ModelOptions::default()
    };
    Model::load(&path, &options, &mut |_| {}).unwrap()
});
static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::new(&MODEL));

#[derive(Debug, Default, PartialEq)]
pub struct Played {
    pub reasoning: String,
    pub text: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
    pub finish: Option<Finish>,
    pub reasoning_tokens: u32,
}

pub struct Request {
    pub answers: Answers,
    guide: Guide<'static>,
}

pub fn chat() -> Chat {
    Chat {
        messages: vec![Message {
            content: "Hi".into(),
            ..Message::default()
        }],
        ..Chat::default()
    }
}

pub fn generation(chat: Chat) -> Generation {
    Generation {
        prompt: Prompt::Chat(Box::new(chat)),
        choices: 1,
        max_tokens: Some(2000),
        stop: Vec::new(),
        logprobs: None,
        sampling: Sampling {
            temperature: Some(0.0),
            ..Sampling::default()
        },
    }
}

/// Without a template, the model's own is used.
pub fn request_with(template: Option<&str>, asked: Generation) -> Result<Request, RequestError> {
    let model = ModelFacts {
        context: 1 << 22,
        takes_whole_inputs: false,
        embedding: Ok(1),
    };
    let defaults = RequestDefaults {
        template: template.map(str::to_owned),
        ..RequestDefaults::default()
    };
    match Preparer::new(&TOKENIZER).prepare(Task::Generate(asked), &model, &defaults, &|_| {})? {
        (Work::Generate(answers), Some(guide), _) => Ok(Request { answers, guide }),
        _ => panic!("a generation has answers"),
    }
}

pub fn request(asked: Generation) -> Result<Request, RequestError> {
    request_with(Some(TAGGED), asked)
}

pub fn play(asked: Generation, script: &str) -> Played {
    request(asked).unwrap().play(script)
}

impl Request {
    /// The model wants to write `script` and end. Kept from that, it closes what it has open.
    pub fn play(self, script: &str) -> Played {
        self.try_play(script).unwrap()
    }

    pub fn try_play(self, script: &str) -> Result<Played, String> {
        let vocab = MODEL.vocab();
        let mut script = vocab.tokenize(script, true).unwrap().into_iter().peekable();
        let mut usual = vec![0.0; vocab.size()];
        for (rank, &byte) in b"\n 0,</>{]}\"".iter().enumerate() {
            usual[usize::from(byte)] = rank as f32 - 1.5;
        }
        usual[END_OF_TURN as usize] = 20.0;
        self.act(|last| {
            script.next_if(|&token| Some(token) == last);
            let mut logits = usual.clone();
            script
                .peek()
                .inspect(|&&token| logits[token as usize] = 30.0);
            logits
        })
    }

    /// `model` gives the logits after the answer's last token.
    pub fn act(
        mut self,
        mut model: impl FnMut(Option<Token>) -> Vec<f32>,
    ) -> Result<Played, String> {
        let (vocab, defaults) = (MODEL.vocab(), Defaults::of(&MODEL));
        let mut picker = Picker::new(vocab, &defaults, &self.answers, 0);
        let (mut played, mut last, mut allowed) = (Played::default(), None, self.guide.next()?);
        while played.finish.is_none() {
            let sampled =
                picker.pick(vocab, &defaults, &model(last), std::mem::take(&mut allowed))?;
            last = sampled.token;
            let deltas = match self.guide.report(sampled) {
                Report::Next { deltas, next, .. } => {
                    allowed = next;
                    deltas
                }
                Report::Ended {
                    deltas, reasoning, ..
                } => {
                    played.reasoning_tokens = reasoning;
                    deltas
                }
                Report::Failed(error) => return Err(format!("{error}, after {played:?}")),
                _ => panic!("a guide only follows"),
            };
            for delta in deltas {
                assert_eq!(played.finish, None, "{delta:?} follows the end");
                match delta {
                    Delta::Reasoning(more) => played.reasoning += &more,
                    Delta::Text { text, .. } => played.text += &text,
                    Delta::Call { name, .. } => played.calls.push((name, String::new())),
                    Delta::Arguments(more) => played.calls.last_mut().unwrap().1 += &more,
                    Delta::Finish(finish) => played.finish = Some(finish),
                    Delta::Embedding(_) => panic!("an answer holds no embedding"),
                }
            }
        }
        Ok(played)
    }
}
