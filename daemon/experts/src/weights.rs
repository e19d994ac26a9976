//! The routed experts' tensors, as they lie on the host.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::names::{DOWN, EMBEDDINGS, ROLES, expert_layer, in_layer};
use berth_ggml::{BufferType, DummyDevice, Model, Weight, sys};
use berth_plan::Experts;

use crate::{Error, Result};
use berth_ggml::Tensor;

/// The addresses of the other weights on the host, less any tables that the engine reads lazily.
pub(crate) fn dense_on_host(model: &Model) -> Vec<Range<usize>> {
    let is_dense = |tensor: &Tensor| match tensor.name() {
        EMBEDDINGS | "output.weight" => true,
        name => in_layer(name).is_some() && expert_layer(name).is_none(),
    };
    // SAFETY: the model outlives the handles.
    let tensors = model
        .weights()
        .into_iter()
        .filter_map(|weight| unsafe { Tensor::from_raw(weight.raw()) });
    let dense = tensors.filter(|tensor| is_dense(tensor) && tensor.is_on_host());
    dense.map(Tensor::addresses).collect()
}

/// One expert's slice of one tensor. A slot holds such a slice of each, biases and scales too, so
/// that one list of slots serves every operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    /// Such as `ffn_up_exps.bias`.
    pub role: String,
    pub kind: sys::ggml_type,
    shape: [usize; 3],
    /// The dimension that counts experts.
    axis: usize,
    pub bytes: usize,
}

impl Part {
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

    pub(crate) fn is_matrix(&self) -> bool {
        self.axis == 2
    }
}

/// Layers whose experts have the same layout, and so can share slots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Class {
    pub parts: Vec<Part>,
}

impl Class {
    pub(crate) fn expert_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes).sum()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layer {
    /// The model's own number for it.
    pub number: u32,
    pub class: usize,
    /// In the order of the class's parts.
    pub tensors: Vec<Tensor>,
}

/// Layers are counted among those that the executor owns, and experts over all of those layers.
#[derive(Clone, Debug)]
pub(crate) struct Weights {
    pub classes: Vec<Class>,
    pub layers: Vec<Layer>,
    /// In each layer.
    pub experts: usize,
}

/// Each layer's routed experts among these weights, as the planner sees them.
pub fn survey_experts(weights: &[Weight]) -> impl Iterator<Item = (u32, Experts)> {
    let Weights {
        classes, layers, ..
    } = Weights::of(weights);
    layers.into_iter().map(move |layer| {
        let parts = &classes[layer.class].parts;
        let down = parts.iter().find(|part| part.role == DOWN);
        let [inner_width, width, count] = down.unwrap_or(&parts[0]).shape.map(|size| size as u32);
        let padded = |part: &Part| DummyDevice::padded((part.bytes * part.shape[part.axis]) as u64);
        let (bytes, layout) = (parts.iter().map(padded).sum(), layer.class as u32);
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

impl Weights {
    /// The tensors that an override sent to `home`.
    pub(crate) fn find(model: &Model, home: BufferType) -> Result<Self> {
        let mut ours = model.weights();
        ours.retain(|weight| weight.buffer_type() == home);
        let weights = Self::of(&ours);
        for layer in &weights.layers {
            for (tensor, part) in layer
                .tensors
                .iter()
                .zip(&weights.classes[layer.class].parts)
            {
                let counts = (part.axis..4).map(|dimension| tensor.size(dimension));
                if part.shape[part.axis] != weights.experts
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
            // SAFETY: the executor, which alone keeps these, keeps the model too.
            let tensor = unsafe { Tensor::from_raw(weight.raw()) };
            if let Some(((layer, role), tensor)) =
                expert_layer(&name).and(in_layer(&name)).zip(tensor)
            {
                by_layer
                    .entry(layer)
                    .or_default()
                    .insert(role.to_owned(), tensor);
            }
        }
        let (mut classes, mut layers) = (Vec::new(), Vec::new());
        for (number, tensors) in by_layer {
            let parts = tensors.iter().map(|(role, &tensor)| Part::of(role, tensor));
            let class = Class {
                parts: parts.collect(),
            };
            let known = classes.iter().position(|other| *other == class);
            let class = known.unwrap_or_else(|| {
                classes.push(class);
                classes.len() - 1
            });
            let tensors = tensors.into_values().collect();
            layers.push(Layer {
                number,
                class,
                tensors,
            });
        }
        let first = classes.first().map(|class| &class.parts[0]);
        let experts = first.map_or(0, |part| part.shape[part.axis]);
        Self {
            classes,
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

    pub(crate) fn class_of(&self, expert: usize) -> &Class {
        &self.classes[self.layers[expert / self.experts].class]
    }

    /// The addresses of each part of an expert.
    pub(crate) fn spans(&self, expert: usize) -> impl Iterator<Item = Range<usize>> {
        let tensors = &self.layers[expert / self.experts].tensors;
        tensors
            .iter()
            .zip(&self.class_of(expert).parts)
            .map(move |(tensor, part)| {
                let start = tensor.address() + expert % self.experts * part.bytes;
                start..start + part.bytes
            })
    }

    /// Each part of an expert. Not after a dry run, whose tensors have no memory.
    pub(crate) fn bytes(&self, expert: usize) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the tensors lie in host memory that is never written and outlives the executor.
        self.spans(expert)
            .map(|span| unsafe { std::slice::from_raw_parts(span.start as *const u8, span.len()) })
    }
}
