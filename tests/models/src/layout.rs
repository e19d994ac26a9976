//! Collects a model's metadata and tensors, from the parts that families have in common.

use berth_store::gguf::{Metadata, TensorShape, TensorType, Value};

use crate::weights::Fill;
use crate::{Spec, blocks, tokenizer};

pub const fn around(centre: f32, spread: f32) -> Fill {
    Fill::Around { centre, spread }
}

pub const NORM: Fill = around(1.0, 0.1);
pub const BIAS: Fill = around(0.0, 0.1);
pub const SCALE: Fill = around(1.0, 0.25);

/// Values of `expert_gating_func`.
pub const SIGMOID: u32 = 2;
pub const SQRT_SOFTPLUS: u32 = 4;

/// Sets keys under the architecture's name, to values of any types.
macro_rules! keys {
    ($layout:expr, { $($key:literal: $value:expr,)* }) => {{
        $(let value = $value; $layout.set($key, value);)*
    }};
}
pub(crate) use keys;

/// Where a feed-forward block keeps its gate.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Apart,
    /// In one tensor with up.
    Merged,
    None,
}

pub struct Layout<'s> {
    pub spec: &'s Spec,
    /// Every matrix has a bias.
    pub biased: bool,
    /// Every tensor of routed experts has a scale for each expert.
    pub scaled: bool,
    pub metadata: Metadata,
    architecture: &'static str,
    /// The layer that tensors are being added to.
    layer: Option<u32>,
    tensors: Vec<(TensorShape, Fill)>,
}

impl<'s> Layout<'s> {
    /// With the keys that every architecture has.
    pub fn new(spec: &'s Spec, architecture: &'static str) -> Self {
        let mut metadata = tokenizer::metadata(spec);
        metadata.set("general.architecture", architecture);
        metadata.set("general.name", "generated");
        let mut layout = Self {
            spec,
            biased: false,
            scaled: false,
            metadata,
            architecture,
            layer: None,
            tensors: Vec::new(),
        };
        keys!(layout, {
            "block_count": spec.layers,
            "context_length": spec.context,
            "embedding_length": spec.width,
            "feed_forward_length": spec.ffn,
            "attention.head_count": spec.heads,
            "attention.head_count_kv": spec.kv_heads,
            "attention.key_length": spec.head_size,
            "attention.value_length": spec.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5f32,
        });
        layout
    }

    pub fn finish(self) -> (Metadata, Vec<(TensorShape, Fill)>) {
        (self.metadata, self.tensors)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let key = format!("{}.{key}", self.architecture);
        self.metadata.set(key, value);
    }

    /// A value for each layer, in a pattern that repeats.
    pub fn repeated<T: Copy>(&self, pattern: &[T]) -> Vec<T> {
        let values = pattern.iter().copied().cycle();
        values.take(self.spec.layers as usize).collect()
    }

    /// The tensors that `fill` adds belong to this layer.
    pub fn layer(&mut self, layer: u32, fill: impl FnOnce(&mut Self)) {
        self.layer = Some(layer);
        fill(self);
        self.layer = None;
    }

    pub fn layers(&mut self, mut fill: impl FnMut(&mut Self, u32)) {
        for layer in 0..self.spec.layers {
            self.layer(layer, |layout| fill(layout, layer));
        }
    }

    /// A last layer for multi-token prediction, which plain decoding never runs.
    pub fn draft_layer(&mut self, fill: impl FnOnce(&mut Self)) {
        let Spec { layers, width, .. } = *self.spec;
        self.set("block_count", layers + 1);
        self.set("nextn_predict_layers", 1u32);
        self.layer(layers, |layout| {
            fill(layout);
            layout.matrix("nextn.eh_proj", &[2 * width, width]);
            layout.norms(&["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"]);
        });
    }

    pub fn add(&mut self, name: &str, kind: TensorType, dims: &[u32], fill: Fill) {
        let name = match self.layer {
            Some(layer) => format!("blk.{layer}.{name}"),
            None => name.to_owned(),
        };
        let kind = blocks::fitting(kind, dims[0]);
        let dims = dims.iter().map(|&dim| dim.into()).collect();
        self.tensors.push((TensorShape { name, kind, dims }, fill));
    }

    pub fn floats(&mut self, name: &str, dims: &[u32], fill: Fill) {
        self.add(name, TensorType::F32, dims, fill);
    }

    pub fn norm(&mut self, name: &str, width: u32) {
        self.floats(&format!("{name}.weight"), &[width], NORM);
    }

    /// Of the model's width.
    pub fn norms(&mut self, names: &[&str]) {
        for name in names {
            self.norm(name, self.spec.width);
        }
    }

    pub fn bias(&mut self, name: &str, dims: &[u32]) {
        self.floats(&format!("{name}.bias"), dims, BIAS);
    }

    /// `gain` is the size of its outputs for inputs of size one.
    pub fn typed_matrix(&mut self, name: &str, kind: TensorType, dims: &[u32], gain: f32) {
        let fill = around(0.0, gain / (dims[0] as f32).sqrt());
        self.add(&format!("{name}.weight"), kind, dims, fill);
        if self.biased {
            self.bias(name, &dims[1..]);
        }
        if self.scaled && name.ends_with("_exps") {
            self.floats(&format!("{name}.scale"), &[self.spec.experts], SCALE);
        }
    }

