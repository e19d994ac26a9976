//! Reads the config again, one reading at a time, and puts it in force unless that would do harm.

use std::mem;

use berth_api::Rejection;
use berth_api::control::Reloaded;
use berth_config::{Config, HostLimits, ModelConfig};
use berth_core::{
    AffectedModel, Core, CoreRequest, Event, Ledger, LoadCandidate, Reconfigured, Worker, WorkerId,
    minimum_fits,
};
use berth_plan::{Margins, Survey};
use berth_store::Store;
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, oneshot};

use crate::config_watch::Watch;
use crate::handle::{ReplySender, Supervisor};
use crate::listeners::Port;
use crate::preview;

/// Gets the outcome of a reload, and the changes of an earlier one that no caller was told of.
pub type ReloadCaller = ReplySender<(Reconfigured, Vec<String>)>;

pub struct Reloader {
    pub host: HostLimits,
    pub port: Port,
    pub store: Store,
    pub supervisor: Supervisor,
}

/// Returns once every change has applied. Later reloads do not wait for that.
pub async fn request(
    reloads: &mpsc::UnboundedSender<ReloadCaller>,
    supervisor: &Supervisor,
) -> Result<Reloaded, Rejection> {
    let (caller, outcome) = oneshot::channel();
    reloads.send(caller).map_err(|_| Rejection::Stopping)?;
    let (reconfigured, earlier) = outcome.await.map_err(|_| Rejection::Stopping)??;
    let (mut changes, models) = (reconfigured.changes, reconfigured.pending_models);
    let (reply, _) = supervisor.ask(CoreRequest::AwaitReload(models)).await?;
    let outcomes = reply.outcomes();
    let has_failed = outcomes.iter().any(Result::is_err);
    changes.extend(outcomes.into_iter().map(|(Ok(text) | Err(text))| text));
    if has_failed {
        return Err(Rejection::Failed(format!(
            "the config is in force, but not every model has followed it:\n{}",
            changes.join("\n")
        )));
    }
    Ok(Reloaded { changes, earlier })
}

impl Reloader {
    /// Reloads whenever the files change, a hang-up arrives, or it is asked to.
    pub async fn run(
        self,
        mut watch: Watch,
        mut hang_ups: Signal,
        mut callers: mpsc::UnboundedReceiver<ReloadCaller>,
    ) {
        // Whoever saves a file and then runs `ctl reload` is slower than the watch.
        let mut unreported = Vec::new();
        loop {
            let (caller, asked) = tokio::select! {
                Some(caller) = callers.recv() => (Some(caller), true),
                _ = hang_ups.recv() => (None, true),
                () = watch.changed() => (None, false),
            };
            let outcome = match watch.read().await {
                Ok(config) => self.reload(config, asked).await,
                Err(error) => Err(Rejection::Failed(error.to_string())),
            };
            if let Err(error) = &outcome
                && *error != Rejection::Stopping
            {
                tracing::error!("the config is rejected: {error}");
                self.supervisor
                    .tell(Event::ConfigRejected(error.to_string()));
            }
            match (caller, outcome) {
                (Some(caller), outcome) => {
                    _ = caller.send(outcome.map(|done| (done, mem::take(&mut unreported))))
                }
                (None, Ok(done)) if !done.changes.is_empty() => unreported = done.changes,
                (None, _) => {}
            }
        }
    }

    /// A reload that nobody `asked` for does nothing where the config has stayed the same.
    async fn reload(&self, config: Config, asked: bool) -> Result<Reconfigured, Rejection> {
        self.supervisor.read_store(&self.store).await;
        let next = config.clone();
        let look = move |core: &Core| {
            (
                core.config().clone(),
                core.config_is_rejected(),
                core.affected_by(&next),
            )
        };
        let (now, was_rejected, affected) = self.supervisor.look(look).await?;
        if !asked && !was_rejected && config == now {
            return Ok(Reconfigured::default());
        }
        for (key, now, next) in [
            ("run_dir", &now.run_dir, &config.run_dir),
            ("state_dir", &now.state_dir, &config.state_dir),
        ] {
            if now != next {
                return Err(Rejection::Failed(format!(
                    "`{key}` cannot change from {} to {} while berthd runs. Restart it, or change the key back",
                    now.display(),
                    next.display(),
                )));
            }
        }
        let unaffected = self.unaffected(&config, affected).await?;
        self.port.apply(&config).await.map_err(Rejection::Failed)?;
        let outcome = self.supervisor.reconfigure(config, unaffected).await;
        if outcome.is_err() {
            self.port.apply(&now).await.map_err(Rejection::Failed)?;
        }
        outcome
    }

    /// The workers that would be started just the same. Fails if a model would no longer load.
    async fn unaffected(
        &self,
        config: &Config,
        affected: Vec<AffectedModel>,
    ) -> Result<Vec<WorkerId>, Rejection> {
        let mut unaffected = Vec::new();
        if affected.is_empty() {
            return Ok(unaffected);
        }
        let remotes = affected
            .iter()
            .flat_map(|model| model.next.setup.remotes())
            .collect();
        let ledger = preview::probed_ledger(&self.supervisor, remotes).await?;
        for model in affected {
            let (name, kept) = (&model.name, self.kept_workers(&model, config, &ledger));
            let explain = |cause| format!("{name} is loaded, and would no longer load: {cause}");
            unaffected.extend(kept.await.map_err(explain).map_err(Rejection::Failed)?);
        }
        Ok(unaffected)
    }

    async fn kept_workers(
        &self,
        model: &AffectedModel,
        config: &Config,
        ledger: &Ledger,
    ) -> Result<Vec<WorkerId>, String> {
        let AffectedModel { name, next, .. } = model;
        let (pin_cap, margins) = (self.host.pin_cap(config.pin_cap), &Margins::default());
        let place = |config: &ModelConfig, survey: &Survey| {
            let candidate = LoadCandidate {
                name,
                config,
                survey,
                pin_cap,
                margins,
            };
            let planned = candidate.alone(ledger).map_err(|error| error.to_string());
            planned.map(|planned| planned.placement)
        };
        let stays = |running: &&Worker| {
            if running.setup.spec != next.setup.spec
                || ledger.is_overbooked(running.id, &config.hardware)
            {
                return false;
            }
            let after = place(next, &running.survey);
            // Beside other models, a worker may lie elsewhere than it would alone. It can stay
            // there under the same policy, if the new config makes no difference to the model alone.
            let now = ModelConfig {
                setup: running.setup.clone(),
                ..next.clone()
            };
            after.as_ref() == Ok(&running.planned.placement)
                || (now.setup.policy == next.setup.policy && place(&now, &running.survey) == after)
        };
        let kept: Vec<_> = model.running.iter().filter(stays).map(|it| it.id).collect();
        if kept.is_empty() {
            let surveyed = preview::surveyed(name, &next.setup, config.limits.hang).await?;
            let minimum = place(next, &surveyed.survey)?.pin.min;
            minimum_fits(name, minimum, pin_cap, next.pinning.limit)?;
        }
        Ok(kept)
    }
}
