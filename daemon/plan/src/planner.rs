//! The planner's entry point: settles the context, and tries arrangements from the fastest down.

use crate::cut::first_where;
use crate::dense::Dense;
use crate::finish::finish;
use crate::partial::{PartialPlan, Problem};
use crate::pools::Pools;
use crate::sizes::Sizes;
use crate::{
    BATCH, CONTEXT_MULTIPLE, ContextLength, ContextSettings, KvType, LEAST_DEFAULT_CONTEXT,
    Margins, PlanInput, Planned, Refusal, Shortfall, batch, experts, joint,
};

/// `context = "max"` spills to the host or to disk only if the model has to at this context too.
const MODEST_CONTEXT: u32 = 4096;

/// A default context above the least keeps its state within each budget divided by this.
const STATE_DIVISOR: u64 = 10;

/// A cut into whole layers needs about this percentage of the experts' room for its unevenness.
const CUT_SLACK: u64 = 10;

/// Places a model within the machine's budgets. The same input always gives the same plan.
///
/// A tight budget rarely refuses: experts move to the host and then stay on disk, and the
/// automatic policy moves dense layers to the host. To learn what a model is worth evicting for,
/// plan it with the idle models' bookings given back.
pub fn plan(input: &PlanInput, margins: &Margins) -> Result<Planned, Refusal> {
    let planner = Planner {
        input: *input,
        margins,
        pools: &Pools::resolve(input, margins)?,
    };
    let trained = input.survey.trained_context;
    let is_max = input.settings.context == ContextLength::Max;
    let [modest, default] = match is_max {
        true => {
            [MODEST_CONTEXT.min(trained), planner.default_context()].map(|it| planner.plan_at(it))
        }
        false => [None, None],
    };
    let is_quick = |planned: &Planned| {
        (modest.iter().all(|modest| !starts_a_spill(planned, modest)))
            && (default
                .iter()
                .all(|default| keeps_its_experts(planned, default)))
    };
    let context = match input.settings.context {
        ContextLength::Max => {
            (planner.largest(trained, is_quick)).unwrap_or(CONTEXT_MULTIPLE.min(trained))
        }
        ContextLength::Default => planner.default_context(),
        ContextLength::Tokens(tokens) => tokens,
    };
    let problem = planner.usual_problem(context).ok_or_else(|| {
        let (model, kv) = (input.model, input.settings.kv);
        Refusal::Invalid(format!(
            "{model} was not surveyed with context = {context} and kv = \"{kv}\""
        ))
    })?;
    let partial = arrange(&problem).ok_or_else(|| planner.refuse(&problem))?;
    Ok(planner.with_best_batch(partial, is_quick))
}

/// A default context above the least may take slots from the expert cache, and nothing else.
fn costs_only_slots(planned: &Planned, least: &Planned) -> bool {
    let (new, old) = (&planned.plan, &least.plan);
    let state = new.host.state - planned.placement.checkpoints;
    let is_small = state <= new.host.budget / STATE_DIVISOR
        && (new.devices.iter()).all(|it| it.state <= it.budget / STATE_DIVISOR);
    let moves_nothing = planned.placement.host_layers <= least.placement.host_layers
        && new.devices.len() == old.devices.len()
        && new.host.mapped <= old.host.mapped
        && (new.host.cold == 0 || old.host.cold > 0);
    let reads_as_fast =
        planned.placement.shape.longest_step() >= least.placement.shape.longest_step();
    is_small && moves_nothing && reads_as_fast && new.pin >= planned.placement.pin.min
}

/// A longer context would always fit by moving layers to the host or experts to disk, at a fraction
/// of the speed. So it may do that only if a modest context has to as well.
fn starts_a_spill(planned: &Planned, modest: &Planned) -> bool {
    let spills = |planned: &Planned| planned.placement.host_layers > 0;
    (spills(planned) && !spills(modest)) || (planned.reads_disk() && !modest.reads_disk())
}

/// Nor may it put more on disk than the default context does, or give up half of its hot experts.
fn keeps_its_experts(planned: &Planned, default: &Planned) -> bool {
    planned.plan.host.mapped <= default.plan.host.mapped && 2 * planned.hot() >= default.hot()
}

fn largest_context(limit: u32, is_good: impl Fn(u32) -> bool) -> Option<u32> {
    let context = |count: u64| (count * u64::from(CONTEXT_MULTIPLE)).min(limit.into()) as u32;
    let most = u64::from(limit.div_ceil(CONTEXT_MULTIPLE));
    let count = first_where(1..most + 1, |count| !is_good(context(count))) - 1;
    (count > 0).then(|| context(count))
}

#[derive(Clone, Copy)]
struct Planner<'a> {
    input: PlanInput<'a>,
    margins: &'a Margins,
    pools: &'a Pools,
}