    pub fn matrix(&mut self, name: &str, dims: &[u32]) {
        self.typed_matrix(name, self.spec.weights, dims, 1.0);
    }

    /// One that no quantiser touches.
    pub fn float_matrix(&mut self, name: &str, dims: &[u32]) {
        self.typed_matrix(name, TensorType::F32, dims, 1.0);
    }

    /// A matrix whose output is added to the residual stream.
    pub fn closing_matrix(&mut self, name: &str, columns: u32) {
        let Spec { weights, width, .. } = *self.spec;
        self.typed_matrix(name, weights, &[columns, width], self.residual_gain());
    }

    /// Keeps what all layers add near the embedding's size, so that deep layers still tell
    /// tokens apart and route them differently.
    pub fn residual_gain(&self) -> f32 {
        1.0 / (self.spec.layers as f32).sqrt()
    }

    fn table(&mut self, name: &str, fill: Fill) {
        let spec = self.spec;
        self.add(name, spec.weights, &[spec.width, spec.vocabulary], fill);
    }

    /// `spread` is the size of its values.
    pub fn input_table(&mut self, spread: f32) {
        self.table("token_embd.weight", around(0.0, spread));
    }

    pub fn output_table(&mut self) {
        self.table("output.weight", Fill::Output);
    }

    /// The input table, the layers, and the output with its norm.
    pub fn decoder(mut self, layer: impl FnMut(&mut Self, u32)) -> Self {
        self.input_table(1.0);
        self.layers(layer);
        self.norms(&["output_norm"]);
        self.output_table();
        self
    }

    pub fn attention(&mut self) {
        self.attention_with_queries(self.spec.heads);
    }

    /// There are more queries than heads where the same matrix gives a gate for each.
    pub fn attention_with_queries(&mut self, queries: u32) {
        let spec = self.spec;
        for (name, heads) in [
            ("attn_q", queries),
            ("attn_k", spec.kv_heads),
            ("attn_v", spec.kv_heads),
        ] {
            self.matrix(name, &[spec.width, heads * spec.head_size]);
        }
        self.closing_matrix("attn_output", spec.heads * spec.head_size);
    }

    pub fn head_norms(&mut self) {
        self.norm("attn_q_norm", self.spec.head_size);
        self.norm("attn_k_norm", self.spec.head_size);
    }

    /// The type of this layer's down matrix or down experts.
    fn down_type(&self, usual: TensorType) -> TensorType {
        let mut own = self.spec.down_weights.iter();
        own.find(|(layer, _)| Some(*layer) == self.layer)
            .map_or(usual, |&(_, kind)| kind)
    }

    /// `dims` are those of up, and `types` those of gate, up and down.
    fn feed_forward(&mut self, suffix: &str, gate: Gate, dims: &[u32], types: [TensorType; 3]) {
        let name = |part| format!("ffn_{part}{suffix}");
        let shaped = |columns, rows| [&[columns, rows], &dims[2..]].concat();
        let (width, ffn) = (dims[0], dims[1]);
        match gate {
            Gate::Apart => self.typed_matrix(&name("gate"), types[0], dims, 1.0),
            Gate::Merged => {
                self.typed_matrix(&name("gate_up"), types[0], &shaped(width, 2 * ffn), 1.0);
            }
            Gate::None => {}
        }
        if gate != Gate::Merged {
            self.typed_matrix(&name("up"), types[1], dims, 1.0);
        }
        let gain = self.residual_gain();
        self.typed_matrix(&name("down"), types[2], &shaped(ffn, width), gain);
    }

    pub fn dense_ffn(&mut self, ffn: u32) {
        let Spec { width, weights, .. } = *self.spec;
        let types = [weights, weights, self.down_type(weights)];
        self.feed_forward("", Gate::Apart, &[width, ffn], types);
    }

    pub fn shared_expert(&mut self, gate: Gate) {
        let spec = self.spec;
        self.set("expert_shared_count", 1u32);
        self.set("expert_shared_feed_forward_length", spec.ffn);
        self.feed_forward("_shexp", gate, &[spec.width, spec.ffn], [spec.weights; 3]);
    }

    pub fn router(&mut self) {
        let spec = self.spec;
        keys!(self, {
            "expert_count": spec.experts,
            "expert_used_count": spec.experts_used,
            "expert_feed_forward_length": spec.ffn,
        });
        let fill = Fill::Router { skew: spec.skew };
        self.floats("ffn_gate_inp.weight", &[spec.width, spec.experts], fill);
        if self.biased {
            self.bias("ffn_gate_inp", &[spec.experts]);
        }
    }

    /// DeepSeek V3's: a bias sways the choice and not the weights, which are normed and scaled.
    pub fn sigmoid_router(&mut self) {
        keys!(self, {
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": true,
            "expert_weights_scale": 1.8f32,
        });
        self.router();
        self.bias("exp_probs_b", &[self.spec.experts]);
    }

    pub fn experts(&mut self, gate: Gate) {
        self.experts_of_width(gate, self.spec.width);
    }

    /// `width` is that of their input and output.
    pub fn experts_of_width(&mut self, gate: Gate, width: u32) {
        let spec = self.spec;
        let mix = spec.expert_weights.unwrap_or(spec.weights.into());
        let types = [mix.gate, mix.up, self.down_type(mix.down)];
        self.feed_forward("_exps", gate, &[width, spec.ffn, spec.experts], types);
    }
}
