//! What a plan is made from.

use crate::{ContextSettings, Machine, Policy, Survey};

#[derive(Clone, Copy, Debug)]
pub struct PlanInput<'a> {
    /// The model's name, for messages.
    pub model: &'a str,
    /// The policy's name, for messages. `None` for the automatic one, or a rig's.
    pub policy_name: Option<&'a str>,
    pub machine: &'a Machine,
    pub policy: &'a Policy,
    /// Those that `survey` was made for.
    pub settings: ContextSettings,
    pub survey: &'a Survey,
}
