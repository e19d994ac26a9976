//! A model's sizes, as a dry run of the engine found them.

use serde::{Deserialize, Serialize};

use crate::{KvType, MemoryKind};

/// Holds for one set of files and one [`crate::ContextSettings`], with any devices. What it says
/// of kernels holds for one `kernels` setting, on the processor where it was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    /// The context that the model was trained on.
    pub trained_context: u32,
    /// Ends with the output, which the engine places as one more layer.
    pub layers: Vec<Layer>,
    /// Input tables, which stay on the host.
    pub input: u64,
    /// The part of the output that is an input table, and so costs the host nothing more.
    pub tied: u64,
    /// Tables whose rows the engine reads from disk as it needs them.
    pub lazy: u64,
    /// Weights that every place with a layer has a copy of.
    pub common: u64,
    /// What one token with an output takes of the host's buffer for those.
    pub logits: u64,
    pub memory: MemoryKind,
    /// How many experts a token goes through in a layer.
    pub experts_used: u32,
    /// For each KV type that the model can use, at least one. Ordered by batch, and then by context.
    pub samples: Vec<Sample>,
    pub kernels: OwnKernels,
}

/// Whether berth's own kernels can run on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OwnKernels {
    /// With the instruction set of this name.
    For(String),
    /// berth has none for this processor.
    #[default]
    Unavailable,
    /// The config asks for ggml's.
    Declined,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// All but the routed experts.
    pub weights: Vec<Weight>,
    pub experts: Option<Experts>,
    /// The tensors of `weights` and `experts` that activations are multiplied by.
    pub matrices: Vec<Matrix>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Matrix {
    pub name: String,
    /// The name of its type, such as `Q4_K`.
    pub kind: String,
    pub bytes: u64,
    /// It holds routed experts.
    pub routed: bool,
    /// It is the output and an input table at once.
    pub tied: bool,
    /// berth has a kernel for its type, on this processor.
    pub covered: bool,
    /// ggml would repack it on the host. Left false where berth's kernels cover the whole model.
    pub repackable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weight {
    pub name: String,
    pub bytes: u64,
    /// It may lie on another device than its layer.
    pub movable: bool,
}

/// One layer's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Experts {
    pub count: u32,
    /// Of all of them.
    pub bytes: u64,
    /// Equal for layers whose expert tensors have the same types and shapes.
    pub layout: u32,
    /// The length of the vectors that go into an expert and come out of it.
    pub width: u32,
    /// The length of the vector inside an expert.
    pub inner_width: u32,
}

/// What one context takes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub context: u32,
    pub kv: KvType,
    /// As it was asked for. A shorter context, or an encoder, has another.
    pub batch: u32,
    /// For each of the survey's layers.
    pub state: Vec<u64>,
    pub compute: Compute,
}

/// The compute buffer that each kind of work needs. One buffer serves all the work of a place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compute {
    pub layers: u64,
    pub output: u64,
    /// Whole experts of layers that run elsewhere.
    pub experts: u64,
    /// The host's, when it only prepares the inputs.
    pub inputs: u64,
}

impl Layer {
    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(|weight| weight.bytes).sum()
    }

    pub fn expert_bytes(&self) -> u64 {
        self.experts.map_or(0, |experts| experts.bytes)
    }
}

impl Experts {
    /// The most that the executor needs for the activations of one token in one expert.
    pub fn scratch_per_use(&self) -> u64 {
        4 * (2 * u64::from(self.width) + 4 * u64::from(self.inner_width))
    }

    /// The bytes of one expert.
    pub fn each(&self) -> u64 {
        self.bytes.div_ceil(self.count.into())
    }
}

impl Survey {
    pub fn whole_inputs(&self) -> bool {
        self.memory == MemoryKind::WholeInputs
    }

    pub fn expert_bytes(&self) -> u64 {
        self.layers.iter().map(Layer::expert_bytes).sum()
    }

    /// The sizes at this context and batch: exact where they were sampled, else on the lines through
    /// the nearest samples. `None` when the samples of this KV type do not say.
    pub fn at(&self, context: u32, kv: KvType, batch: u32) -> Option<Sample> {
        let samples: Vec<&Sample> = self.samples.iter().filter(|s| s.kv == kv).collect();
        let at_context = |samples: &[&Sample]| {
            let above = samples.partition_point(|sample| sample.context < context);
            if above == 0 {
                return Some(Sample {
                    context,
                    ..samples[0].clone()
                });
            }
            let above = above.min(samples.len() - 1);
            let ends = [samples[above.checked_sub(1)?], samples[above]];
            Some(Sample {
                context,
                ..on_line(ends, |it| it.context, context)
            })
        };
        let mut batches = samples.chunk_by(|a, b| a.batch == b.batch).map(at_context);
        let low = batches.next()??;
        if batch == low.batch {
            return Some(low);
        }
        let high = batches.next()?.filter(|_| batch > low.batch)?;
        Some(Sample {
            batch,
            ..on_line([&low, &high], |it| it.batch, batch)
        })
    }
}

/// The sizes where `axis` is `at`, which is past the first sample's.
fn on_line([low, high]: [&Sample; 2], axis: fn(&Sample) -> u32, at: u32) -> Sample {
    let line = |from: u64, to: u64| {
        let rise = (i128::from(to) - i128::from(from)) * i128::from(at - axis(low));
        (i128::from(from) + rise / i128::from(axis(high) - axis(low))).max(from.min(to).into())
            as u64
    };
    let state = low.state.iter().zip(&high.state);
    Sample {
        state: state.map(|(&from, &to)| line(from, to)).collect(),
        compute: Compute {
            layers: line(low.compute.layers, high.compute.layers),
            output: line(low.compute.output, high.compute.output),
            experts: line(low.compute.experts, high.compute.experts),
            inputs: line(low.compute.inputs, high.compute.inputs),
        },
        ..*low
    }
}
