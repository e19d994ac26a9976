//! Finds the models among a repository's GGUF files, and picks one by its quantisation.

use std::collections::BTreeMap;

use super::error::{PullError, Result};
use super::hub::RemoteFile;
use crate::gguf::shard_suffix;

pub const DEFAULT_QUANT: &str = "Q4_K_M";

/// About four bits a weight where that is offered, and else the next larger.
const PREFERRED: [&str; 18] = [
    DEFAULT_QUANT,
    "Q4_K_XL",
    "Q4_K",
    "Q4_K_S",
    "MXFP4",
    "MXFP4_MOE",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q4_1",
    "Q5_K_M",
    "Q5_K_S",
    "Q5_0",
    "Q6_K",
    "Q8_0",
    "F16",
    "BF16",
    "F32",
];

/// Words in the names of GGUF files that go with a model, and are not one.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix.gguf"];

#[derive(Debug)]
pub struct Gguf<'a> {
    /// The path, less the shard's number and `.gguf`.
    stem: &'a str,
    /// `None` unless the names number the shards.
    count: Option<u64>,
    pub shards: Vec<&'a RemoteFile>,
    /// As the name gives it, or else the stem.
    pub quant: String,
}

impl Gguf<'_> {
    pub fn check_shards(&self, repo: &str) -> Result<()> {
        let count = self.count.unwrap_or(0);
        let mut names =
            (0..count).map(|index| format!("{}{}", self.stem, shard_suffix(index, count)));
        match names.find(|name| !self.shards.iter().any(|shard| shard.path == *name)) {
            Some(shard) => Err(PullError::MissingShard {
                repo: repo.to_owned(),
                shard,
            }),
            None => Ok(()),
        }
    }
}

/// In the order of their names.
pub fn ggufs(files: &[RemoteFile]) -> Vec<Gguf<'_>> {
    let mut models = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        let companion = COMPANIONS
            .iter()
            .any(|word| file.file_name().to_lowercase().contains(word));
        if let Some(name) = file.path.strip_suffix(".gguf").filter(|_| !companion) {
            let (stem, count) =
                split_shard(name).map_or((name, None), |(stem, count)| (stem, Some(count)));
            models.entry((stem, count)).or_default().push(file);
        }
    }
    let mut ggufs = Vec::new();
    for ((stem, count), mut shards) in models {
        shards.sort_by_key(|shard| &shard.path);
        let quant = quant_in(stem).unwrap_or_else(|| stem.to_owned());
        ggufs.push(Gguf {
            stem,
            count,
            shards,
            quant,
        });
    }
    // Some publish a model both whole and in shards.
    ggufs.dedup_by_key(|gguf| gguf.stem);
    ggufs
}

/// `m-00002-of-00003` gives `m` and 3.
fn split_shard(name: &str) -> Option<(&str, u64)> {
    let (start, count) = name.rsplit_once("-of-")?;
    let (stem, index) = start.rsplit_once('-')?;
    let number = |digits: &str| {
        digits
            .parse::<u64>()
            .ok()
            .filter(|&number| digits.len() == 5 && number > 0)
    };
    number(index).and(Some((stem, number(count)?)))
}

/// The last word such as `Q4_K_M`, with the `UD-` that marks some publishers' own mix.
fn quant_in(stem: &str) -> Option<String> {
    let stem = capitals(stem);
    let is_quant = |word: &&str| {
        let bits = ["Q", "IQ", "TQ", "MXFP", "NVFP"]
            .iter()
            .find_map(|start| word.strip_prefix(start));
        bits.is_some_and(|bits| bits.starts_with(|c: char| c.is_ascii_digit()))
            || ["F16", "BF16", "F32"].contains(word)
    };
    let quant = stem.rsplit(['-', '.', '/']).find_map(|word| {
        let after_underscores = word.match_indices('_').map(|(at, _)| &word[at + 1..]);
        [word].into_iter().chain(after_underscores).find(is_quant)
    })?;
    let marked = format!("UD-{quant}");
    Some(if stem.contains(&marked) {
        marked
    } else {
        quant.to_owned()
    })
}

fn capitals(name: &str) -> String {
    name.to_uppercase()
        .replace("FP16", "F16")
        .replace("FP32", "F32")
}

/// `None` if nothing matches `wanted`, or there is no GGUF at all.
pub fn choose<'a>(
    repo: &str,
    ggufs: &'a [Gguf<'a>],
    wanted: Option<&str>,
) -> Result<Option<&'a Gguf<'a>>> {
    let those = |test: &dyn Fn(&Gguf) -> bool| {
        Some(ggufs.iter().filter(|gguf| test(gguf)).collect::<Vec<_>>())
            .filter(|found| !found.is_empty())
    };
    let of_quant = |quant: &str| {
        those(&|gguf| capitals(&gguf.quant) == quant)
            .or_else(|| those(&|gguf| gguf.quant.strip_prefix("UD-") == Some(quant)))
    };
    let found = match wanted {
        Some(wanted) => those(&|gguf| gguf.shards.iter().any(|shard| shard.path == wanted))
            .or_else(|| those(&|gguf| gguf.shards.iter().any(|shard| shard.file_name() == wanted)))
            .or_else(|| of_quant(&capitals(wanted))),
        None => PREFERRED
            .into_iter()
            .find_map(of_quant)
            .or_else(|| those(&|_| true)),
    };
    match found.as_deref() {
        None => Ok(None),
        Some(&[only]) => Ok(Some(only)),
        Some(several) => {
            let files = listed(several.iter().map(|gguf| &*gguf.shards[0].path));
            Err(PullError::Ambiguous {
                repo: repo.to_owned(),
                files,
            })
        }
    }
}

