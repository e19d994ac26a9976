//! A pull, with the engine as its quantiser.

use std::env;
use std::path::Path;

use berth_api::{HubEnv, PullProgress, PullRequest, StoredModel};
use berth_ggml::Quant;
use berth_store::{PullError, Quantizer, Store};

pub fn pull(
    state_dir: &Path,
    request: &PullRequest,
    mut progress: impl FnMut(PullProgress),
) -> Result<StoredModel, PullError> {
    let own_env = HubEnv::read(|name| env::var(name).ok());
    berth_store::pull(
        &Store::new(state_dir),
        request,
        &own_env,
        &Engine,
        &mut progress,
    )
}

struct Engine;

fn parse(quant: &str) -> Result<Quant, String> {
    quant.parse::<Quant>().map_err(|error| error.to_string())
}

impl Quantizer for Engine {
    fn check(&self, quant: &str) -> Result<(), String> {
        parse(quant).map(drop)
    }

    fn quantize(&self, input: &Path, output: &Path, quant: &str) -> Result<(), String> {
        berth_ggml::quantize(input, output, parse(quant)?).map_err(|error| error.to_string())
    }
}