impl<'a> Planner<'a> {
    fn usual_problem(&self, context: u32) -> Option<Problem<'a>> {
        self.problem(context, self.input.settings.batch.unwrap_or(BATCH))
    }

    fn problem(&self, context: u32, batch: u32) -> Option<Problem<'a>> {
        let (survey, settings) = (self.input.survey, self.input.settings);
        Some(Problem {
            input: self.input,
            margins: self.margins,
            pools: self.pools,
            sizes: Sizes::new(survey, settings, context, batch)?,
        })
    }

    fn plan_at(&self, context: u32) -> Option<Planned> {
        arrange(&self.usual_problem(context)?).map(finish)
    }

    fn with_best_batch(&self, partial: PartialPlan, good: impl Fn(&Planned) -> bool) -> Planned {
        let (input, context) = (&self.input, partial.problem.sizes.shape.context);
        let usual = finish(partial.clone());
        let is_free = input.settings.batch.is_none()
            && !input.survey.whole_inputs()
            && !self.margins.usual_batch_only;
        let larger = (batch::LARGER.into_iter())
            .filter(|&(tokens, _)| is_free && tokens <= context && batch::gains(&partial, tokens))
            .find_map(|(tokens, percent)| {
                let larger = arrange(&self.problem(context, tokens)?).map(finish)?;
                (batch::is_worth(&usual, &larger, percent) && good(&larger)).then_some(larger)
            });
        larger.unwrap_or(usual)
    }

    fn default_context(&self) -> u32 {
        let survey = self.input.survey;
        let most = ContextLength::Default.most(survey.trained_context, survey.memory);
        let least = most.min(LEAST_DEFAULT_CONTEXT);
        let plan_at =
            |context| Some(self.with_best_batch(arrange(&self.usual_problem(context)?)?, |_| true));
        let Some(base) = (least < most).then(|| plan_at(least)).flatten() else {
            return least;
        };
        let is_good = |context| {
            context <= least || plan_at(context).is_some_and(|it| costs_only_slots(&it, &base))
        };
        largest_context(most, is_good).unwrap_or(least)
    }

    /// The largest context up to `limit` whose plan is `good`.
    fn largest(&self, limit: u32, good: impl Fn(&Planned) -> bool) -> Option<u32> {
        largest_context(limit, |context| {
            self.plan_at(context).is_some_and(|it| good(&it))
        })
    }

    fn refuse(&self, problem: &Problem) -> Refusal {
        let deficit = Dense::new(problem, self.pools.dense.all(), true).deficit();
        let (settings, context) = (self.input.settings, problem.sizes.shape.context);
        let fits_with = |settings| {
            let mut planner = *self;
            planner.input.settings = settings;
            planner.plan_at(context).is_some()
        };
        let mut smaller = [KvType::Q8_0, KvType::Q4_0].into_iter();
        Refusal::DoesNotFit(Box::new(Shortfall {
            model: self.input.model.to_owned(),
            policy: self.input.policy_name.map(str::to_owned),
            device: deficit.place,
            needs: deficit.needs,
            has: deficit.has,
            context: self.largest(context, |_| true),
            kv: smaller.find(|&kv| fits_with(ContextSettings { kv, ..settings })),
            mmap: fits_with(ContextSettings {
                mmap: true,
                ..settings
            }),
        }))
    }
}

fn arrange<'a>(problem: &'a Problem<'a>) -> Option<PartialPlan<'a>> {
    let hot_limit = problem.input.policy.hot_budget.unwrap_or(u64::MAX);
    let may_lie_whole = (1..=hot_limit).contains(&problem.sizes.all_experts());
    let mut choices = problem.pools.choices().filter(|_| may_lie_whole);
    choices
        .find_map(|(dense, hot)| with_whole_experts(problem, dense, hot))
        .or_else(|| with_executor(problem))
        .or_else(|| may_lie_whole.then(|| joint::search(problem))?)
}

/// Every expert in the hot pool, so that the executor has nothing to do.
fn with_whole_experts<'a>(
    problem: &'a Problem<'a>,
    devices: &'a [usize],
    hot: &'a [usize],
) -> Option<PartialPlan<'a>> {
    let shared = devices.iter().filter(|d| hot.contains(d)).count();
    let together = Dense {
        with_experts: true,
        ..Dense::new(problem, devices, false)
    };
    let apart = |dense: Dense<'a>| {
        let plan = if devices == problem.pools.dense.all() {
            dense.with_fallbacks()
        } else {
            dense.on_devices()
        };
        experts::whole(plan?, hot)
    };
    // On shared devices a larger budget can move the dense cut into the experts' way. The executor
    // has to be able to step in then, or more memory would turn a fit into a refusal.
    let dense = Dense::new(problem, devices, shared > 0);
    let same_pool = shared == devices.len() && shared == hot.len();
    (same_pool.then(|| together.on_devices()).flatten())
        .or_else(|| apart(dense))
        .or_else(|| apart(sparing(dense, hot)?))
}

/// The dense layers on the fewest devices, and any experts in the executor's tiers.
fn with_executor<'a>(problem: &'a Problem<'a>) -> Option<PartialPlan<'a>> {
    let pools = problem.pools;
    let on = |devices| Dense::new(problem, devices, true);
    let widest = on(pools.dense.all());
    let fewest = pools.dense.choices().find_map(|set| on(set).on_devices());
    let plan = fewest.or_else(|| widest.with_fallbacks())?;
    if problem.sizes.all_experts() == 0 {
        return Some(plan);
    }
    let cached = |plan: &PartialPlan| plan.sum(|held| held.cache + held.whole);
    // Only the device that runs a layer can keep its experts whole, with no wait for the host. So
    // where they nearly fit, the layers are cut again by what each would bring along.
    let all = problem.sizes.all_experts();
    let is_nearly_whole = |plan: &PartialPlan| 2 * plan.sum(|held| held.whole) > all;
    let even = experts::tiers(plan);
    let cached_percent = (100 * cached(&even) / all).saturating_sub(CUT_SLACK);
    let along = (!is_nearly_whole(&even)).then(|| {
        Dense {
            cached_percent,
            ..widest
        }
        .on_devices()
    });
    let even = (along.flatten().map(experts::tiers).filter(is_nearly_whole)).unwrap_or(even);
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
