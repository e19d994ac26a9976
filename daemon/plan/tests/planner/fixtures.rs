//! Small machines and models, with sizes in MiB.

use berth_api::Place;
use berth_plan::{
    Compute, ContextLength, ContextSettings, Device, DeviceAddress, DeviceKind, Experts, Host,
    KvType, LARGE_BATCH, Layer, Machine, Margins, Matrix, OwnKernels, PlanInput, Planned, Policy,
    Refusal, Sample, Shortfall, Survey, Weight,
};

pub const MIB: u64 = 1 << 20;
pub const CONTEXT: u32 = 8192;
pub const EXPERTS: u32 = 16;

#[derive(Clone, Debug)]
pub struct Case {
    pub machine: Machine,
    pub policy: Policy,
    pub settings: ContextSettings,
    pub survey: Survey,
}

impl Case {
    /// Discrete cards named `a`, `b` and so on, beside a large host.
    pub fn new(survey: Survey, budgets: &[u64]) -> Self {
        let devices = ('a'..).zip(budgets).map(|(name, budget)| Device {
            name: name.to_string(),
            address: DeviceAddress::Local {
                name: format!("GPU{name}"),
                pci: None,
            },
            kind: DeviceKind::Discrete,
            unified: false,
            memory: budget * MIB,
            budget: budget * MIB,
            dedicated: 0,
        });
        Self {
            machine: Machine {
                host: Host {
                    budget: 65536 * MIB,
                    pin_cap: 16384 * MIB,
                },
                devices: devices.collect(),
            },
            policy: Policy::default(),
            settings: ContextSettings {
                context: ContextLength::Tokens(CONTEXT),
                ..ContextSettings::default()
            },
            survey,
        }
    }

    pub fn integrate(&mut self, device: usize) {
        let device = &mut self.machine.devices[device];
        (device.kind, device.unified) = (DeviceKind::Integrated, true);
    }

    pub fn plan_with(&self, margins: &Margins) -> Result<Planned, Refusal> {
        let request = PlanInput {
            model: "qwen",
            policy_name: Some("split"),
            machine: &self.machine,
            policy: &self.policy,
            settings: self.settings,
            survey: &self.survey,
        };
        berth_plan::plan(&request, margins)
    }

    pub fn plan(&self) -> Result<Planned, Refusal> {
        self.plan_with(&Margins::default())
    }

    #[track_caller]
    pub fn shortfall(&self) -> Shortfall {
        match self.plan() {
            Err(Refusal::DoesNotFit(shortfall)) => *shortfall,
            other => panic!("expected a shortfall, got {other:?}"),
        }
    }
}

pub fn pool(names: &[&str]) -> Option<Vec<String>> {
    Some(names.iter().map(|name| name.to_string()).collect())
}

pub fn names(planned: &Planned) -> Vec<&str> {
    let devices = planned.plan.devices.iter();
    devices.map(|place| place.name.as_str()).collect()
}

pub fn places(planned: &Planned) -> impl Iterator<Item = &Place> {
    [&planned.plan.host]
        .into_iter()
        .chain(&planned.plan.devices)
}

#[track_caller]
pub fn assert_notes(planned: &Planned, part: &str) {
    let notes = &planned.plan.notes;
    assert!(notes.iter().any(|note| note.contains(part)), "{notes:#?}");
}

/// One layer's matrices, state at [`CONTEXT`], and experts.
#[derive(Clone, Debug)]
pub struct Sketch {
    pub matrices: Vec<u64>,
    pub state: u64,
    pub experts: u64,
}

/// Layers of one matrix and 20 MiB of state each.
pub fn alike(count: usize, weights: u64, experts: u64) -> Survey {
    let layer = Sketch {
        matrices: vec![weights],
        state: 20,
        experts,
    };
    survey(&vec![layer; count])
}

/// The output weighs 10 MiB, as does the input, and a device's compute buffer is 30 MiB. Every
/// matrix is of a type that berth covers and ggml repacks.
pub fn survey(sketches: &[Sketch]) -> Survey {
    let weight = |name, mib| Weight {
        name,
        bytes: mib * MIB,
        movable: true,
    };
    let matrix = |name, bytes, routed| Matrix {
        name,
        kind: "Q4_K".into(),
        bytes,
        routed,
        tied: false,
        covered: true,
        repackable: true,
    };
    let dense = |weights: Vec<Weight>| Layer {
        matrices: (weights
            .iter()
            .map(|it| matrix(it.name.clone(), it.bytes, false)))
        .collect(),
        weights,
        experts: None,
    };
    let layers = sketches.iter().enumerate().map(|(index, sketch)| {
        let weights = (sketch.matrices.iter().enumerate())
            .map(|(n, &mib)| weight(format!("blk.{index}.m{n}.weight"), mib));
        let (mut layer, bytes) = (dense(weights.collect()), sketch.experts * MIB);
        if bytes > 0 {
            layer.experts = Some(Experts {
                count: EXPERTS,
                bytes,
                layout: sketch.experts as u32,
                width: 256,
                inner_width: 128,
            });
            let half = |role| {
                matrix(
                    format!("blk.{index}.ffn_{role}_exps.weight"),
                    bytes / 2,
                    true,
                )
            };
            layer.matrices.extend(["up", "down"].map(half));
        }
        layer
    });
    let output = dense(vec![weight("output.weight".into(), 10)]);
    let types = [(KvType::F16, 64), (KvType::Q8_0, 34), (KvType::Q4_0, 18)];
    let samples = types.into_iter().flat_map(|(kv, block)| {
        [512, CONTEXT].map(|context| Sample {
            context,
            kv,
            state: (sketches.iter().map(|sketch| sketch.state).chain([0]))
                .map(|mib| mib * MIB * block / 64 * u64::from(context) / u64::from(CONTEXT))
                .collect(),
            compute: Compute {
                layers: 30 * MIB,
                output: 5 * MIB,
                experts: 8 * MIB,
                inputs: 2 * MIB,
            },
            batch: 512,
        })
    });
    Survey {
        trained_context: 8 * CONTEXT,
        layers: layers.chain([output]).collect(),
        input: 10 * MIB,
        logits: MIB,
        experts_used: 2,
        kernels: OwnKernels::For("AVX2".into()),
        samples: samples.collect(),
        ..Survey::default()
    }
}

/// With samples of the large batch too, at which a device's compute buffer takes this much more.
pub fn with_large_batch(mut survey: Survey, mib: u64) -> Survey {
    let large = survey.samples.clone().into_iter().map(|mut sample| {
        (sample.batch, sample.compute.layers) = (LARGE_BATCH, sample.compute.layers + mib * MIB);
        sample
    });
    survey.samples.extend(large);
    survey
}
