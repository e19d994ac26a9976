//! The planner's entry point: settles the context, and tries arrangements from the fastest down.

use crate::cut::first_where;
use crate::dense::{Dense, Lack};
use crate::layout::{Layout, Load, Task};
use crate::pools::Pools;
use crate::sizes::Sizes;
use crate::{
    CONTEXT_STEP, ContextWish, KvType, Machine, Margins, Planned, Policy, Refusal, Shortfall,
    Survey, Wishes, experts, notes,
};

/// `context = "max"` gives up no more speed than the model has to at this context.
const MODEST_CONTEXT: u32 = 4096;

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
    let planner = Planner {
        request: *request,
        margins,
        pools: &Pools::resolve(request)?,
    };
    let trained = request.survey.trained_context;
    let context = match request.wishes.context {
        ContextWish::Max => planner.max_context(),
        wish => wish.tokens(trained),
    };
    let task = planner.task(context).ok_or_else(|| {
        let (model, kv) = (request.model, request.wishes.kv);
        Refusal::Invalid(format!(
            "{model} was not surveyed with context = {context} and kv = \"{kv}\""
        ))
    })?;
    let reserved = Reserved::new(&task);
    match arrange(&task, &reserved) {
        Ok(layout) => {
            let mut planned = layout.finish();
            planned.plan.notes = notes::explain(&layout, &planned);
            Ok(planned)
        }
        Err(lack) => Err(planner.refuse(lack, context)),
    }
}

#[derive(Clone, Copy)]
struct Planner<'a> {
    request: Request<'a>,
    margins: &'a Margins,
    pools: &'a Pools,
}

impl<'a> Planner<'a> {
    fn task(&self, context: u32) -> Option<Task<'a>> {
        Some(Task {
            request: self.request,
            margins: self.margins,
            pools: self.pools,
            sizes: Sizes::new(self.request.survey, self.request.wishes.shape(context))?,
        })
    }

    fn attempt(&self, context: u32) -> Option<Planned> {
        let task = self.task(context)?;
        let reserved = Reserved::new(&task);
        Some(arrange(&task, &reserved).ok()?.finish())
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
        let wishes = self.request.wishes;
        let fits_with = |wishes| {
            let request = Request {
                wishes,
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
            kv: smaller.find(|&kv| fits_with(Wishes { kv, ..wishes })),
            mmap: fits_with(Wishes {
                mmap: true,
                ..wishes
            }),
        }))
    }
}

/// What the host keeps for the executor, in each arrangement.
struct Reserved {
    nothing: Load,
    /// Also held back while experts are placed apart from their layers. That search can miss a
    /// fit, and then the executor has to be able to step in.
    scratch: Load,
    executor: Load,
}

impl Reserved {
    fn new(task: &Task) -> Self {
        let scratch = Load {
            scratch: task.sizes.scratch,
            ..Load::default()
        };
        let mut executor = scratch.clone();
        if !task.request.wishes.mmap {
            // The executor's tensors are read whole, whichever device has a copy.
            executor.cold = task.sizes.all_experts();
        }
        Self {
            nothing: Load::default(),
            scratch,
            executor,
        }
    }
}

fn arrange<'a>(task: &'a Task<'a>, reserved: &'a Reserved) -> Result<Layout<'a>, Lack> {
    let experts = task.sizes.all_experts();
    let hot_limit = task.request.policy.hot_budget.unwrap_or(u64::MAX);
    if (1..=hot_limit).contains(&experts)
        && let Some(layout) = with_whole_experts(task, reserved)
    {
        return Ok(layout);
    }

    let pools = task.pools;
    let on = |devices| Dense::new(task, devices, &reserved.executor);
    let widest = on(pools.dense.all());
    let fewest = pools.dense.choices().find_map(|set| on(set).on_devices());
    let layout = (fewest.or_else(|| widest.anyhow())).ok_or_else(|| widest.lack())?;
    if experts == 0 {
        return Ok(layout);
    }
    let cached = |layout: &Layout| layout.sum(|load| load.cache);
    let even = experts::tiers(layout);
    let spared = sparing(widest, pools.hot.all()).and_then(|dense| dense.on_devices());
    let spared = spared.map(experts::tiers);
    Ok(spared.filter(|s| cached(s) > cached(&even)).unwrap_or(even))
}

/// Every expert in the hot pool, so that the executor has nothing to do.
fn with_whole_experts<'a>(task: &'a Task<'a>, reserved: &'a Reserved) -> Option<Layout<'a>> {
    task.pools.choices().find_map(|(devices, hot)| {
        let same_pool = devices.len() == hot.len() && devices.iter().all(|d| hot.contains(d));
        let together = Dense {
            with_experts: true,
            ..Dense::new(task, devices, &reserved.nothing)
        };
        let apart = |dense: Dense<'a>| {
            let is_widest = devices == task.pools.dense.all();
            let layout = if is_widest {
                dense.anyhow()
            } else {
                dense.on_devices()
            };
            experts::whole(layout?, hot)
        };
        let dense = Dense::new(task, devices, &reserved.scratch);
        (same_pool.then(|| together.on_devices()).flatten())
            .or_else(|| apart(dense))
            .or_else(|| apart(sparing(dense, hot)?))
    })
}

/// The cut that leaves the hot pool the most room, where only some dense devices are in it.
fn sparing<'a>(dense: Dense<'a>, hot: &'a [usize]) -> Option<Dense<'a>> {
    let shared = dense.devices.iter().filter(|d| hot.contains(d)).count();
    (1..dense.devices.len()).contains(&shared).then_some(Dense {
        spared: hot,
        ..dense
    })
}
