//! Real models, which berth pulls once into a cache that all test runs share.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use berth_api::ListedModel;

use crate::Site;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

fn cache() -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/test-models");
    let folder = env::var_os("BERTH_TEST_MODELS").map_or_else(default, PathBuf::from);
    fs::create_dir_all(&folder).unwrap();
    folder.canonicalize().unwrap()
}

/// The file of a repository's model in a quantisation such as `Q4_K_M`.
pub fn real_model(repository: &str, quant: &str) -> PathBuf {
    let cache = cache();
    let name = format!("{}-{quant}", repository.rsplit('/').next().unwrap()).to_lowercase();
    let lock = File::create(cache.join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();

    let site = Site::new("");
    let mut command = site.berthd();
    command.env("BERTH_STATE_DIR", &cache);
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
