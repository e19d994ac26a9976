//! Reads the config again, one reading at a time, and puts it in force unless that would do harm.

use std::mem;

use berth_api::control::Reloaded;
use berth_plan::{Margins, Survey};
use berth_store::Store;
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, oneshot};

use crate::config_watch::Watch;
use crate::handle::Supervisor;
use crate::listeners::TcpListenerControl;
use crate::preview;
use berth_api::Rejection;
use berth_config::HostLimits;
use berth_config::{Config, ModelConfig};
use berth_core::{
    Applicant, Ask, Core, Event, Ledger, Loaded, Reconfigured, Running, WorkerId, floor_fits,
};

type Caller = oneshot::Sender<Result<Applied, Rejection>>;

/// A config that is in force, though models may still be on their way to it.
#[derive(Default)]
struct Applied {
    report: Reloaded,
    unsettled: Vec<String>,
}

#[derive(Clone)]
pub struct Reloads {
    orders: mpsc::UnboundedSender<Caller>,
    supervisor: Supervisor,
}

pub struct Reloader {
    pub host: HostLimits,
    pub port: TcpListenerControl,
    pub store: Store,
    pub supervisor: Supervisor,
}

impl Reloads {
    /// Returns once every change has applied. Later reloads do not wait for that.
    pub async fn reload(&self) -> Result<Reloaded, Rejection> {
        let (caller, applied) = oneshot::channel();
        self.orders.send(caller).map_err(|_| Rejection::Stopping)?;
        let Applied {
            mut report,
            unsettled: models,
        } = applied.await.map_err(|_| Rejection::Stopping)??;
        let (reply, _) = self.supervisor.ask(Ask::Settle { models }).await?;
        let outcomes = reply.outcomes();
        let has_failed = outcomes.iter().any(Result::is_err);
        let sentences = outcomes.into_iter().map(|(Ok(text) | Err(text))| text);
        report.changes.extend(sentences);
        if has_failed {
            return Err(Rejection::Failed(format!(
                "the config is in force, but not every model has followed it:\n{}",
                report.changes.join("\n")
            )));
        }
        Ok(report)
    }
}

impl Reloader {
    /// Reloads whenever the files change, a hang-up arrives, or it is asked to.
    pub fn start(self, mut watch: Watch, mut hang_ups: Signal) -> Reloads {
        let (orders, mut inbox) = mpsc::unbounded_channel::<Caller>();
        let supervisor = self.supervisor.clone();
        tokio::spawn(async move {
            // Whoever saves a file and then runs `ctl reload` is slower than the watch.
            let mut untold = Vec::new();
            loop {
                let (caller, asked) = tokio::select! {
                    Some(caller) = inbox.recv() => (Some(caller), true),
                    _ = hang_ups.recv() => (None, true),
                    () = watch.changed() => (None, false),
                };
                let mut outcome = match watch.read().await {
                    Ok(config) => self.reload(config, asked).await,
                    Err(error) => Err(Rejection::Failed(error.to_string())),
                };
                match &mut outcome {
                    Ok(Applied { report, .. }) if caller.is_some() => {
                        report.earlier = mem::take(&mut untold);
                    }
                    Ok(Applied { report, .. }) if report.changes.is_empty() => {}
                    Ok(Applied { report, .. }) => untold = report.changes.clone(),
                    Err(Rejection::Stopping) => {}
                    Err(error) => {
                        tracing::error!("the config is rejected: {error}");
                        self.supervisor
                            .tell(Event::ConfigRejected(error.to_string()));
                    }
                }
                if let Some(caller) = caller {
                    let _ = caller.send(outcome);
                }
            }
        });
        Reloads { orders, supervisor }
    }

    /// A reload that nobody `asked` for does nothing where the config has stayed the same.
    async fn reload(&self, config: Config, asked: bool) -> Result<Applied, Rejection> {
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
            return Ok(Applied::default());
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
        let Reconfigured { changes, unsettled } = outcome?;
        let report = Reloaded {
            changes,
            earlier: Vec::new(),
        };
        Ok(Applied { report, unsettled })
    }

    /// The workers that would be started just the same. Fails if a model would no longer load.
    async fn unaffected(
        &self,
        config: &Config,
        affected: Vec<Loaded>,
    ) -> Result<Vec<WorkerId>, Rejection> {
        let mut unaffected = Vec::new();
        if affected.is_empty() {
            return Ok(unaffected);
        }
        let remotes = affected
            .iter()
            .flat_map(|loaded| loaded.next.setup.remotes())
            .collect();
        let ledger = preview::probed_ledger(&self.supervisor, remotes).await?;
        for loaded in affected {
            match self.kept_workers(&loaded, config, &ledger).await {
                Ok(workers) => unaffected.extend(workers),
                Err(cause) => {
                    return Err(Rejection::Failed(format!(
                        "{} is loaded, and would no longer load: {cause}",
                        loaded.name
                    )));
                }
            }
        }
        Ok(unaffected)
    }

    async fn kept_workers(
        &self,
        loaded: &Loaded,
        config: &Config,
        ledger: &Ledger,
    ) -> Result<Vec<WorkerId>, String> {
        let Loaded {
            name,
            next,
            running,
        } = loaded;
        let (pin_cap, margins) = (self.host.pin_cap(config.pin_cap), &Margins::default());
        let place = |config: &ModelConfig, survey: &Survey| {
            let applicant = Applicant {
                name,
                config,
                survey,
                pin_cap,
                margins,
            };
            applicant
                .alone(ledger)
                .map(|planned| planned.placement)
                .map_err(|obstacle| obstacle.to_string())
        };
        let stays = |running: &&Running| {
            if running.setup.spec != next.setup.spec
                || ledger.is_overbooked(running.worker, &config.hardware)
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
            after.as_ref() == Ok(&running.placement)
                || (now.setup.policy == next.setup.policy && place(&now, &running.survey) == after)
        };
        let kept: Vec<_> = running.iter().filter(stays).map(|it| it.worker).collect();
        if kept.is_empty() {
            let surveyed = preview::surveyed(name, &next.setup, config.limits.hang)
                .await
                .map_err(|rejection| rejection.to_string())?;
            let floor = place(next, &surveyed.survey)?.pin.min;
            floor_fits(name, floor, pin_cap, next.pinning.limit)?;
        }
        Ok(kept)
    }
}
