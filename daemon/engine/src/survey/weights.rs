//! Sorts a model's weights into layers, routed experts, and what stays on the host.

use std::collections::BTreeMap;

use berth_experts::{HostKernels, expert_layer};
use berth_ggml::{Model, StandIn, Weight};
use berth_plan::{Experts, Layer, Survey};
use berth_store::ModelFiles;

use super::{StandIns, matrices};
use crate::load::pattern::in_layer;

/// The one input table that every model has, and that the engine never reads lazily.
const EMBEDDINGS: &str = "token_embd.weight";

const DOWN: &str = "ffn_down_exps.weight";

/// The first of the layers whose experts compute the most values.
pub fn largest_experts(files: &ModelFiles) -> Option<usize> {
    let downs = files.tensors().iter().filter_map(|tensor| {
        let (layer, _) = in_layer(&tensor.name).filter(|&(_, name)| name == DOWN)?;
        Some((layer, tensor.dims.first()))
    });
    let largest = downs.max_by_key(|&(layer, inner)| (inner, std::cmp::Reverse(layer)));
    largest.map(|(layer, _)| layer)
}

/// The part of a survey that no context changes.
pub fn sort(model: &Model, stand_ins: &StandIns, layers: usize, kernels: HostKernels) -> Survey {
    let on = |stand_in: StandIn, weight: &Weight| {
        weight.buffer_type() == stand_in.device().buffer_type()
    };
    let (placed, on_host): (Vec<Weight>, Vec<Weight>) =
        model.weights().into_iter().partition(|w| {
            on(stand_ins.layers, w) || on(stand_ins.output, w) || on(stand_ins.experts, w)
        });
    let mut survey = Survey {
        layers: vec![Layer::default(); layers + 1],
        ..Survey::default()
    };

    let embeddings = on_host.iter().find(|weight| weight.name() == EMBEDDINGS);
    for &weight in &on_host {
        if embeddings.is_none_or(|table| table.shares_buffer_with(weight)) {
            survey.input += bytes(weight);
        } else {
            survey.lazy += bytes(weight);
        }
    }

    let mut routed: BTreeMap<usize, Vec<Weight>> = BTreeMap::new();
    for weight in placed {
        let name = weight.name();
        let layer = match in_layer(&name) {
            _ if on(stand_ins.output, &weight) => layers,
            Some((layer, _)) => layer,
            None => {
                survey.common += bytes(weight);
                continue;
            }
        };
        // Tensors move by name, which would take the input table along.
        let tied = on_host.iter().any(|table| table.name() == name);
        survey.layers[layer]
            .matrices
            .extend(matrices::describe(weight, tied, kernels));
        if layer < layers && expert_layer(&name).is_some() {
            routed.entry(layer).or_default().push(weight);
            continue;
        }
        if tied {
            survey.tied += bytes(weight);
        }
        survey.layers[layer].weights.push(berth_plan::Weight {
            bytes: bytes(weight),
            movable: !tied && weight.shape()[1] > 1,
            name,
        });
    }

    let mut layouts = Vec::new();
    for (layer, tensors) in routed {
        survey.layers[layer].experts = Some(experts(&tensors, &mut layouts));
    }
    survey
}

fn bytes(weight: Weight) -> u64 {
    StandIn::padded(weight.bytes())
}

type Layout = Vec<(u32, [i64; 4])>;

/// Adds to `layouts` if these tensors are of a new one.
fn experts(tensors: &[Weight], layouts: &mut Vec<Layout>) -> Experts {
    let layout: Layout = tensors.iter().map(|t| (t.type_id(), t.shape())).collect();
    let known = layouts.iter().position(|other| *other == layout);
    let index = known.unwrap_or(layouts.len());
    if known.is_none() {
        layouts.push(layout);
    }
    let down = tensors.iter().find(|tensor| tensor.name().ends_with(DOWN));
    let [inner_width, width, count, _] = down.unwrap_or(&tensors[0]).shape();
    Experts {
        count: count as u32,
        bytes: tensors.iter().copied().map(bytes).sum(),
        layout: index as u32,
        width: width as u32,
        inner_width: inner_width as u32,
    }
}
