//! Loads a model under a placement that a test has written out, and runs steps on it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_experts::{PinControl, Streaming, expert_layer};
use berth_ggml::{
    Batch, CacheType, Context, ContextOptions, Conversation, Model, ModelOptions, Template, Token,
};
use berth_plan::{
    ContextSettings, ContextShape, DeviceAddress, DevicePlacement, KvType, PinDemand, Placement,
};
use berth_protocol::{HostKernels, LiveSettings, Load, ModelParts, ModelSpec};
use berth_scheduler::{Output, StepKind};
use berth_store::ModelFiles;
use berth_test_models::{SLIDING_WINDOW, Spec};
use berth_tests::{Lent, MIB};
use berth_worker::load::LoadedModel;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use tempfile::TempDir;

pub const SHAPE: ContextShape = ContextShape {
    context: 1024,
    parallel: 12,
    kv: KvType::F16,
    batch: 64,
    pipelined: false,
    sequences: 12,
};

/// As on a lent device, since attention divides its sums among threads.
const THREADS: u32 = 1;

pub struct Generated {
    pub spec: Spec,
    pub path: PathBuf,
    /// Of all routed experts.
    pub expert_bytes: u64,
    _folder: TempDir,
}

impl Generated {
    pub fn new(spec: Spec) -> Self {
        let folder = TempDir::new().unwrap();
        let path = spec.write(folder.path().join("model.gguf"));
        Self {
            expert_bytes: expert_bytes(&path),
            spec,
            path,
            _folder: folder,
        }
    }

    /// The layers, those for multi-token prediction included, and the output.
    pub fn places(&self) -> u32 {
        let metadata = self.spec.shape().metadata;
        let layers = metadata.of_architecture("block_count").unwrap();
        layers.as_u64().unwrap() as u32 + 1
    }

    /// On the host alone, and with half of the experts in a cache, beside dense layers that run on
    /// the host and then on the cache's device.
    pub fn placements(&self, lent: &Lent) -> [Placement; 3] {
        let cached = |dense_layers| {
            vec![DevicePlacement {
                dense_layers,
                hot_cache: self.expert_bytes / 2,
                ..device(lent)
            }]
        };
        [Vec::new(), cached(0), cached(self.places())]
            .map(|devices| placement(self.places(), devices))
    }

    /// The logits of a script.
    pub fn run(&self, script: &Script, kernels: HostKernels, placement: &Placement) -> Vec<u32> {
        let mut load = load(&self.path, placement);
        load.spec.kernels = kernels;
        script.run(&mut start(&load), |_| {})
    }

    /// Two ways of rounding activations to eight bits differ by about a hundredth.
    #[track_caller]
    pub fn assert_within_rounding(&self, got: &[u32], plain: &[u32], case: &str) {
        assert_eq!(got.len(), plain.len());
        let worst = *errors(got, plain, self.spec.vocabulary as usize)
            .last()
            .unwrap();
        println!("{case}: {worst:.1e}");
        assert!(worst < 0.03, "{case}: {worst}");
    }
}

pub fn expert_bytes(path: &Path) -> u64 {
    let files = ModelFiles::open(path).unwrap();
    files
        .tensors()
        .iter()
        .filter(|tensor| expert_layer(&tensor.name).is_some())
        .map(|tensor| tensor.bytes)
        .sum()
}

/// A device with scratch memory and no work yet.
pub fn device_at(address: DeviceAddress) -> DevicePlacement {
    DevicePlacement {
        name: format!("{address:?}"),
        address,
        dense_layers: 0,
        expert_layers: Vec::new(),
        tensors: Vec::new(),
        hot_cache: 0,
        cold: Vec::new(),
        scratch: 8 * MIB,
        stream: 0,
        mailbox: 0,
    }
}

/// Lent devices, for one test at a time. ggml's connections are inherited by any process that
/// another test starts, which would keep a device busy for good.
pub fn lend<const COUNT: usize>() -> (MutexGuard<'static, ()>, [Lent; COUNT]) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    (turn, std::array::from_fn(|_| Lent::start()))
}

pub fn device(lent: &Lent) -> DevicePlacement {
    device_at(DeviceAddress::Remote(lent.address()))
}

/// The host runs the first of `places` that the devices leave.
pub fn placement(places: u32, devices: Vec<DevicePlacement>) -> Placement {
    Placement {
        shape: SHAPE,
        host_layers: places
            - devices
                .iter()
                .map(|device| device.dense_layers)
                .sum::<u32>(),
        devices,
        host_scratch: 32 * MIB,
        pin: PinDemand::default(),
        repacking: None,
        pinnable_experts: None,
        checkpoints: 0,
    }
}

/// Each step's sequences, with the number of tokens for each and whether it wants logits.
pub struct Script(pub Vec<(Range<u32>, usize, bool)>);

impl Script {
    /// Prompts, single tokens, and batches on both sides of the limit of a GPU's decode kernels.
    pub fn varied() -> Self {
        let mut steps = vec![(0..1, 40, false), (0..1, 17, true), (1..8, 3, true)];
        steps.extend([1, 1, 1, 2, 3, 8, 1].map(|sequences| (0..sequences, 1, true)));
        Self(steps)
    }

    /// The same, after a prompt that is longer than any sliding window.
    pub fn past_the_window() -> Self {
        let batch = SHAPE.batch as usize;
        let mut steps = vec![(0..1, batch, true); (SLIDING_WINDOW as usize).div_ceil(batch)];
        steps.extend(Self::varied().0);
        Self(steps)
    }

