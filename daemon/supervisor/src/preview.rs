//! Plans that load nothing: for `ctl plan`, and for judging a new config.

use std::time::Duration;

use berth_api::control::RigFile;
use berth_api::{Plan, Rejection};
use berth_config::{ModelConfig, Rig, Setup};
use berth_core::{CoreRequest, Ledger, LoadCandidate, NamedSpec, SurveyOutcome, Surveyed};
use berth_plan::{Margins, PlanInput, Planned, plan};

use crate::children::jobs;
use crate::handle::Supervisor;

/// The plan that a load would end up with, after whatever evictions it takes.
pub async fn on_this_machine(
    supervisor: &Supervisor,
    name: &str,
    config: &ModelConfig,
) -> Result<Plan, Rejection> {
    let hang = supervisor.hang_limit();
    let surveyed = surveyed(name, &config.setup, hang).await;
    let survey = &surveyed.map_err(Rejection::Failed)?.survey;
    let ledger = probed_ledger(supervisor, config.setup.remotes()).await?;
    let pin_cap = supervisor.look(|core| core.pin_cap()).await?;
    let plan = |margins: &Margins| {
        let candidate = LoadCandidate {
            name,
            config,
            survey,
            pin_cap,
            margins,
        };
        candidate.alone(&ledger).map_err(|error| error.to_string())
    };
    let confirmed = confirm(&named(name, &config.setup), hang, plan).await;
    confirmed.map_err(Rejection::Failed)
}

/// The rig's policy replaces the model's, which names this machine's devices.
pub async fn on_a_rig(
    rig: &RigFile,
    name: &str,
    setup: &Setup,
    hang: Duration,
) -> Result<Plan, String> {
    let rig = Rig::parse(rig).map_err(|error| error.to_string())?;
    let surveyed = surveyed(name, setup, hang).await?;
    let input = PlanInput {
        model: name,
        policy_name: None,
        machine: &rig.machine,
        policy: &rig.policy,
        settings: setup.spec.settings,
        survey: &surveyed.survey,
    };
    let plan = |margins: &Margins| plan(&input, margins).map_err(|refusal| refusal.to_string());
    confirm(&named(name, setup), hang, plan).await
}

/// Corrects a plan by dry runs, as a load does, but on dummy devices: the real ones may be busy,
/// or only described.
async fn confirm(
    model: &NamedSpec,
    hang: Duration,
    plan: impl Fn(&Margins) -> Result<Planned, String>,
) -> Result<Plan, String> {
    let mut margins = Margins::default();
    loop {
        let planned = plan(&margins)?;
        let usage = jobs::dry_run(model, planned.on_dummy_devices(), hang).await?;
        if let Some(measured) = margins.check(&model.name, &planned, &usage)? {
            return Ok(measured.plan);
        }
    }
}

/// Fails for any file that a load would fail on.
pub async fn surveyed(name: &str, setup: &Setup, hang: Duration) -> Result<Surveyed, String> {
    let model = &named(name, setup);
    match jobs::survey(model, None, hang).await {
        SurveyOutcome::Surveyed(it) => jobs::check_tokenizer(model, hang).await.map(|()| it),
        SurveyOutcome::Failed { cause, .. } => Err(cause),
        SurveyOutcome::Unchanged => unreachable!("no stamp was given"),
    }
}

fn named(name: &str, setup: &Setup) -> NamedSpec {
    let (name, spec) = (name.into(), setup.spec.clone());
    NamedSpec { name, spec }
}

/// A copy of the ledger after a fresh look at the local devices and at `remotes`.
pub async fn probed_ledger(
    supervisor: &Supervisor,
    remotes: Vec<String>,
) -> Result<Ledger, Rejection> {
    supervisor.ask(CoreRequest::Probe(remotes)).await?;
    supervisor.look(|core| core.ledger().clone()).await
}
