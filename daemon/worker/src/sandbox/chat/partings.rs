//! Finds where a later prompt is likely to part from this one, whatever the template.
//!
//! These are only hints for checkpoints. One that is off costs time, and changes no answer.

use berth_ggml::{Conversation, Rendered};

/// Positions among the prompt's tokens, of which there are `tokens`: after the system text and the
/// tools, at the last user message, and before the answer's opening. `count` tokenizes some text.
pub fn of(
    shown: &Conversation,
    rendered: &Rendered,
    tokens: usize,
    count: impl Fn(&str) -> Option<usize>,
) -> Vec<usize> {
    let prompt = &rendered.prompt;
    let texts = |role: &'static str| {
        let messages = shown.messages.iter().filter(move |it| it["role"] == role);
        messages.filter_map(|it| {
            it["content"]
                .as_str()
                .map(str::trim)
                .filter(|text| !text.is_empty())
        })
    };
    let before_opening = prompt
        .strip_suffix(&rendered.format.opening)
        .unwrap_or(prompt);
    let system = texts("system")
        .next()
        .and_then(|text| Some(prompt.find(text)? + text.len()));
    let first = texts("user").next().and_then(|text| {
        let start = system.unwrap_or(0);
        count(&prompt[..start + prompt[start..].find(text)?])
    });
    let from = |offset: usize| tokens.checked_sub(count(&prompt[offset..])?);
    let last = texts("user")
        .next_back()
        .and_then(|text| from(before_opening.rfind(text)?));
    // A message's first characters may share a token with those before them.
    let messages = [first, last]
        .into_iter()
        .flatten()
        .map(|it| it.saturating_sub(1));
    let turn = from(before_opening.len())
        .unwrap_or(tokens)
        .min(tokens.saturating_sub(1));
    let mut partings = Vec::from_iter(messages.filter(|&it| it < turn).chain([turn]));
    partings.sort_unstable();
    partings
}
