//! What each command asks of the daemon.

use std::path::PathBuf;
use std::{env, fs};

use berth_api::control::{self, Named, PlanRequest, Reloaded, RigFile};
use berth_api::{HubEnv, PullRequest, StoredModel};
use clap::CommandFactory;

use crate::arguments::{Arguments, Command};
use crate::client::Client;
use crate::load::{load, model_ref};
use crate::output::{Failure, Output};
use crate::progress::Progress;
use crate::{draw_lists, draw_plan, draw_status};

pub async fn run(command: Command, client: &Client, output: Output) -> Result<(), Failure> {
    match command {
        Command::Status => {
            let status = client.get_promptly(control::STATUS).await?;
            output.show(&status, draw_status::status)?;
        }
        Command::List => {
            let models: Vec<_> = client.get(control::LIST).await?;
            output.show(&models[..], draw_lists::models)?;
        }
        Command::Devices => {
            let devices: Vec<_> = client.get(control::DEVICES).await?;
            output.show(&devices[..], draw_lists::devices)?;
        }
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
            let plan = client.call(control::PLAN, &request).await?;
            output.show(&plan, draw_plan::plan)?;
        }
        Command::Pull { source, name } => {
            let model = pull(client, &source, name, output).await?;
            output.show(&model, draw_status::pulled)?;
        }
        Command::Rm { name } => {
            let removed = client.call(control::REMOVE, &Named { name }).await?;
            output.show(&removed, |Named { name }| format!("{name} is deleted."))?;
        }
        Command::Reload => output.show(&reload(client, output).await?, draw_status::reloaded)?,
        Command::Manuals { folder } => berth_manuals::write(&Arguments::command(), &folder)?,
        Command::Chat(chat) => chat.run(client, output).await?,
    }
    Ok(())
}

async fn unload(client: &Client, model: &str, output: Output) -> Result<Named, Failure> {
    let mut progress = Progress::new(output);
    progress.waiting(format!("unloading {model}"));
    client.call(control::UNLOAD, &model_ref(model)).await
}

async fn reload(client: &Client, output: Output) -> Result<Reloaded, Failure> {
    let mut progress = Progress::new(output);
    progress.waiting("reloading the config".into());
    client.call(control::RELOAD, &()).await
}

async fn pull(
    client: &Client,
    source: &str,
    name: Option<String>,
    output: Output,
) -> Result<StoredModel, Failure> {
    let request = PullRequest::new(source, name, HubEnv::read(|name| env::var(name).ok()));
    let mut progress = Progress::new(output);
    let updates = client.post(control::PULL, &request).await?;
    updates.follow(|update| progress.pull(update)).await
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
