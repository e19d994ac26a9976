//! A byte-level BPE tokenizer, its special tokens and its chat template.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::{Value, json};

use super::document::{CONFIG, Document, Documents, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG};
use super::error::{Result, refuse};
use crate::gguf::Metadata;

// The engine's kinds of token.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const ADDED: i32 = 4;
const UNUSED: i32 = 5;

/// The splitting pattern of Llama 3 and its kin, which differ in how they take digits.
fn word_pattern(digits: &str) -> String {
    format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
}

/// `configs` may give `bos_token_id` and `eos_token_id`, and the first that does counts.
pub fn describe(
    documents: &Documents,
    configs: &[&Document],
    size: u32,
    metadata: &mut Metadata,
) -> Result<()> {
    let tokenizer = documents.required(TOKENIZER)?;
    let settings = documents.optional(TOKENIZER_CONFIG)?;
    if tokenizer.value("model.type") != "BPE" {
        return tokenizer.unsupported("model.type");
    }
    tokenizer.allow("model.byte_fallback", &[json!(false)])?;
    tokenizer.allow("model.dropout", &[json!(0)])?;
    tokenizer.allow("model.continuing_subword_prefix", &[json!("")])?;
    tokenizer.allow("model.end_of_word_suffix", &[json!("")])?;
    tokenizer.allow(
        "normalizer",
        &[json!({"type": "Sequence", "normalizers": []})],
    )?;
    if tokenizer.value("decoder.type") != "ByteLevel" {
        return tokenizer.unsupported("decoder");
    }
    settings.allow("auto_map", &[])?;
    for key in ["add_prefix_space", "add_eos_token", "split_special_tokens"] {
        settings.allow(key, &[json!(false)])?;
    }

    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", splitter(&tokenizer)?);
    metadata.set("tokenizer.ggml.merges", merges(&tokenizer)?);
    let (tokens, kinds) = vocabulary(&tokenizer, &settings, size)?;
    special_tokens(&tokenizer, &settings, configs, &tokens, metadata)?;
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", kinds);
    templates(documents, &settings, metadata)
}

/// A pre-tokenizer or post-processor may be absent, a single rule or a list of rules.
fn rules<'a>(value: &'a Value, list: &str) -> &'a [Value] {
    match value[list].as_array() {
        Some(rules) => rules,
        None if value.is_null() => &[],
        None => std::slice::from_ref(value),
    }
}

/// The engine knows each way of splitting text by a model's name. This goes by what the rules do.
fn splitter(tokenizer: &Document) -> Result<&'static str> {
    let bytes = |rule: &Value, splits: bool| {
        rule["type"] == "ByteLevel"
            && rule["add_prefix_space"] == false
            && rule["use_regex"].as_bool().unwrap_or(true) == splits
    };
    let words = |rule: &Value, digits: &str| {
        rule["pattern"]["Regex"] == word_pattern(digits)
            && rule["behavior"] == "Isolated"
            && rule["invert"] == false
    };
    let whole_words = tokenizer.get("model.ignore_merges")?.unwrap_or(false);
    let name = match rules(tokenizer.value("pre_tokenizer"), "pretokenizers") {
        [only] if bytes(only, true) => "gpt-2",
        [first, last] if first["individual_digits"] == true && bytes(last, true) => "smollm",
        [first, last] if words(first, r"\p{N}") && bytes(last, false) => "qwen2",
        [first, last] if words(first, r"\p{N}{1,3}") && bytes(last, false) => {
            return Ok(if whole_words {
                "llama-bpe"
            } else {
                "smaug-bpe"
            });
        }
        _ => return tokenizer.unsupported("pre_tokenizer"),
    };
    if whole_words {
        tokenizer.unsupported("model.ignore_merges")
    } else {
        Ok(name)
    }
}

