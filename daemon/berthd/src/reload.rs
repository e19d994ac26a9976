//! Reads the config again, one reading at a time, and puts it in force unless that would do harm.

use berth_plan::{Margins, Survey};
use berth_store::Store;
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, oneshot};

use crate::config::{Config, ModelConfig, Setup, Source, Watch};
use crate::core::{Applicant, Ask, Core, Denial, Event, Ledger, Loaded, Reply, Subject, WorkerId};
use crate::host::HostLimits;
use crate::http::Doors;
use crate::preview;
use crate::supervisor::Supervisor;

type Changes = Result<Vec<String>, Denial>;

#[derive(Clone)]
pub struct Reloads {
    orders: mpsc::UnboundedSender<oneshot::Sender<Changes>>,
}

pub struct Reloader {
    pub source: Source,
    pub host: HostLimits,
    pub doors: Doors,
    pub store: Store,
    pub supervisor: Supervisor,
}

impl Reloads {
    /// Gives a sentence for each change.
    pub async fn reload(&self) -> Changes {
        let (caller, changes) = oneshot::channel();
        self.orders.send(caller).map_err(|_| Denial::Stopping)?;
        changes.await.map_err(|_| Denial::Stopping)?
    }
}

impl Reloader {
    /// Reloads whenever the files change, a hang-up arrives, or it is asked to.
    pub fn start(self, mut watch: Watch, mut hang_ups: Signal) -> Reloads {
        let (orders, mut inbox) = mpsc::unbounded_channel::<oneshot::Sender<Changes>>();
        tokio::spawn(async move {
            loop {
                let (caller, asked) = tokio::select! {
                    Some(caller) = inbox.recv() => (Some(caller), true),
                    _ = hang_ups.recv() => (None, true),
                    () = watch.changed() => (None, false),
                };
                watch.renew();
                let changes = self.reload(asked).await;
                match &changes {
                    Ok(changes) => changes.iter().for_each(|change| tracing::info!("{change}")),
                    Err(error) => {
                        tracing::error!("the config is rejected: {error}");
                        self.supervisor
                            .tell(Event::ConfigRejected(error.to_string()));
                    }
                }
                if let Some(caller) = caller {
                    let _ = caller.send(changes);
                }
            }
        });
        Reloads { orders }
    }

    /// A reload that nobody `asked` for does nothing where the config has stayed the same.
    async fn reload(&self, asked: bool) -> Changes {
        self.supervisor.read_store(&self.store);
        let config = self
            .source
            .read()
            .map_err(|error| Denial::Failed(error.to_string()))?;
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
            return Ok(Vec::new());
        }
        for (key, now, next) in [
            ("run_dir", &now.run_dir, &config.run_dir),
            ("state_dir", &now.state_dir, &config.state_dir),
        ] {
            if now != next {
                return Err(Denial::Failed(format!(
                    "`{key}` cannot change from {} to {} while berthd runs. Restart it, or change the key back",
                    now.display(),
                    next.display(),
                )));
            }
        }
        let unaffected = self.unaffected(&config, affected).await?;
        self.doors.follow(&config).await.map_err(Denial::Failed)?;
        let outcome = self
            .supervisor
            .ask(Ask::Reconfigure {
                config: Box::new(config),
                unaffected,
            })
            .await;
        if outcome.is_err() {
            self.doors.follow(&now).await.map_err(Denial::Failed)?;
        }
        match outcome?.reply {
            Reply::Reconfigured(changes) => Ok(changes),
            other => unreachable!("a new config was answered with {other:?}"),
        }
    }

    /// The workers that would be started just the same. Fails if a model would no longer load.
    async fn unaffected(
        &self,
        config: &Config,
        affected: Vec<Loaded>,
    ) -> Result<Vec<WorkerId>, Denial> {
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
            match self.kept_worker(&loaded, config, &ledger).await {
                Ok(worker) => unaffected.extend(worker),
                Err(cause) => {
                    return Err(Denial::Failed(format!(
                        "{} is loaded, and would no longer load: {cause}",
                        loaded.name
                    )));
                }
            }
        }
        Ok(unaffected)
    }

    async fn kept_worker(
        &self,
        loaded: &Loaded,
        config: &Config,
        ledger: &Ledger,
    ) -> Result<Option<WorkerId>, String> {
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
        let starts_alike = |now: &Setup| {
            Subject::of(now) == Subject::of(&next.setup)
                && (now.threads, now.kernels) == (next.setup.threads, next.setup.kernels)
        };
        let Some(running) = running
            .as_ref()
            .filter(|running| starts_alike(&running.config.setup))
        else {
            let surveyed = preview::surveyed(name, &next.setup)
                .await
                .map_err(|denial| denial.to_string())?;
            return place(next, &surveyed.survey).map(|_| None);
        };
        let after = place(next, &running.survey);
        // Beside other models, a worker may lie elsewhere than it would alone. It can stay there
        // under the same policy, if the new config makes no difference to the model alone.
        let now = ModelConfig {
            pinning: next.pinning,
            ..running.config.clone()
        };
        let same_plan = after.as_ref() == Ok(&running.placement)
            || (now.setup.policy == next.setup.policy && place(&now, &running.survey) == after);
        if same_plan && !ledger.is_overbooked(running.worker, &config.hardware) {
            return Ok(Some(running.worker));
        }
        after.map(|_| None)
    }
}
