//! The reasons for a plan, as sentences.

use berth_api::size_text;

use crate::partial::{Contents, PartialPlan};
use crate::{BATCH, ContextLength, DeviceKind, Strategy, kernel_notes};

pub fn explain(plan: &PartialPlan, pipelined: bool) -> Vec<String> {
    let dense = [
        context(plan),
        choice(plan),
        cut(plan),
        spread(plan),
        spill(plan),
        whole(plan),
        cache(plan),
        batch(plan, pipelined),
    ];
    let host = [
        cold(plan),
        host_experts(plan),
        checkpoints(plan),
        tables_on_disk(plan),
        unified(plan),
        pin(plan),
    ];
    (dense.into_iter().flatten())
        .chain(refusals(plan))
        .chain(plan.passed_over.iter().cloned())
        .chain(host.into_iter().flatten())
        .collect()
}

/// Such as `"a", "b" and "c"`. `None` for no name.
fn listed<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    let mut names: Vec<String> = names.map(|name| format!("\"{name}\"")).collect();
    let last = names.pop()?;
    Some(match names.is_empty() {
        true => last,
        false => format!("{} and {last}", names.join(", ")),
    })
}

fn devices_with(plan: &PartialPlan, has: impl Fn(&Contents) -> bool) -> Option<String> {
    let devices = plan.used().filter(|(_, held)| has(held));
    listed(devices.map(|(device, _)| &device.name))
}

fn context(plan: &PartialPlan) -> Option<String> {
    let sizes = &plan.problem.sizes;
    let (context, trained) = (sizes.shape.context, sizes.survey.trained_context);
    match plan.problem.input.settings.context {
        ContextLength::Max if context == trained => Some(format!(
            "The model's whole context of {trained} tokens fits."
        )),
        ContextLength::Max => Some(format!(
            "The context is {context} of the model's {trained} tokens: more would not fit, or would \
             push layers to the host, experts to disk, or half of the hot experts out."
        )),
        ContextLength::Default if context < trained => Some(format!(
            "The context is {context} tokens by default; set `context` for up to {trained}."
        )),
        _ if context > trained => Some(format!(
            "The model was trained on {trained} tokens, so a single request longer than that \
             may get a poor answer."
        )),
        _ => None,
    }
}

fn choice(plan: &PartialPlan) -> Option<String> {
    let (problem, pool) = (plan.problem, &plan.problem.pools.dense);
    if pool.named {
        return None;
    }
    if pool.all().is_empty() {
        return Some("There is no local GPU, so the model runs on the host.".to_owned());
    }
    let dense = devices_with(plan, |held| !held.layers.is_empty())?;
    let idle = pool.all().iter().filter(|&&d| plan.devices[d].total() == 0);
    let mut idle = idle.map(|&d| &problem.devices()[d]);
    let mut note = format!("berth chose {dense} for the dense layers, using the fewest GPUs");
    if idle.any(|device| device.kind == DeviceKind::Integrated) {
        note += "; a card comes before an integrated GPU, whatever their sizes";
    }
    plan.host.layers.is_empty().then(|| note + ".")
}

fn cut(plan: &PartialPlan) -> Option<String> {
    let runs_layers = |held: &Contents| !held.layers.is_empty();
    let mut used = plan.problem.pools.dense.all().to_vec();
    used.retain(|&device| runs_layers(&plan.devices[device]));
    if used.len() < 2 {
        return None;
    }
    let how = match plan.problem.dense_strategy(&used) {
        Strategy::Balanced => "to keep the fullest as empty as can be",
        Strategy::Fill => "filling each in turn",
    };
    let devices = devices_with(plan, runs_layers)?;
    Some(format!(
        "The layers are cut over {devices} by their bytes (weights, state and compute buffer), \
         {how}."
    ))
}

fn spread(plan: &PartialPlan) -> Option<String> {
    let output = plan.problem.sizes.output();
    let moved = plan.devices.iter().flat_map(|held| &held.tensors);
    let mut layers: Vec<u32> = moved.map(|&(layer, _)| layer as u32).collect();
    layers.sort_unstable();
    layers.dedup();
    let with_output = layers.pop_if(|last| *last as usize == output).is_some();
    Some(format!(
        "The layers do not fit whole, so the tensors of {} are spread, onto {}.",
        kernel_notes::layers_text(&layers, with_output),
        devices_with(plan, |held| !held.tensors.is_empty())?,
    ))
}

fn spill(plan: &PartialPlan) -> Option<String> {
    let (sizes, on_host) = (&plan.problem.sizes, &plan.host.layers);
    if plan.problem.pools.dense.all().is_empty() || on_host.is_empty() {
        return None;
    }
    Some(format!(
        "Dense layers spill to the host, which is slower: the devices have no room for {} of the \
         {} ({}). A shorter `context` or a smaller `kv` type makes room.",
        on_host.len().min(sizes.output()),
        sizes.output(),
        size_text(sizes.weights.of(on_host) + sizes.state.of(on_host)),
    ))
}

