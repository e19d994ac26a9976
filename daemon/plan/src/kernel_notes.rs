//! Says whose kernels run the host's weights, as sentences.

use berth_api::{Fallback, KernelUse, Repack, WeightKind, ranges_text};

pub fn explain(uses: &[KernelUse]) -> Vec<String> {
    let (own, ggml): (Vec<_>, Vec<_>) = uses.iter().partition(|it| it.fallback.is_none());
    if ggml.iter().any(|it| it.fallback == Some(Fallback::Setting)) {
        let note =
            "With `kernels = \"ggml\"`, ggml's kernels run the host's weights, without repacking.";
        return vec![note.to_owned()];
    }
    let what = match &own[..] {
        _ if !ggml.is_empty() => "the host's other weights",
        [only] if only.part == WeightKind::Experts => "the host's experts",
        _ => "every layer on the host",
    };
    let instructions = own.first().and_then(|it| it.instructions.as_ref());
    (ggml.iter().filter_map(|it| on_ggml(it)))
        .chain(instructions.map(|set| format!("berth's {set} kernels run {what}.")))
        .collect()
}

fn on_ggml(weights: &KernelUse) -> Option<String> {
    let why = match weights.fallback? {
        Fallback::Setting => return None,
        Fallback::Gpu => "so that the GPU can take them over for a long prompt".to_owned(),
        Fallback::Processor => "since berth has none for this processor".to_owned(),
        Fallback::Type => format!(
            "since berth has none for {}",
            weights.uncovered.join(" or ")
        ),
    };
    let layout = weights.repack.map_or("", |repack| match repack {
        Repack::Yes => " They are repacked, into a copy that cannot be paged out.",
        Repack::NoLayout => " ggml has no repacked layout for them on this processor.",
        Repack::Shared => " They are not repacked, as devices need them in the file's layout.",
        Repack::NoRoom => " They are not repacked, as the host's budget has no room for that.",
    });
    let part = match weights.part {
        WeightKind::Dense => "dense matrices",
        WeightKind::Experts => "experts",
    };
    Some(format!(
        "ggml's kernels run the host's {} {part} of {}, {why}.{layout}",
        weights.types.join(", "),
        layers_text(&weights.layers, weights.output),
    ))
}

/// Such as `layers 0-3 and the output`.
pub fn layers_text(layers: &[u32], with_output: bool) -> String {
    let plural = if layers.len() > 1 { "s" } else { "" };
    let parts = [
        (!layers.is_empty()).then(|| format!("layer{plural} {}", ranges_text(layers))),
        with_output.then(|| "the output".to_owned()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(" and ")
}
