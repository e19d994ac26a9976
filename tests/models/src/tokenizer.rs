//! The generated models' byte-level BPE tokenizer.
//!
//! Token N below 256 is the byte N. The control tokens follow, and then merges of capital letters
//! (`AA`, `AB`, ...). So text without two capitals in a row has one token for each byte.

use std::ops::Range;

use berth_store::gguf::Metadata;

use crate::Spec;

pub const CONTROL: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
pub const CONTROL_IDS: Range<u32> = 256..259;
pub const END_OF_TURN: u32 = 258;

/// A message costs 4 tokens beside its role and content, and the answer's opening 11.
pub const TEMPLATE: &str = "{% for message in messages %}\
    {{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}\
    {% endfor %}\
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

/// How byte-level BPE spells each byte: as itself where that is visible, else from U+0100 up.
pub fn byte_tokens() -> Vec<String> {
    let mut spare = '\u{100}'..;
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => spare.next(),
    };
    (0..=u8::MAX).filter_map(spell).map(String::from).collect()
}

/// `A` to `Z` for 0 to 25, then `AA` and so on.
fn capitals(number: u32) -> String {
    let start = if number < 26 {
        String::new()
    } else {
        capitals(number / 26 - 1)
    };
    format!("{start}{}", char::from(b'A' + (number % 26) as u8))
}

pub(crate) fn metadata(spec: &Spec) -> Metadata {
    assert!(
        spec.vocabulary > CONTROL_IDS.end,
        "the vocabulary needs room for a merge"
    );
    let merged: Vec<_> = (26..)
        .take((spec.vocabulary - CONTROL_IDS.end) as usize)
        .map(capitals)
        .collect();
    let merge = |token: &String| {
        let (start, last) = token.split_at(token.len() - 1);
        format!("{start} {last}")
    };
    let kind = |id| if CONTROL_IDS.contains(&id) { 3i32 } else { 1 };

    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set(
        "tokenizer.ggml.merges",
        merged.iter().map(merge).collect::<Vec<_>>(),
    );
    metadata.set(
        "tokenizer.ggml.tokens",
        [byte_tokens(), CONTROL.map(String::from).into(), merged].concat(),
    );
    metadata.set(
        "tokenizer.ggml.token_type",
        (0..spec.vocabulary).map(kind).collect::<Vec<_>>(),
    );
    metadata.set("tokenizer.ggml.bos_token_id", CONTROL_IDS.start);
    metadata.set("tokenizer.ggml.eos_token_id", END_OF_TURN);
    metadata.set("tokenizer.ggml.add_bos_token", false);
    if let Some(template) = &spec.chat_template {
        metadata.set("tokenizer.chat_template", template.as_str());
    }
    metadata
}
