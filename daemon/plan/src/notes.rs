//! The reasons for a plan, as sentences.

use berth_api::size_text;

use crate::layout::{Layout, Load};
use crate::{ContextLength, DeviceKind, Strategy, kernel_notes};

pub fn explain(layout: &Layout) -> Vec<String> {
    let dense = [
        context(layout),
        choice(layout),
        cut(layout),
        spread(layout),
        spill(layout),
        whole(layout),
        cache(layout),
    ];
    let host = [
        cold(layout),
        host_experts(layout),
        tables_on_disk(layout),
        unified(layout),
        pin(layout),
    ];
    (dense.into_iter().flatten())
        .chain(layout.passed_over.iter().cloned())
        .chain(host.into_iter().flatten())
        .chain(kernel_notes::explain(&layout.kernels))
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

fn devices_with(layout: &Layout, has: impl Fn(&Load) -> bool) -> Option<String> {
    let devices = layout.used().filter(|(_, load)| has(load));
    listed(devices.map(|(device, _)| &device.name))
}

fn context(layout: &Layout) -> Option<String> {
    let sizes = &layout.task.sizes;
    let (context, trained) = (sizes.shape.context, sizes.survey.trained_context);
    match layout.task.request.settings.context {
        ContextLength::Max if context == trained => Some(format!(
            "The model's whole context of {trained} tokens fits."
        )),
        ContextLength::Max => Some(format!(
            "The context is {context} of the model's {trained} tokens: more would not fit, or would \
             start a spill to the host or to disk."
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

fn choice(layout: &Layout) -> Option<String> {
    let (task, pool) = (layout.task, &layout.task.pools.dense);
    if pool.named {
        return None;
    }
    if pool.all().is_empty() {
        return Some("There is no local GPU, so the model runs on the host.".to_owned());
    }
    let dense = devices_with(layout, |load| !load.layers.is_empty())?;
    let idle = pool.all().iter().filter(|&&d| layout.loads[d].total() == 0);
    let mut idle = idle.map(|&d| &task.devices()[d]);
    let mut note = format!("berth chose {dense} for the dense layers, using the fewest GPUs");
    if idle.any(|device| device.kind == DeviceKind::Integrated) {
        note += "; a card comes before an integrated GPU, whatever their sizes";
    }
    layout.host.layers.is_empty().then(|| note + ".")
}

fn cut(layout: &Layout) -> Option<String> {
    let runs_layers = |load: &Load| !load.layers.is_empty();
    if layout.loads.iter().filter(|load| runs_layers(load)).count() < 2 {
        return None;
    }
    let task = layout.task;
    let (pool, wanted) = (&task.pools.dense, task.request.policy.dense_strategy);
    let used = pool
        .all()
        .iter()
        .filter(|&&d| runs_layers(&layout.loads[d]));
    let used: Vec<usize> = used.copied().collect();
    let how = match pool.strategy(wanted, &used, task.devices()) {
        Strategy::Balanced => "to keep the fullest as empty as can be",
        Strategy::Fill => "filling each in turn",
    };
    let devices = devices_with(layout, runs_layers)?;
    Some(format!(
        "The layers are cut over {devices} by their bytes (weights, state and compute buffer), \
         {how}."
    ))
}

fn spread(layout: &Layout) -> Option<String> {
    let output = layout.task.sizes.output();
    let moved = layout.loads.iter().flat_map(|load| &load.tensors);
    let mut layers: Vec<u32> = moved.map(|&(layer, _)| layer as u32).collect();
    layers.sort_unstable();
    layers.dedup();
    let with_output = layers.pop_if(|last| *last as usize == output).is_some();
    Some(format!(
        "The layers do not fit whole, so the tensors of {} are spread, onto {}.",
        kernel_notes::layers_text(&layers, with_output),
        devices_with(layout, |load| !load.tensors.is_empty())?,
    ))
}

fn spill(layout: &Layout) -> Option<String> {
    let (sizes, on_host) = (&layout.task.sizes, &layout.host.layers);
    if layout.task.pools.dense.all().is_empty() || on_host.is_empty() {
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

fn whole(layout: &Layout) -> Option<String> {
    Some(format!(
        "All {} of experts fit on {}, so they lie there as whole layers, with no cache.",
        size_text(layout.task.sizes.all_experts()),
        devices_with(layout, |load| load.whole > 0)?,
    ))
}

fn cache(layout: &Layout) -> Option<String> {
    let sizes = &layout.task.sizes;
    let devices = devices_with(layout, |load| load.cache > 0)?;
    let (cached, all) = (layout.sum(|load| load.cache), sizes.all_experts());
    let limit = match layout.task.request.policy.hot_budget {
        Some(budget) if budget == cached => "`hot_budget` allows",
        _ => "there is room for",
    };
    Some(format!(
        "The most used experts are cached on {devices}: {limit} {} of their {} ({}%).",
        size_text(cached),
        size_text(all),
        cached * 100 / all,
    ))
}

fn cold(layout: &Layout) -> Option<String> {
    Some(format!(
        "{} of cold experts stay on {}, copies of hot ones included.",
        size_text(layout.sum(|load| load.cold)),
        devices_with(layout, |load| load.cold > 0)?,
    ))
}

fn host_experts(layout: &Layout) -> Option<String> {
    if layout.host.cold == 0 {
        return None;
    }
    let mut note = String::from(match layout.task.request.settings.mmap {
        _ if layout.repacked_experts > 0 => "The host computes the experts that no device holds",
        true => "The host computes the experts that no device holds, straight from the file",
        false => "With `mmap = false` the host keeps a copy of every expert, hot ones too",
    });
    if let Some(device) = devices_with(layout, |load| load.stream > 0) {
        note += &format!("; a long prompt may stream them through {device}");
    }
    Some(note + ".")
}

pub fn experts_on_disk(mapped: u64) -> Option<String> {
    (mapped > 0).then(|| {
        format!(
            "{} of experts pass the host's budget. They stay mapped and are read from disk as \
             needed, which is much slower.",
            size_text(mapped)
        )
    })
}

fn tables_on_disk(layout: &Layout) -> Option<String> {
    let lazy = layout.task.sizes.survey.lazy;
    (lazy > 0).then(|| {
        format!(
            "A look-up table of {} stays mapped from disk, as a token reads only a few rows of it.",
            size_text(lazy)
        )
    })
}

fn unified(layout: &Layout) -> Option<String> {
    let unified = || layout.used().filter(|(device, _)| device.unified);
    Some(format!(
        "The memory of {} is the host's, so the {} there lower the host's budget.",
        listed(unified().map(|(device, _)| &device.name))?,
        size_text(unified().map(|(_, load)| load.total()).sum()),
    ))
}

fn pin(layout: &Layout) -> Option<String> {
    let (demand, limit) = (layout.pin_demand(), layout.pin_limit());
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
