//! The planner's entry point.

use crate::{Machine, Margins, Planned, Policy, Refusal, Survey, Wishes};

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The model's name, for messages.
    pub model: &'a str,
    /// The policy's name, for messages. `None` for the automatic one, or a rig's.
    pub policy_name: Option<&'a str>,
    pub machine: &'a Machine,
    pub policy: &'a Policy,
    /// Those that `survey` was made for.
    pub wishes: Wishes,
    pub survey: &'a Survey,
}

/// Places a model within the machine's budgets. The same request always gives the same plan.
///
/// A tight budget rarely refuses: experts move to the host and then stay on disk, and the
/// automatic policy moves dense layers to the host. To learn what a model is worth evicting for,
/// plan it with the idle models' bookings given back.
pub fn plan(request: &Request, margins: &Margins) -> Result<Planned, Refusal> {
    let _ = margins.of(request.model);
    Err(Refusal::Invalid("the planner is not built yet".into()))
}
