//! What each command asks of the daemon.

use std::path::PathBuf;
use std::{env, fs};

use berth_api::control::{self, ModelRef, Named, PlanRequest, Reloaded, RigFile};
use berth_api::{HubEnv, ModelStatus, PullRequest, StoredModel, size_text};
use clap::CommandFactory;

use crate::client::Client;
use crate::output::{Output, plain};
use crate::progress::Progress;
use crate::{Arguments, Command, Failure, draw_lists, draw_plan, draw_status};

pub async fn run(command: Command, client: &Client, output: Output) -> Result<(), Failure> {
    match command {
        Command::Status => output.show(
            &client.get_promptly(control::STATUS).await?,
            draw_status::status,
        )?,
        Command::List => output.show(&client.get::<Vec<_>>(control::LIST).await?, |list| {
            draw_lists::models(list)
        })?,
        Command::Devices => output
            .show(&client.get::<Vec<_>>(control::DEVICES).await?, |list| {
                draw_lists::devices(list)
            })?,
        Command::Load { model } => {
            output.show(&load(client, &model, output).await?, draw_status::loaded)?
        }
        Command::Unload { model } => {
            let unloaded = unload(client, &model, output).await?;
            output.show(&unloaded, |Named { name }| format!("{name} is unloaded."))?;
        }
        Command::Plan {
            model,
            machine,
            context,
        } => {
            let request = PlanRequest {
                model: model_ref(&model),
                rig: machine.map(read_rig).transpose()?,
                context,
            };
            output.show(
                &client.post(control::PLAN, &request).await?.json().await?,
                draw_plan::plan,
            )?;
        }
        Command::Pull { source, name } => {
            output.show(&pull(client, &source, name, output).await?, |model| {
                let StoredModel {
                    name, quant, bytes, ..
                } = model;
                plain(&format!(
                    "Pulled {name} ({quant}, {}). Try it: ctl chat {name}",
                    size_text(*bytes)
                ))
            })?
        }
        Command::Rm { name } => {
            let removed = client
                .post(control::REMOVE, &Named { name })
                .await?
                .json()
                .await?;
            output.show(&removed, |Named { name }| format!("{name} is deleted."))?;
        }
        Command::Reload => output.show(&reload(client, output).await?, draw_status::reloaded)?,
        Command::Manuals { folder } => berth_manuals::write(&Arguments::command(), &folder)?,
        Command::Chat(chat) => chat.run(client, output).await?,
    }
    Ok(())
}

pub async fn load(client: &Client, model: &str, output: Output) -> Result<ModelStatus, Failure> {
    let mut progress = Progress::new(output);
    let updates = client.post(control::LOAD, &model_ref(model)).await?;
    updates.follow(|step| progress.load(model, step)).await
}

async fn unload(client: &Client, model: &str, output: Output) -> Result<Named, Failure> {
    let mut progress = Progress::new(output);
    progress.waiting(format!("unloading {model}"));
    client
        .post(control::UNLOAD, &model_ref(model))
        .await?
        .json()
        .await
}

async fn reload(client: &Client, output: Output) -> Result<Reloaded, Failure> {
    let mut progress = Progress::new(output);
    progress.waiting("reloading the config".into());
    client.post(control::RELOAD, &()).await?.json().await
}

async fn pull(
    client: &Client,
    source: &str,
    name: Option<String>,
    output: Output,
) -> Result<StoredModel, Failure> {
    let request = PullRequest::new(source, name, HubEnv::read(|name| env::var(name).ok()));
    let mut progress = Progress::new(output);
    client
        .post(control::PULL, &request)
        .await?
        .follow(|step| progress.pull(step))
        .await
}

fn model_ref(model: &str) -> ModelRef {
    // A name must work from any folder, even one that JSON cannot spell.
    let folder = env::current_dir()
        .ok()
        .filter(|folder| folder.to_str().is_some());
    ModelRef {
        model: model.into(),
        folder,
    }
}

fn read_rig(path: PathBuf) -> Result<RigFile, Failure> {
    match fs::read_to_string(&path) {
        Ok(text) => Ok(RigFile { path, text }),
        Err(error) => Err(Failure::Refused(format!(
            "cannot read {}: {error}",
            path.display()
        ))),
    }
}
