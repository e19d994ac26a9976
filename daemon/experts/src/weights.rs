//! The routed experts' tensors, as they lie on the host.

use std::collections::BTreeMap;
use std::ops::Range;

use berth_ggml::{BufferType, Model, sys};

use crate::tensor::Tensor;
use crate::{Error, Result};

const MATRICES: [&str; 4] = ["gate", "up", "down", "gate_up"];
const ROLES: [&str; 3] = ["weight", "bias", "scale"];

/// A regular expression for the routed experts' tensors in these layers.
pub fn expert_pattern(layers: &[u32]) -> String {
    let layers: Vec<String> = layers.iter().map(u32::to_string).collect();
    format!(
        r"^blk\.({})\.ffn_({})_exps\.({})$",
        layers.join("|"),
        MATRICES.join("|"),
        ROLES.join("|")
    )
}

/// The layer of a tensor that holds routed experts; `None` for any other.
pub fn expert_layer(name: &str) -> Option<u32> {
    let (layer, rest) = name.strip_prefix("blk.")?.split_once(".ffn_")?;
    let (matrix, role) = rest.split_once("_exps.")?;
    (MATRICES.contains(&matrix) && ROLES.contains(&role)).then(|| layer.parse().ok())?
}

/// The addresses of the other weights on the host, less any tables that the engine reads lazily.
pub(crate) fn dense_on_host(model: &Model) -> Vec<Range<usize>> {
    let is_dense = |tensor: &Tensor| match tensor.name() {
        "token_embd.weight" | "output.weight" => true,
        name => name.starts_with("blk.") && expert_layer(name).is_none(),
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
#[derive(Clone, Debug, Default)]
pub(crate) struct Weights {
    pub classes: Vec<Class>,
    pub layers: Vec<Layer>,
    /// In each layer.
    pub experts: usize,
}

impl Weights {
    /// The tensors that an override sent to `home`.
    pub(crate) fn find(model: &Model, home: BufferType) -> Result<Self> {
        let mut by_layer: BTreeMap<u32, BTreeMap<String, Tensor>> = BTreeMap::new();
        for weight in model
            .weights()
            .into_iter()
            .filter(|weight| weight.buffer_type() == home)
        {
            let name = weight.name();
            // SAFETY: the executor, which keeps these, borrows the model.
            let found = expert_layer(&name)
                .zip(name.splitn(3, '.').nth(2))
                .zip(unsafe { Tensor::from_raw(weight.raw()) });
            let ((layer, role), tensor) =
                found.ok_or_else(|| Error::Unfamiliar(format!("{name} holds no experts")))?;
            by_layer
                .entry(layer)
                .or_default()
                .insert(role.to_owned(), tensor);
        }
        let mut weights = Self::default();
        for (number, tensors) in by_layer {
            let parts = tensors
                .iter()
                .map(|(role, &tensor)| weights.part(role, tensor))
                .collect::<Result<_>>()?;
            let class = Class { parts };
            let known = weights.classes.iter().position(|other| *other == class);
            let class = known.unwrap_or_else(|| {
                weights.classes.push(class);
                weights.classes.len() - 1
            });
            weights.layers.push(Layer {
                number,
                class,
                tensors: tensors.into_values().collect(),
            });
        }
        Ok(weights)
    }

    fn part(&mut self, role: &str, tensor: Tensor) -> Result<Part> {
        let axis = 2 - ROLES
            .iter()
            .position(|suffix| role.ends_with(suffix))
            .unwrap_or(0);
        if self.experts == 0 {
            self.experts = tensor.size(axis);
        }
        if tensor.size(axis) != self.experts
            || (axis + 1..4).any(|dimension| tensor.size(dimension) != 1)
        {
            return Err(Error::Unfamiliar(format!(
                "{} does not hold {} experts",
                tensor.name(),
                self.experts
            )));
        }
        let shape = [0, 1, 2].map(|dimension| tensor.size(dimension));
        Ok(Part {
            role: role.to_owned(),
            kind: tensor.kind(),
            shape,
            axis,
            bytes: tensor.stride(axis),
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_routed_experts_are_recognised() {
        assert_eq!(expert_layer("blk.12.ffn_gate_up_exps.bias"), Some(12));
        assert_eq!(expert_layer("blk.0.ffn_down_exps.scale"), Some(0));
        for other in [
            "blk.1.ffn_norm_exps.weight",
            "blk.1.ffn_up_shexp.weight",
            "blk.1.ffn_up_exps.input_scale",
        ] {
            assert_eq!(expert_layer(other), None, "{other}");
        }
    }
}
