//! For tests: the real templates, parsers and grammars, with a model that follows a script.

use std::sync::{Arc, LazyLock};

use berth_ggml::{LoadMode, Model, ModelOptions, Token};
use berth_protocol::{Chat, Delta, Finish, Generation, Prompt, RequestError, Sampling, Task};
use berth_test_models::tokenizer::END_OF_TURN;
use berth_test_models::{Family, Spec};

use crate::serve::choice::{Choice, OutputHandler};
use crate::serve::prepare::Preparer;

/// Only its vocabulary is used, in which nearly every token is a byte.
static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let path = Spec::smallest(Family::Dense).write(folder.path().join("m.gguf"));
    let options = ModelOptions {
        mode: LoadMode::DryRun,
        ..ModelOptions::default()
    };
    Model::load(&path, &options, &mut |_| {}).unwrap()
});

#[derive(Debug, Default, PartialEq)]
pub struct Played {
    pub reasoning: String,
    pub text: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
    pub finish: Option<Finish>,
    pub reasoning_tokens: u32,
}

pub fn generation(chat: Chat) -> Generation {
    Generation {
        prompt: Prompt::Chat(Box::new(chat)),
        choices: 1,
        max_tokens: Some(400),
        stop: Vec::new(),
        logprobs: None,
        sampling: Sampling {
            temperature: Some(0.0),
            ..Sampling::default()
        },
    }
}

pub fn request(asked: Generation) -> Result<Choice<'static>, RequestError> {
    let prepared = Preparer::new(&MODEL, 1 << 16).prepare(Task::Generate(asked))?;
    Ok(prepared.choices.into_values().next().unwrap())
}

/// The model wants to write `script` and end. Kept from that, it closes what it has open.
pub fn play(asked: Generation, script: &str) -> Played {
    let vocab = MODEL.vocab();
    let mut script = vocab.tokenize(script, true).unwrap().into_iter().peekable();
    let mut usual = vec![0.0; vocab.size()];
    for (rank, &byte) in b"\n 0,</>{]}\"".iter().enumerate() {
        usual[usize::from(byte)] = rank as f32 - 1.5;
    }
    usual[END_OF_TURN as usize] = 20.0;
    act(request(asked).unwrap(), |last| {
        script.next_if(|&token| Some(token) == last);
        let mut logits = usual.clone();
        script
            .peek()
            .inspect(|&&token| logits[token as usize] = 30.0);
        logits
    })
}

/// `model` gives the logits after the answer's last token.
pub fn act(choice: Choice, mut model: impl FnMut(Option<Token>) -> Vec<f32>) -> Played {
    let OutputHandler::Generate(mut generator) = choice.handler else {
        panic!("an embedding has no answer");
    };
    let (mut played, mut last) = (Played::default(), None);
    while played.finish.is_none() {
        let (token, deltas) = generator.next_token(&model(last)).unwrap();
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
        last = token;
    }
    played.reasoning_tokens = generator.reasoning_tokens();
    played
}
