//! Reads the config again, one reading at a time, and puts it in force unless that would do harm.

use berth_plan::Margins;
use berth_store::Store;
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, oneshot};

use crate::config::{Config, ModelConfig, Source, Watch};
use crate::core::{Applicant, Ask, Denial, Event, Ledger, Loaded, Reply, Subject, WorkerId};
use crate::host::HostLimits;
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
                let caller = tokio::select! {
                    Some(caller) = inbox.recv() => Some(caller),
                    _ = hang_ups.recv() => None,
                    () = watch.changed() => None,
                };
                watch.renew();
                let changes = self.reload().await;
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

    async fn reload(&self) -> Changes {
        self.supervisor.read_store(&self.store);
        let config = self
            .source
            .read()
            .map_err(|error| Denial::Failed(error.to_string()))?;
        let next = config.clone();
        let (now, affected) = self
            .supervisor
            .look(move |core| (core.config().clone(), core.affected_by(&next)))
            .await?;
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
        match self
            .supervisor
            .ask(Ask::Reconfigure {
                config: Box::new(config),
                unaffected,
            })
            .await?
            .reply
        {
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
            match self.keeps_its_worker(&loaded, config, &ledger).await {
                Ok(keeps) => unaffected.extend(keeps.then_some(loaded.worker)),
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

    async fn keeps_its_worker(
        &self,
        loaded: &Loaded,
        config: &Config,
        ledger: &Ledger,
    ) -> Result<bool, String> {
        let Loaded {
            name, now, next, ..
        } = loaded;
        let same_subject = Subject::of(&now.setup) == Subject::of(&next.setup);
        let next_survey = match same_subject {
            true => loaded.survey.clone(),
            false => preview::surveyed(name, &next.setup)
                .await
                .map(|surveyed| surveyed.survey)
                .map_err(|denial| denial.to_string())?,
        };
        // Pin settings apply in place, so both plans are made with the new ones.
        let now = &ModelConfig {
            pinning: next.pinning,
            ..now.clone()
        };
        let (pin_cap, margins) = (self.host.pin_cap(config.pin_cap), &Margins::default());
        let place = |config, survey| {
            let applicant = Applicant {
                name,
                config,
                survey,
                pin_cap,
                margins,
            };
            applicant.alone(ledger).map(|planned| planned.placement)
        };
        let (before, after) = (place(now, &loaded.survey), place(next, &next_survey));
        let same_worker =
            same_subject && now.setup.threads == next.setup.threads && before == after;
        if same_worker && !ledger.is_overbooked(loaded.worker, &config.hardware) {
            return Ok(true);
        }
        after
            .map(|_| false)
            .map_err(|obstacle| obstacle.to_string())
    }
}
