//! Loads a model, for `ctl load` and `ctl chat`.

use std::env;

use berth_api::ModelStatus;
use berth_api::control::{self, ModelRef};

use crate::client::Client;
use crate::output::{Failure, Output};
use crate::progress::Progress;

pub async fn load(client: &Client, model: &str, output: Output) -> Result<ModelStatus, Failure> {
    let mut progress = Progress::new(output);
    let updates = client.post(control::LOAD, &model_ref(model)).await?;
    updates.follow(|update| progress.load(model, update)).await
}

pub fn model_ref(model: &str) -> ModelRef {
    // A name must work from any folder, even one that JSON cannot spell.
    let folder = env::current_dir()
        .ok()
        .filter(|folder| folder.to_str().is_some());
    ModelRef {
        model: model.into(),
        folder,
    }
}
