//! The routed experts' tensors, as they lie on the host.

use std::collections::BTreeMap;
use std::ops::Range;

use berth_ggml::{BufferType, DummyDevice, Model, Tensor, Weight, sys};
use berth_plan::Experts;

use crate::names::{DOWN, EMBEDDINGS, ROLES, expert_layer, in_layer};
use crate::{Error, Result};

/// The addresses of the other weights on the host, less any tables that the engine reads lazily.
pub(crate) fn dense_on_host(model: &Model) -> Vec<Range<usize>> {
    let is_dense = |tensor: &Tensor| match tensor.name() {
        EMBEDDINGS | "output.weight" => true,
        name => in_layer(name).is_some() && expert_layer(name).is_none(),
    };
    // SAFETY: the model outlives the handles.
    let tensors = model.weights().into_iter().map(|it| unsafe { it.tensor() });
    let dense = tensors.filter(|tensor| is_dense(tensor) && tensor.is_on_host());
    dense.map(Tensor::addresses).collect()
}

/// One expert's slice of one tensor. A slot holds such a slice of each, biases and scales too, so
/// that one list of slots serves every operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ExpertTensor {
    /// Such as `ffn_up_exps.bias`.
    pub role: String,
    pub kind: sys::ggml_type,
    shape: [usize; 3],
    /// The dimension that counts experts.
    axis: usize,
    pub bytes: usize,
}

impl ExpertTensor {
    fn of(role: &str, tensor: Tensor) -> Self {
        let axis = 2 - ROLES
            .iter()
            .position(|suffix| role.ends_with(suffix))
            .unwrap_or(0);
        Self {
            role: role.to_owned(),
            kind: tensor.kind(),
            shape: [0, 1, 2].map(|dimension| tensor.size(dimension)),
            axis,
            bytes: tensor.stride(axis),
        }
    }

    pub(crate) fn shape(&self, slots: usize) -> [usize; 3] {
        let mut shape = self.shape;
        shape[self.axis] = slots;
        shape
    }
}

/// The types and shapes of an expert's tensors. Layers with equal layouts can share slots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ExpertLayout {
    pub tensors: Vec<ExpertTensor>,
}

impl ExpertLayout {
    pub(crate) fn expert_bytes(&self) -> usize {
        self.tensors.iter().map(|slice| slice.bytes).sum()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ExpertLayer {
    /// The model's own number for it.
    pub number: u32,
    pub layout: usize,
    /// In the order of the layout's tensors.
    pub tensors: Vec<Tensor>,
}

/// Layers are counted among those that the executor owns, and experts over all of those layers.
#[derive(Clone, Debug)]
pub(crate) struct ExpertWeights {
    pub layouts: Vec<ExpertLayout>,
    pub layers: Vec<ExpertLayer>,
    /// In each layer.
    pub experts: usize,
}

/// Each layer's routed experts among these weights, as the planner sees them.
pub fn survey_experts(weights: &[Weight]) -> impl Iterator<Item = (u32, Experts)> {
    let ExpertWeights {
        layouts, layers, ..
    } = ExpertWeights::of(weights);
    layers.into_iter().map(move |layer| {
        let tensors = &layouts[layer.layout].tensors;
        let down = tensors.iter().find(|slice| slice.role == DOWN);
        let [inner_width, width, count] = down.unwrap_or(&tensors[0]).shape.map(|size| size as u32);
        let padded = |slice: &ExpertTensor| {
            DummyDevice::padded((slice.bytes * slice.shape[slice.axis]) as u64)
        };
        let (bytes, layout) = (tensors.iter().map(padded).sum(), layer.layout as u32);
        (
            layer.number,
            Experts {
                count,
                bytes,
                layout,
                width,
                inner_width,
            },
        )
    })
}

impl ExpertWeights {
    /// The tensors that an override sent to `weights_type`.
    pub(crate) fn find(model: &Model, weights_type: BufferType) -> Result<Self> {
        let mut ours = model.weights();
        ours.retain(|weight| weight.buffer_type() == weights_type);
        let weights = Self::of(&ours);
        for layer in &weights.layers {
            let slices = &weights.layouts[layer.layout].tensors;
            for (tensor, slice) in layer.tensors.iter().zip(slices) {
                let counts = (slice.axis..4).map(|dimension| tensor.size(dimension));
                if slice.shape[slice.axis] != weights.experts
                    || counts.product::<usize>() != weights.experts
                {
                    let (name, experts) = (tensor.name(), weights.experts);
                    return Err(Error::Unfamiliar(format!(
                        "{name} does not hold {experts} experts"
                    )));
                }
            }
        }
        Ok(weights)
    }

    /// Takes those that hold routed experts.
    fn of(weights: &[Weight]) -> Self {
        let mut by_layer: BTreeMap<u32, BTreeMap<String, Tensor>> = BTreeMap::new();
        for weight in weights {
            let name = weight.name();
            if let Some((layer, role)) = expert_layer(&name).and(in_layer(&name)) {
                let tensors = by_layer.entry(layer).or_default();
                // SAFETY: only the executor keeps these past its call, and it keeps the model too.
                tensors.insert(role.to_owned(), unsafe { weight.tensor() });
            }
        }
        let (mut layouts, mut layers) = (Vec::new(), Vec::new());
        for (number, tensors) in by_layer {
            let slices = tensors.iter().map(|(role, &it)| ExpertTensor::of(role, it));
            let layout = ExpertLayout {
                tensors: slices.collect(),
            };
            let known = layouts.iter().position(|other| *other == layout);
            let layout = known.unwrap_or_else(|| {
                layouts.push(layout);
                layouts.len() - 1
            });
            let tensors = tensors.into_values().collect();
            layers.push(ExpertLayer {
                number,
                layout,
                tensors,
            });
        }
        let first = layouts.first().map(|layout| &layout.tensors[0]);
        let experts = first.map_or(0, |slice| slice.shape[slice.axis]);
        Self {
            layouts,
            layers,
            experts,
        }
    }

    pub(crate) fn index_of(&self, number: u32) -> Option<usize> {
        self.layers
            .binary_search_by_key(&number, |layer| layer.number)
            .ok()
    }

    pub(crate) fn count(&self) -> usize {
        self.layers.len() * self.experts
    }

    pub(crate) fn layout_of(&self, expert: usize) -> &ExpertLayout {
        &self.layouts[self.layers[expert / self.experts].layout]
    }

    /// The addresses of each tensor of an expert.
    pub(crate) fn spans(&self, expert: usize) -> impl Iterator<Item = Range<usize>> {
        let tensors = &self.layers[expert / self.experts].tensors;
        tensors
            .iter()
            .zip(&self.layout_of(expert).tensors)
            .map(move |(tensor, slice)| {
                let start = tensor.address() + expert % self.experts * slice.bytes;
                start..start + slice.bytes
            })
    }

    /// Each tensor of an expert. Not after a dry run, whose tensors have no memory.
    pub(crate) fn bytes(&self, expert: usize) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the tensors lie in host memory that is never written and outlives the executor.
        self.spans(expert)
            .map(|span| unsafe { std::slice::from_raw_parts(span.start as *const u8, span.len()) })
    }
}
