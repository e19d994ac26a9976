//! Sorts a model's weights into layers, routed experts, and what stays on the host.

use berth_experts::{DOWN, EMBEDDINGS, expert_layer, in_layer, survey_experts};
use berth_ggml::{DummyDevice, Model, Weight};
use berth_plan::{Layer, Survey};
use berth_protocol::HostKernels;
use berth_store::ModelFiles;

use super::devices::DummyDevices;
use super::matrices;

/// The first of the layers whose experts compute the most values.
pub fn largest_experts(files: &ModelFiles) -> Option<u32> {
    let downs = files.tensors().iter().filter_map(|tensor| {
        let (layer, _) = in_layer(&tensor.name).filter(|&(_, name)| name == DOWN)?;
        Some((layer, tensor.dims.first()))
    });
    let largest = downs.max_by_key(|&(layer, inner)| (inner, std::cmp::Reverse(layer)));
    largest.map(|(layer, _)| layer)
}

/// The fields of a survey that no context changes.
pub fn sort(model: &Model, dummies: &DummyDevices, layers: usize, kernels: HostKernels) -> Survey {
    let on =
        |dummy: DummyDevice, weight: &Weight| weight.buffer_type() == dummy.device().buffer_type();
    let (placed, on_host): (Vec<Weight>, Vec<Weight>) = model
        .weights()
        .into_iter()
        .partition(|w| on(dummies.layers, w) || on(dummies.output, w) || on(dummies.experts, w));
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

    let mut routed = Vec::new();
    for weight in placed {
        let name = weight.name();
        let layer = match in_layer(&name) {
            _ if on(dummies.output, &weight) => layers,
            Some((layer, _)) => layer as usize,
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
            routed.push(weight);
            continue;
        }
        if tied {
            survey.tied += bytes(weight);
        }
        survey.layers[layer].weights.push(berth_plan::Weight {
            bytes: bytes(weight),
            movable: !tied && weight.rows() > 1,
            name,
        });
    }

    for (layer, experts) in survey_experts(&routed) {
        survey.layers[layer as usize].experts = Some(experts);
    }
    survey
}

fn bytes(weight: Weight) -> u64 {
    DummyDevice::padded(weight.bytes())
}