fn merges(tokenizer: &Document) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Merge {
        Joined(String),
        Pair([String; 2]),
    }
    let join = |merge| match merge {
        Merge::Joined(joined) => joined,
        Merge::Pair(pair) => pair.join(" "),
    };
    let merges: Vec<_> = tokenizer
        .require::<Vec<_>>("model.merges")?
        .into_iter()
        .map(join)
        .collect();
    match merges.iter().find(|merge| merge.matches(' ').count() != 1) {
        Some(merge) => refuse(format!(
            "{TOKENIZER} has the merge {merge:?}, which is not byte-level"
        )),
        None => Ok(merges),
    }
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct AddedToken {
    id: u32,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

/// Each token's text and kind, for every row of the embeddings.
fn vocabulary(
    tokenizer: &Document,
    settings: &Document,
    size: u32,
) -> Result<(Vec<String>, Vec<i32>)> {
    let plain: HashMap<&str, u32> = tokenizer.require("model.vocab")?;
    // The engine drops a byte that has no token, as transformers does only without an unknown one.
    let byte_tokens = plain.keys().filter(|text| text.chars().count() == 1);
    if byte_tokens.count() < 256 {
        tokenizer.allow("model.unk_token", &[])?;
    }
    let mut added: Vec<AddedToken> = tokenizer.get("added_tokens")?.unwrap_or_default();
    let more: BTreeMap<u32, AddedToken> = settings.get("added_tokens_decoder")?.unwrap_or_default();
    added.extend(
        more.into_iter()
            .map(|(id, token)| AddedToken { id, ..token }),
    );
    for token in &added {
        let flags = [
            ("lstrip", token.lstrip),
            ("rstrip", token.rstrip),
            ("single_word", token.single_word),
        ];
        if let Some((flag, _)) = flags.iter().find(|(_, set)| *set) {
            return refuse(format!(
                "the token {:?} has {flag} = true, which the import does not support",
                token.content
            ));
        }
    }

    let plain = plain.iter().map(|(&text, &id)| (id, text, NORMAL));
    let added = added.iter().map(|token| {
        let kind = if token.special { CONTROL } else { ADDED };
        (token.id, &*token.content, kind)
    });
    let mut entries: Vec<Option<(&str, i32)>> = vec![None; size as usize];
    let mut ids = HashMap::new();
    for (id, text, kind) in plain.chain(added) {
        let Some(entry) = entries.get_mut(id as usize) else {
            return refuse(format!(
                "the token {text:?} has id {id}, past the vocab_size of {size} in {CONFIG}"
            ));
        };
        if entry.is_some_and(|(other, _)| other != text) || *ids.entry(text).or_insert(id) != id {
            return refuse(format!(
                "the token {text:?} or its id {id} is given twice, in different ways"
            ));
        }
        *entry = Some((text, kind));
    }
    let entry = |(id, entry): (usize, Option<(&str, i32)>)| match entry {
        Some((text, kind)) => (text.to_owned(), kind),
        None => (format!("[unused {id}]"), UNUSED),
    };
    Ok(entries.into_iter().enumerate().map(entry).unzip())
}

/// The token that the post-processor puts before every text.
fn opening_token(tokenizer: &Document) -> Result<Option<&str>> {
    let mut opening = None;
    for rule in rules(tokenizer.value("post_processor"), "processors") {
        let is_text = |part: &Value| part["Sequence"].is_object();
        match (
            rule["type"].as_str(),
            rule["single"].as_array().map(Vec::as_slice),
        ) {
            (Some("ByteLevel"), _) => {}
            (Some("TemplateProcessing"), Some([text])) if is_text(text) => {}
            (Some("TemplateProcessing"), Some([first, text]))
                if is_text(text) && opening.is_none() =>
            {
                opening = first["SpecialToken"]["id"].as_str();
            }
            _ => return tokenizer.unsupported("post_processor"),
        }
    }
    Ok(opening)
}

fn special_tokens(
    tokenizer: &Document,
    settings: &Document,
    configs: &[&Document],
    tokens: &[String],
    metadata: &mut Metadata,
) -> Result<()> {
    let id_of = |text: &str| {
        tokens
            .iter()
            .position(|token| token == text)
            .map(|id| id as u32)
    };
    let named = |key: &str| {
        let token = settings.value(key);
        id_of(token.as_str().or(token["content"].as_str())?)
    };
    let numbered = |key: &str| {
        let mut values = configs.iter().map(|config| config.value(key));
        let listed = match values.find(|value| !value.is_null()) {
            Some(Value::Array(ids)) => &ids[..],
            id => id.map_or(&[][..], std::slice::from_ref),
        };
        listed
            .iter()
            .filter_map(Value::as_u64)
            .filter(|&id| id < tokens.len() as u64)
            .map(|id| id as u32)
    };

    // The template writes the first, and any of them ends an answer.
    let mut ends = Vec::from_iter(named("eos_token"));
    for id in numbered("eos_token_id") {
        if !ends.contains(&id) {
            ends.push(id);
        }
    }
    let keys = ["eos", "eot", "eom"];
    if !(1..=keys.len()).contains(&ends.len()) {
        return refuse(format!(
            "its eos_token and eos_token_id give the tokens {ends:?}, and the engine takes one to three"
        ));
    }
    for (key, &id) in keys.iter().zip(&ends) {
        metadata.set(format!("tokenizer.ggml.{key}_token_id"), id);
    }

    let opening = opening_token(tokenizer)?;
    let begin = named("bos_token")
        .or(opening.and_then(id_of))
        .or(numbered("bos_token_id").next());
    if opening.is_some_and(|text| begin.is_none() || id_of(text) != begin) {
        return tokenizer.unsupported("post_processor");
    }
    // Where the two files disagree, so do the versions of transformers.
    settings.allow("add_bos_token", &[json!(opening.is_some())])?;
    metadata.set("tokenizer.ggml.add_bos_token", opening.is_some());
    // Left out, it would default to an ordinary token.
    metadata.set("tokenizer.ggml.bos_token_id", begin.unwrap_or(ends[0]));
    Ok(())
}

fn templates(documents: &Documents, settings: &Document, metadata: &mut Metadata) -> Result<()> {
    #[derive(Deserialize)]
    struct Named<'a> {
        name: &'a str,
        template: &'a str,
    }
    const KEY: &str = "tokenizer.chat_template";
    if let Some(template) = documents
        .text(TEMPLATE)?
        .or(settings.value("chat_template").as_str())
    {
        metadata.set(KEY, template);
        return Ok(());
    }
    for Named { name, template } in settings.get::<Vec<_>>("chat_template")?.unwrap_or_default() {
        match name {
            "default" => metadata.set(KEY, template),
            _ => metadata.set(format!("{KEY}.{name}"), template),
        }
    }
    Ok(())
}
