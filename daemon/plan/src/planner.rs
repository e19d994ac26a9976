//! The planner's entry point: settles the context, and tries arrangements from the fastest down.

use crate::cut::first_where;
use crate::dense::{Dense, Lack};
use crate::layout::{Layout, Task};
use crate::pools::Pools;
use crate::sizes::Sizes;
use crate::{
    CONTEXT_STEP, ContextLength, ContextSettings, KvType, Machine, Margins, Planned, Policy,
    Refusal, Shortfall, Survey, experts, joint, notes,
};

/// `context = "max"` gives up no more speed than the model has to at this context.
const MODEST_CONTEXT: u32 = 4096;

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

/// Places a model within the machine's budgets. The same request always gives the same plan.
///
/// A tight budget rarely refuses: experts move to the host and then stay on disk, and the
/// automatic policy moves dense layers to the host. To learn what a model is worth evicting for,
/// plan it with the idle models' bookings given back.
pub fn plan(request: &PlanInput, margins: &Margins) -> Result<Planned, Refusal> {
    let planner = Planner {
        request: *request,
        margins,
        pools: &Pools::resolve(request)?,
    };
    let trained = request.survey.trained_context;
    let context = match request.settings.context {
        ContextLength::Max => planner.max_context(),
        wish => wish.tokens(trained),
    };
    let task = planner.task(context).ok_or_else(|| {
        let (model, kv) = (request.model, request.settings.kv);
        Refusal::Invalid(format!(
            "{model} was not surveyed with context = {context} and kv = \"{kv}\""
        ))
    })?;
    match arrange(&task) {
        Ok(layout) => Ok(layout.finish(notes::explain)),
        Err(lack) => Err(planner.refuse(lack, context)),
    }
}

#[derive(Clone, Copy)]
struct Planner<'a> {
    request: PlanInput<'a>,
    margins: &'a Margins,
    pools: &'a Pools,
}

impl<'a> Planner<'a> {
    fn task(&self, context: u32) -> Option<Task<'a>> {
        Some(Task {
            request: self.request,
            margins: self.margins,
            pools: self.pools,
            sizes: Sizes::new(
                self.request.survey,
                self.request
                    .settings
                    .shape(context, self.request.survey.whole_inputs),
            )?,
        })
    }

    fn attempt(&self, context: u32) -> Option<Planned> {
        let task = self.task(context)?;
        Some(arrange(&task).ok()?.finish(|_| Vec::new()))
    }

    /// The largest context up to `limit` whose plan is `good`.
    fn largest(&self, limit: u32, good: impl Fn(&Planned) -> bool) -> Option<u32> {
        let context = |steps: u64| (steps * u64::from(CONTEXT_STEP)).min(limit.into()) as u32;
        let too_long = |steps| !self.attempt(context(steps)).is_some_and(|p| good(&p));
        let most = u64::from(limit.div_ceil(CONTEXT_STEP));
        let steps = first_where(1..most + 1, too_long) - 1;
        (steps > 0).then(|| context(steps))
    }

    /// A longer context would always fit by moving layers to the host or experts to disk, at a
    /// fraction of the speed. So it may do that only if a modest context has to as well.
    fn max_context(&self) -> u32 {
        let survey = self.request.survey;
        let spills = |planned: &Planned| planned.placement.host_layers > 0;
        let reads_disk = |planned: &Planned| planned.plan.host.mapped > survey.lazy;
        let modest = self.attempt(MODEST_CONTEXT.min(survey.trained_context));
        let no_slower = |planned: &Planned| {
            modest.as_ref().is_none_or(|modest| {
                spills(planned) <= spills(modest) && reads_disk(planned) <= reads_disk(modest)
            })
        };
        self.largest(survey.trained_context, no_slower)
            .unwrap_or(CONTEXT_STEP.min(survey.trained_context))
    }

    fn refuse(&self, lack: Lack, context: u32) -> Refusal {
        let settings = self.request.settings;
        let fits_with = |settings| {
            let request = PlanInput {
                settings,
                ..self.request
            };
            Planner { request, ..*self }.attempt(context).is_some()
        };
        let mut smaller = [KvType::Q8_0, KvType::Q4_0].into_iter();
        Refusal::DoesNotFit(Box::new(Shortfall {
            model: self.request.model.to_owned(),
            policy: self.request.policy_name.map(str::to_owned),
            device: lack.place,
            needs: lack.needs,
            has: lack.has,
            context: self.largest(context, |_| true),
            kv: smaller.find(|&kv| fits_with(ContextSettings { kv, ..settings })),
            mmap: fits_with(ContextSettings {
                mmap: true,
                ..settings
            }),
        }))
    }
}

fn arrange<'a>(task: &'a Task<'a>) -> Result<Layout<'a>, Lack> {
    let hot_limit = task.request.policy.hot_budget.unwrap_or(u64::MAX);
    let may_lie_whole = (1..=hot_limit).contains(&task.sizes.all_experts());
    let mut choices = task.pools.choices().filter(|_| may_lie_whole);
    choices
        .find_map(|(dense, hot)| with_whole_experts(task, dense, hot))
        .or_else(|| with_executor(task))
        .or_else(|| may_lie_whole.then(|| joint::search(task))?)
        .ok_or_else(|| Dense::new(task, task.pools.dense.all(), true).lack())
}

/// Every expert in the hot pool, so that the executor has nothing to do.
fn with_whole_experts<'a>(
    task: &'a Task<'a>,
    devices: &'a [usize],
    hot: &'a [usize],
) -> Option<Layout<'a>> {
    let shared = devices.iter().filter(|d| hot.contains(d)).count();
    let together = Dense {
        with_experts: true,
        ..Dense::new(task, devices, false)
    };
    let apart = |dense: Dense<'a>| {
        let layout = if devices == task.pools.dense.all() {
            dense.anyhow()
        } else {
            dense.on_devices()
        };
        experts::whole(layout?, hot)
    };
    // On shared devices a larger budget can move the dense cut into the experts' way. The executor
    // has to be able to step in then, or more memory would turn a fit into a refusal.
    let dense = Dense::new(task, devices, shared > 0);
    let same_pool = shared == devices.len() && shared == hot.len();
    (same_pool.then(|| together.on_devices()).flatten())
        .or_else(|| apart(dense))
        .or_else(|| apart(sparing(dense, hot)?))
}

/// The dense layers on the fewest devices, and any experts in the executor's tiers.
fn with_executor<'a>(task: &'a Task<'a>) -> Option<Layout<'a>> {
    let pools = task.pools;
    let on = |devices| Dense::new(task, devices, true);
    let widest = on(pools.dense.all());
    let fewest = pools.dense.choices().find_map(|set| on(set).on_devices());
    let layout = fewest.or_else(|| widest.anyhow())?;
    if task.sizes.all_experts() == 0 {
        return Some(layout);
    }
    let cached = |layout: &Layout| layout.sum(|load| load.cache);
    let even = experts::tiers(layout);
    let spared = sparing(widest, pools.hot.all()).and_then(|dense| dense.on_devices());
    let spared = spared.map(experts::tiers);
    Some(spared.filter(|s| cached(s) > cached(&even)).unwrap_or(even))
}

/// The cut that leaves the hot pool the most room, where only some dense devices are in it.
fn sparing<'a>(dense: Dense<'a>, hot: &'a [usize]) -> Option<Dense<'a>> {
    let shared = dense.devices.iter().filter(|d| hot.contains(d)).count();
    (1..dense.devices.len()).contains(&shared).then_some(Dense {
        spared: hot,
        ..dense
    })
}