    /// The bits of every logit. `between` runs after each step.
    pub fn run<S: Steps>(&self, model: &mut S, mut between: impl FnMut(&S)) -> Vec<u32> {
        let (mut random, mut lengths, mut logits) = (
            SmallRng::seed_from_u64(7),
            [0; SHAPE.parallel as usize],
            Vec::new(),
        );
        for (sequences, tokens, wanted) in self.0.iter().cloned() {
            let (mut batch, mut outputs) = (Batch::default(), Vec::new());
            for (sequence, left) in
                sequences.flat_map(|sequence| (0..tokens).rev().map(move |left| (sequence, left)))
            {
                let (token, length): (Token, _) =
                    (random.random_range(0..256), &mut lengths[sequence as usize]);
                let index = batch.push(token, sequence, *length, wanted && left == 0);
                outputs.extend((wanted && left == 0).then_some(index));
                *length += 1;
            }
            let context = model.run(batch, kind_of(tokens));
            logits.extend(
                outputs
                    .into_iter()
                    .flat_map(|index| context.logits(index).unwrap())
                    .map(|logit| logit.to_bits()),
            );
            between(model);
        }
        assert!(!logits.is_empty() && logits.iter().all(|&bits| f32::from_bits(bits).is_finite()));
        logits
    }

    /// On the engine alone, with none of berth's devices.
    pub fn run_plain(&self, path: &Path) -> Vec<u32> {
        self.run_plain_with(path, CacheType::F16)
    }

    pub fn run_plain_with(&self, path: &Path, cache: CacheType) -> Vec<u32> {
        let model = Model::load(path, &ModelOptions::default(), &mut |_| {}).unwrap();
        let options = ContextOptions {
            context: SHAPE.context,
            sequences: SHAPE.parallel,
            batch: SHAPE.batch,
            cache,
            outputs: SHAPE.parallel,
            threads: THREADS,
            step: SHAPE.batch,
        };
        self.run(&mut Context::new(&model, &options).unwrap(), |_| {})
    }
}

/// On ggml's kernels, which the plain engine has too.
pub fn load(path: &Path, placement: &Placement) -> Load {
    Load {
        spec: ModelSpec {
            parts: ModelParts { main: path.into() },
            settings: ContextSettings::default(),
            kernels: HostKernels::Ggml,
            threads: Some(THREADS),
        },
        placement: placement.clone(),
        heat_dir: None,
        live: LiveSettings {
            lease: 16 * MIB,
            register: true,
            frozen: false,
        },
    }
}

/// A prefill streams every expert that it can.
pub fn start(load: &Load) -> LoadedModel {
    let (_, pin_inbox) = PinControl::new(load.live, drop);
    let model = LoadedModel::load(load, pin_inbox, &mut |_| {}).unwrap();
    model.executor().set_streaming(Streaming::Always);
    model
}

/// The experts that prefills have passed through a device since the traffic was last taken.
pub fn streamed(model: &LoadedModel) -> u64 {
    let layers = model.executor().take_traffic();
    layers.iter().map(|layer| layer.streamed).sum()
}

/// berth's model, or the plain engine's context.
pub trait Steps {
    fn run(&mut self, batch: Batch, kind: StepKind) -> &Context;
}

impl Steps for LoadedModel {
    fn run(&mut self, batch: Batch, kind: StepKind) -> &Context {
        self.step(batch, kind, Output::Logits).unwrap();
        self.context()
    }
}

impl Steps for Context {
    fn run(&mut self, batch: Batch, _: StepKind) -> &Context {
        self.step(batch).unwrap();
        self
    }
}

/// For a step with this many tokens of each sequence.
pub fn kind_of(tokens: usize) -> StepKind {
    match tokens {
        1 => StepKind::Decode,
        _ => StepKind::Prefill,
    }
}

#[track_caller]
pub fn assert_identical(got: &[u32], plain: &[u32], case: &dyn std::fmt::Debug) {
    assert_eq!(got.len(), plain.len());
    if let Some(index) = got.iter().zip(plain).position(|(a, b)| a != b) {
        let [got, plain] = [got[index], plain[index]].map(f32::from_bits);
        panic!("logit {index} is {got} and the plain engine's is {plain}, under {case:#?}");
    }
}

/// The error of each token's logits, relative to their size, in rising order.
pub fn errors(got: &[u32], reference: &[u32], vocabulary: usize) -> Vec<f32> {
    let token = |(got, reference): (&[u32], &[u32])| {
        let pairs = || {
            got.iter()
                .zip(reference)
                .map(|(&a, &b)| (f32::from_bits(a), f32::from_bits(b)))
        };
        (pairs().map(|(a, b)| (a - b).powi(2)).sum::<f32>()
            / pairs().map(|(_, b)| b * b).sum::<f32>())
        .sqrt()
    };
    let mut errors: Vec<f32> = got
        .chunks(vocabulary)
        .zip(reference.chunks(vocabulary))
        .map(token)
        .collect();
    errors.sort_by(f32::total_cmp);
    errors
}

pub fn chat_prompt(template: &Template, question: &str) -> String {
    let conversation = Conversation {
        // A system message keeps today's date out of the prompt.
        messages: vec![
            json!({ "role": "system", "content": "Be helpful." }),
            json!({ "role": "user", "content": question }),
        ],
        ..Conversation::default()
    };
    template.render(&conversation).unwrap().prompt
}
