//! Plans that load nothing: for `ctl plan`, and for judging a new config.

use std::sync::Arc;

use berth_api::Plan;
use berth_api::control::RigFile;
use berth_plan::{Margins, Request, Survey, plan};

use crate::children::jobs;
use crate::config::{ModelConfig, Rig, Setup};
use crate::core::{Applicant, Ask, Denial, Finding, Ledger, Subject};
use crate::supervisor::Supervisor;

/// The plan that a load would end up with, after whatever evictions it takes.
pub async fn on_this_machine(
    supervisor: &Supervisor,
    name: &str,
    config: &ModelConfig,
) -> Result<Plan, Denial> {
    let survey = survey(name, &config.setup).await?;
    let ledger = probed_ledger(supervisor, config.setup.remotes()).await?;
    let pin_cap = supervisor.look(|core| core.pin_cap()).await?;
    let applicant = Applicant {
        name,
        config,
        survey: &survey,
        pin_cap,
        margins: &Margins::default(),
    };
    let planned = applicant
        .alone(&ledger)
        .map_err(|obstacle| Denial::Failed(obstacle.to_string()))?;
    Ok(planned.plan)
}

/// The rig's policy stands in for the model's, which names this machine's devices.
pub async fn on_a_rig(rig: &RigFile, name: &str, setup: &Setup) -> Result<Plan, Denial> {
    let rig = Rig::parse(rig).map_err(|error| Denial::Failed(error.to_string()))?;
    let request = Request {
        model: name,
        policy_name: None,
        machine: &rig.machine,
        policy: &rig.policy,
        wishes: setup.wishes,
        survey: &*survey(name, setup).await?,
    };
    let planned = plan(&request, &Margins::default())
        .map_err(|refusal| Denial::Failed(refusal.to_string()))?;
    Ok(planned.plan)
}

pub async fn survey(name: &str, setup: &Setup) -> Result<Arc<Survey>, Denial> {
    match jobs::survey(name, &Subject::of(setup), None).await {
        Finding::Surveyed(surveyed) => Ok(surveyed.survey),
        Finding::Failed { cause, .. } => Err(Denial::Failed(cause)),
        Finding::Unchanged => unreachable!("no stamp was given"),
    }
}

/// A copy of the ledger after a fresh look at the local devices and at `remotes`.
pub async fn probed_ledger(
    supervisor: &Supervisor,
    remotes: Vec<String>,
) -> Result<Ledger, Denial> {
    supervisor.ask(Ask::Probe { remotes }).await?;
    supervisor.look(|core| core.ledger().clone()).await
}
