//! Real models, which berth pulls once into a cache that all test runs share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use berth_api::ListedModel;
use berth_ggml::Quant;
use berth_store::ModelFiles;
use berth_test_models::Mix;

use crate::Site;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
/// The experts of many popular 4-bit files.
pub const I_QUANTS: &str = "IQ3_S/IQ4_XS";

/// The types of a model's weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Types {
    /// A file type of `ctl pull`, such as `Q4_K_M` or `Q4_0`.
    File(Quant),
    /// Of the routed experts, such as `IQ3_S/IQ4_XS`. The other weights are the usual ones.
    Experts(Mix),
}

impl Types {
    pub const USUAL: &str = "Q4_K_M";
}

impl FromStr for Types {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (text.parse().map(Self::File)).or_else(|_| text.parse().map(Self::Experts))
    }
}

impl fmt::Display for Types {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(quant) => f.write_str(quant.name()),
            // One name alone might be taken for a file type.
            Self::Experts(mix) if *mix == mix.down.into() => write!(f, "{mix}/{mix}"),
            Self::Experts(mix) => mix.fmt(f),
        }
    }
}

fn cache() -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/test-models");
    let folder = env::var_os("BERTH_TEST_MODELS").map_or_else(default, PathBuf::from);
    fs::create_dir_all(&folder).unwrap();
    folder.canonicalize().unwrap()
}

/// The name of a model in the cache, and a lock that keeps others from making it too.
fn claim(repository: &str, types: &str) -> (String, File) {
    let model = repository.rsplit('/').next().unwrap();
    let name = format!("{model}-{types}").replace('/', "-").to_lowercase();
    let lock = File::create(cache().join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();
    (name, lock)
}

/// The file of a repository's model in a quantisation such as `Q4_K_M`.
pub fn real_model(repository: &str, quant: &str) -> PathBuf {
    let (name, _lock) = claim(repository, quant);
    let site = Site::new("");
    let mut command = site.berthd();
    command.env("BERTH_STATE_DIR", cache());
    let daemon = site.start_with(command);
    let find = || {
        let listed: Vec<ListedModel> = daemon.ctl_json(&["list"]);
        listed
            .into_iter()
            .find(|model| model.name == name)
            .map(|model| model.path)
    };
    find().unwrap_or_else(|| {
        daemon
            .ctl(&["pull", &format!("{repository}:{quant}"), "--name", &name])
            .success();
        find().expect("a pulled model is listed")
    })
}

/// A repository's model with these [`Types`]. All but the usual are made from its F16 import.
pub fn real_model_in(repository: &str, types: &str) -> PathBuf {
    let types: Types = types.parse().unwrap();
    let text = types.to_string();
    if [Types::USUAL, "F16"].contains(&text.as_str()) {
        return real_model(repository, &text);
    }
    let (name, _lock) = claim(repository, &text);
    let path = cache().join(format!("{name}.gguf"));
    if !path.exists() {
        let (source, part) = (real_model(repository, "F16"), path.with_extension("part"));
        eprintln!("Quantising {}", path.display());
        types.quantize(&source, &part);
        fs::rename(part, &path).unwrap();
    }
    path
}

impl Types {
    /// Writes `output` from the unquantised `source`.
    pub fn quantize(self, source: &Path, output: &Path) {
        let (quant, mix) = match self {
            Self::File(quant) => return berth_ggml::quantize(source, output, quant).unwrap(),
            Self::Experts(mix) => (Self::USUAL.parse::<Quant>().unwrap(), mix),
        };
        let files = ModelFiles::open(source).unwrap();
        let experts = files.tensors().iter().filter_map(|tensor| {
            let (_, matrix) = (tensor.name.strip_suffix("_exps.weight")?).split_once(".ffn_")?;
            let kind = match matrix {
                "down" => mix.down,
                "up" => mix.up,
                _ => mix.gate,
            };
            // The smallest types cannot be made without an importance matrix, so all get a flat one.
            let importance = vec![1.0; (tensor.dims[0] * tensor.dims[2]) as usize];
            Some((tensor.name.as_str(), kind as u32, importance))
        });
        let experts: Vec<_> = experts.collect();
        assert!(!experts.is_empty(), "{} has no experts", source.display());
        quant.quantize_except(source, output, &experts).unwrap();
    }
}
