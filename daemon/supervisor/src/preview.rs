//! Plans that load nothing: for `ctl plan`, and for judging a new config.

use std::time::Duration;

use berth_api::Plan;
use berth_api::control::RigFile;
use berth_plan::{Margins, PlanInput, Planned, plan};
use berth_protocol::ModelSpec;

use crate::children::jobs;
use crate::handle::Supervisor;
use berth_api::Rejection;
use berth_config::{ModelConfig, Rig, Setup};
use berth_core::{Applicant, Ask, Finding, Ledger, Surveyed};

/// The plan that a load would end up with, after whatever evictions it takes.
pub async fn on_this_machine(
    supervisor: &Supervisor,
    name: &str,
    config: &ModelConfig,
) -> Result<Plan, Rejection> {
    let hang = supervisor.hang_limit();
    let surveyed = surveyed(name, &config.setup, hang).await?;
    let ledger = probed_ledger(supervisor, config.setup.remotes()).await?;
    let pin_cap = supervisor.look(|core| core.pin_cap()).await?;
    confirm(name, &config.setup.spec, hang, |margins| {
        let applicant = Applicant {
            name,
            config,
            survey: &surveyed.survey,
            pin_cap,
            margins,
        };
        applicant
            .alone(&ledger)
            .map_err(|obstacle| obstacle.to_string())
    })
    .await
    .map_err(Rejection::Failed)
}

/// The rig's policy stands in for the model's, which names this machine's devices.
pub async fn on_a_rig(
    rig: &RigFile,
    name: &str,
    setup: &Setup,
    hang: Duration,
) -> Result<Plan, Rejection> {
    let rig = Rig::parse(rig).map_err(|error| Rejection::Failed(error.to_string()))?;
    let surveyed = surveyed(name, setup, hang).await?;
    let request = PlanInput {
        model: name,
        policy_name: None,
        machine: &rig.machine,
        policy: &rig.policy,
        settings: setup.spec.settings,
        survey: &surveyed.survey,
    };
    confirm(name, &setup.spec, hang, |margins| {
        plan(&request, margins).map_err(|refusal| refusal.to_string())
    })
    .await
    .map_err(Rejection::Failed)
}

/// Corrects a plan by dry runs, as a load does, but on stand-ins: the real devices may be busy, or
/// only described.
async fn confirm(
    name: &str,
    spec: &ModelSpec,
    hang: Duration,
    plan: impl Fn(&Margins) -> Result<Planned, String>,
) -> Result<Plan, String> {
    let mut margins = Margins::default();
    loop {
        let planned = plan(&margins)?;
        let usage = jobs::check(name, spec, planned.on_dummy_devices(), hang).await?;
        if let Some(measured) = margins.check(name, &planned, &usage)? {
            return Ok(measured.plan);
        }
    }
}

/// Fails for any file that a load would fail on.
pub async fn surveyed(name: &str, setup: &Setup, hang: Duration) -> Result<Surveyed, Rejection> {
    match jobs::survey(name, &setup.spec, None, hang).await {
        Finding::Surveyed(surveyed) => {
            let checked = jobs::check_tokenizer(name, &setup.spec, hang).await;
            checked.map(|()| surveyed).map_err(Rejection::Failed)
        }
        Finding::Failed { cause, .. } => Err(Rejection::Failed(cause)),
        Finding::Unchanged => unreachable!("no stamp was given"),
    }
}

/// A copy of the ledger after a fresh look at the local devices and at `remotes`.
pub async fn probed_ledger(
    supervisor: &Supervisor,
    remotes: Vec<String>,
) -> Result<Ledger, Rejection> {
    supervisor.ask(Ask::Probe { remotes }).await?;
    supervisor.look(|core| core.ledger().clone()).await
}