pub fn no_match(repo: &str, ggufs: &[Gguf], quant: &str) -> PullError {
    if ggufs.is_empty() {
        return PullError::NoModel(repo.to_owned());
    }
    let offered = listed(ggufs.iter().map(|gguf| &*gguf.quant));
    PullError::NoSuchQuant {
        repo: repo.to_owned(),
        quant: quant.to_owned(),
        offered,
    }
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names
        .map(|name| name.escape_debug().to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &str, wanted: Option<&str>) -> String {
        let listed = |path| serde_json::json!({"path": path, "type": "file", "oid": ""});
        let file = |path| serde_json::from_value(listed(path)).unwrap();
        let files: Vec<RemoteFile> = names.split(' ').map(file).collect();
        let ggufs = ggufs(&files);
        let found = choose("a/b", &ggufs, wanted);
        let found = found.and_then(|found| {
            found.ok_or_else(|| no_match("a/b", &ggufs, wanted.unwrap_or_default()))
        });
        match found.and_then(|gguf| gguf.check_shards("a/b").map(|()| gguf)) {
            Ok(gguf) => gguf
                .shards
                .iter()
                .map(|shard| &*shard.path)
                .collect::<Vec<_>>()
                .join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn picks_by_the_names_that_publishers_use() {
        let split = "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf";
        for (files, wanted, expected) in [
            (
                "m-Q8_0.gguf m-Q4_K_M.gguf m-Q2_K.gguf",
                None,
                "m-Q4_K_M.gguf",
            ),
            ("m-Q2_K.gguf m-f16.gguf m-Q8_0.gguf", None, "m-Q8_0.gguf"),
            ("README.md model.gguf", None, "model.gguf"),
            ("m-mxfp4.gguf m.imatrix.gguf", None, "m-mxfp4.gguf"),
            ("m.Q6_K.gguf m.Q6_K_L.gguf", Some("q6_k"), "m.Q6_K.gguf"),
            (
                "m-BF16.gguf m-fp16.gguf mmproj-F16.gguf",
                Some("F16"),
                "m-fp16.gguf",
            ),
            (
                "m_v2_q4_0.gguf m_v2_q8_0.gguf",
                Some("Q4_0"),
                "m_v2_q4_0.gguf",
            ),
            (
                "m-UD-Q4_K_M.gguf m-Q4_K_M.gguf",
                Some("Q4_K_M"),
                "m-Q4_K_M.gguf",
            ),
            (
                "m-UD-Q4_K_XL.gguf m-Q4_K_M.gguf",
                Some("Q4_K_XL"),
                "m-UD-Q4_K_XL.gguf",
            ),
            (
                "Qwen3-BF16-Q8_0.gguf Qwen3-BF16.gguf",
                Some("bf16"),
                "Qwen3-BF16.gguf",
            ),
            (
                "a-Q8_0.gguf old/b-Q8_0.gguf",
                Some("b-Q8_0.gguf"),
                "old/b-Q8_0.gguf",
            ),
            (
                "m-q8_0-00001-of-00002.gguf m-q8_0-00002-of-00002.gguf m-q8_0.gguf",
                None,
                "m-q8_0.gguf",
            ),
            (
                "Q8_0/m-00002-of-00002.gguf m-Q4_0.gguf Q8_0/m-00001-of-00002.gguf",
                Some("Q8_0"),
                split,
            ),
        ] {
            assert_eq!(chosen(files, wanted), expected);
        }
    }

    #[test]
    fn says_what_there_is_rather_than_guess() {
        for (files, wanted, expected) in [
            ("m-Q4_0.gguf m-Q8_0.gguf", Some("Q4"), "one of: Q4_0, Q8_0"),
            (
                "a-Q8_0.gguf b-Q8_0.gguf",
                Some("Q8_0"),
                "one of: a-Q8_0.gguf, b-Q8_0.gguf",
            ),
            (
                "m-IQ1_S.gguf m-Q2_K.gguf",
                None,
                "one of: m-IQ1_S.gguf, m-Q2_K.gguf",
            ),
            (
                "m-00001-of-00002.gguf",
                None,
                "lacks the shard \"m-00002-of-00002.gguf\"",
            ),
            (
                "mmproj-f16.gguf model.bin",
                None,
                "no GGUF or safetensors model",
            ),
        ] {
            let error = chosen(files, wanted);
            assert!(error.contains(expected), "{error}");
        }
    }
}