fn whole(plan: &PartialPlan) -> Option<String> {
    let (devices, all) = (
        devices_with(plan, |held| held.whole > 0)?,
        plan.problem.sizes.all_experts(),
    );
    let layers = plan
        .used()
        .flat_map(|(_, held)| held.expert_layers.iter().copied());
    Some(match plan.sum(|held| held.whole) == all {
        true => format!(
            "All {} of experts fit on {devices}, so they lie there as whole layers, with no cache.",
            size_text(all),
        ),
        false => format!(
            "The experts nearly fit, so those of {} lie whole on {devices}, and never wait for the host.",
            kernel_notes::layers_text(&Vec::from_iter(layers), false),
        ),
    })
}

fn cache(plan: &PartialPlan) -> Option<String> {
    let devices = devices_with(plan, |held| held.cache > 0)?;
    let (cached, whole) = (plan.sum(|held| held.cache), plan.sum(|held| held.whole));
    let rest = plan.problem.sizes.all_experts() - whole;
    let limit = match plan.problem.input.policy.hot_budget {
        Some(budget) if budget == cached + whole => "`hot_budget` allows",
        _ => "there is room for",
    };
    Some(format!(
        "The most used {}experts are cached on {devices}: {limit} {} of their {} ({}%).",
        if whole > 0 { "of the other " } else { "" },
        size_text(cached),
        size_text(rest),
        cached * 100 / rest,
    ))
}

fn batch(plan: &PartialPlan, pipelined: bool) -> Option<String> {
    let (sizes, batch) = (&plan.problem.sizes, plan.problem.sizes.shape.batch);
    let is_chosen = plan.problem.input.settings.batch.is_none() && !sizes.survey.whole_inputs();
    let how = match pipelined {
        true => ", which follow each other through the cards",
        false => "",
    };
    (pipelined || (is_chosen && batch > BATCH)).then(|| {
        format!("A prompt is read in batches of {batch} tokens{how}; `batch` sets their size.")
    })
}

fn refusals<'p>(plan: &'p PartialPlan) -> impl Iterator<Item = String> + 'p {
    plan.problem.devices().iter().filter_map(|device| {
        let (name, operation) = (&device.name, plan.problem.margins.refusal(&device.name)?);
        Some(format!(
            "\"{name}\" gets no experts: it cannot run {operation}."
        ))
    })
}

fn cold(plan: &PartialPlan) -> Option<String> {
    Some(format!(
        "{} of cold experts stay on {}, copies of hot ones included.",
        size_text(plan.sum(|held| held.cold)),
        devices_with(plan, |held| held.cold > 0)?,
    ))
}

fn host_experts(plan: &PartialPlan) -> Option<String> {
    if plan.host.cold == 0 {
        return None;
    }
    let mut note = String::from(match plan.problem.input.settings.mmap {
        _ if plan.repacked_experts > 0 => "The host computes the experts that no device holds",
        true => "The host computes the experts that no device holds, straight from the file",
        false => "With `mmap = false` the host keeps a copy of every expert, hot ones too",
    });
    if let Some(device) = devices_with(plan, |held| held.stream > 0) {
        note += &format!("; a long prompt may stream them through {device}");
    }
    Some(note + ".")
}

fn checkpoints(plan: &PartialPlan) -> Option<String> {
    let bytes = plan.problem.checkpoints();
    (bytes > 0).then(|| {
        format!(
            "The model's memory cannot go back to an earlier token, so the host's state includes {} \
             for checkpoints.",
            size_text(bytes)
        )
    })
}

fn tables_on_disk(plan: &PartialPlan) -> Option<String> {
    let lazy = plan.problem.sizes.survey.lazy;
    (lazy > 0).then(|| {
        format!(
            "A look-up table of {} stays mapped from disk, as a token reads only a few rows of it.",
            size_text(lazy)
        )
    })
}

fn unified(plan: &PartialPlan) -> Option<String> {
    let unified = || plan.used().filter(|(device, _)| device.unified);
    let devices = listed(unified().map(|(device, _)| &device.name))?;
    let shared = size_text(
        unified()
            .map(|(device, held)| device.of_ram(held.total()))
            .sum(),
    );
    Some(
        match unified()
            .map(|(device, held)| device.dedicated.min(held.total()))
            .sum()
        {
            0 => format!(
                "The memory of {devices} is the host's, so the {shared} there lower the host's budget."
            ),
            own => format!(
                "{} on {devices} lie in memory that the firmware has set aside, and {shared} lower the host's budget.",
                size_text(own),
            ),
        },
    )
}

fn pin(plan: &PartialPlan) -> Option<String> {
    let (demand, limit) = (plan.pin_demand(), plan.pin_limit());
    let pinned = size_text(limit);
    if limit < demand.min {
        Some(format!(
            "It will not load: its buffers need {} of pinned memory, and `pin_cap` or the \
             policy's `pin` allows {pinned}.",
            size_text(demand.min),
        ))
    } else if limit < demand.max {
        Some(format!(
            "It pins at most {pinned} of the {} that it could use: buffers first, then the most \
             used experts.",
            size_text(demand.max),
        ))
    } else {
        (limit > 0).then(|| format!("It pins at most {pinned} of host memory."))
    }
}
