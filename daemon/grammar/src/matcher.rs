//! Follows an answer through its grammar, and says which tokens may come next.

use std::sync::Arc;

use fancy_regex::Regex;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::limits::limits;
use crate::{Mask, Rules};

/// The tokens of each are settled at once wherever all such text is allowed, as in a JSON string or
/// in a tag.
const SLICES: [&str; 4] = [
    r"[ \n\r\t]+",
    r#"[^"\\<>\[\]{}\x00-\x1f\x7f]{1,10}"#,
    r#"[^"\\<>\[\]{}\x00-\x1f\x7f]{1,30}"#,
    r#"[^"\\<>\[\]{}\x00-\x1f\x7f]+"#,
];

/// No trigger is longer, with a tool's name in it.
const LONGEST_TRIGGER: usize = 4096;

/// A model's tokens, in a trie. A token for each byte follows them, and one that ends an answer.
pub struct Vocabulary {
    factory: ParserFactory,
    size: u32,
    endings: Vec<usize>,
}

impl Vocabulary {
    /// Takes each token's bytes, and `None` for one that ends an answer.
    pub fn new(tokens: impl Iterator<Item = Option<Vec<u8>>>) -> Result<Self, String> {
        let (mut words, mut endings) = (Vec::new(), Vec::new());
        for bytes in tokens {
            endings.extend(bytes.is_none().then_some(words.len()));
            words.push(bytes.unwrap_or_default());
        }
        let size = words.len() as u32;
        words.extend((0..=u8::MAX).map(|byte| vec![byte]));
        // This byte is in no text, and marks llguidance's own special tokens.
        words
            .iter_mut()
            .filter(|word| word.contains(&0xff))
            .for_each(Vec::clear);
        words.push(b"\xff<end>".into());
        let trie = TokTrie::from(&TokRxInfo::new(size + 257, size + 256), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let factory = ParserFactory::new(
            &tokens,
            InferenceCapabilities::default(),
            &SLICES.map(String::from),
        );
        let mut factory = factory.map_err(|error| error.to_string())?;
        *factory.quiet().limits_mut() = limits();
        Ok(Self {
            factory,
            size,
            endings,
        })
    }
}

/// From where on a grammar holds.
pub enum Start<'a> {
    /// From the start, where the prompt has already given this opening.
    Answer(&'a str),
    /// From one of these words or patterns, or a pattern's first group.
    Trigger {
        words: Vec<String>,
        patterns: Vec<String>,
    },
    /// A call is bare JSON. It holds from the first brace on, once that has turned out to begin a call.
    Brace,
}

#[derive(Clone)]
enum State {
    /// The answer so far has a character for each byte, since a token may end inside a character.
    Waiting {
        triggers: Arc<[Regex]>,
        answer: String,
        is_certain: bool,
    },
    Tentative,
    /// What began like a call was none.
    Lapsed,
    Binding,
}

#[derive(Clone)]
pub struct Grammar<'v> {
    vocabulary: &'v Vocabulary,
    matcher: Matcher,
    state: State,
}

fn bytewise(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

impl<'v> Grammar<'v> {
    pub fn new(vocabulary: &'v Vocabulary, rules: Rules, start: Start) -> Result<Self, String> {
        let unfit = |cause: String| {
            format!("no answer can be held to this schema or these tools: {cause:.300}")
        };
        let parser = vocabulary
            .factory
            .create_parser(rules.grammar(matches!(start, Start::Answer(_)))?);
        let matcher = Matcher::new(Ok(parser.map_err(|error| unfit(error.to_string()))?));
        let mut grammar = Self {
            vocabulary,
            matcher,
            state: State::Binding,
        };
        let (words, mut patterns, is_certain) = match start {
            Start::Answer(opening) => {
                grammar
                    .feed(opening.as_bytes())
                    .map_err(|_| unfit("its given beginning does not fit".into()))?;
                return Ok(grammar);
            }
            Start::Trigger { words, patterns } => (words, patterns, true),
            Start::Brace => (vec!["{".into()], Vec::new(), false),
        };
        let words = Vec::from_iter(
            words
                .iter()
                .map(|word| regex_syntax::escape(&bytewise(word.as_bytes()))),
        );
        patterns.extend((!words.is_empty()).then(|| words.join("|")));
        let triggers = patterns
            .iter()
            .map(|pattern| Regex::new(pattern))
            .collect::<Result<_, _>>();
        let triggers = triggers.map_err(|error| unfit(error.to_string()))?;
        grammar.state = State::Waiting {
            triggers,
            answer: String::new(),
            is_certain,
        };
        Ok(grammar)
    }

    /// The tokens that may come next. `None` while any may.
    pub fn allowed(&mut self) -> Result<Option<Mask>, String> {
        if !matches!(self.state, State::Binding) {
            return Ok(None);
        }
        let found = self.matcher.compute_mask_or_eos().map_err(|cause| {
            format!(
                "the schema takes too much work to follow. Simplify it: {:.200}",
                cause.to_string()
            )
        })?;
        let Vocabulary { size, endings, .. } = self.vocabulary;
        let mut mask = Mask(
            found
                .as_slice()
                .iter()
                .flat_map(|bits| bits.to_le_bytes())
                .collect(),
        );
        mask.0.truncate(size.div_ceil(8) as usize);
        if let Some(last) = mask.0.last_mut().filter(|_| size % 8 != 0) {
            *last &= (1 << (size % 8)) - 1;
        }
        if found.is_allowed(size + 256) {
            endings.iter().for_each(|&token| mask.insert(token));
        }
        Ok(Some(mask))
    }

    /// Moves on by these bytes of the answer. False if they break its format.
    pub fn accept(&mut self, bytes: &[u8]) -> bool {
        match &mut self.state {
            State::Binding => return self.feed(bytes).is_ok(),
            State::Tentative => self
                .feed(bytes)
                .unwrap_or_else(|()| self.state = State::Lapsed),
            State::Waiting {
                triggers,
                answer,
                is_certain,
            } => {
                let from = answer.floor_char_boundary(answer.len().saturating_sub(LONGEST_TRIGGER));
                *answer += &bytewise(bytes);
                let starts = triggers.iter().filter_map(|trigger| {
                    let found = trigger.captures_from_pos(answer.as_str(), from).ok()??;
                    Some(found.get(1).or(found.get(0))?.start())
                });
                if let Some(start) = starts.min() {
                    let call = Vec::from_iter(answer[start..].chars().map(|byte| byte as u8));
                    self.state = if *is_certain {
                        State::Binding
                    } else {
                        State::Tentative
                    };
                    return self.accept(&call);
                }
            }
            State::Lapsed => {}
        }
        true
    }

    /// The answer has been found to hold a call. False if the grammar can no longer hold that.
    pub fn confirm_call(&mut self) -> bool {
        if let State::Tentative = self.state {
            self.state = State::Binding;
        }
        !matches!(self.state, State::Lapsed)
    }

    fn feed(&mut self, bytes: &[u8]) -> Result<(), ()> {
        let tokens = Vec::from_iter(
            bytes
                .iter()
                .map(|&byte| self.vocabulary.size + u32::from(byte)),
        );
        match tokens.is_empty() {
            true => Ok(()),
            false => self.matcher.consume_tokens(&tokens).map_err(drop),
        }
    }
}
