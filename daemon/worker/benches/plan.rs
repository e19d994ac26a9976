//! Times the survey and the plan of real models' shapes, and the plan of ten times their layers.

use std::hint::black_box;
use std::time::{Duration, Instant};

use berth_plan::{
    ContextLength, ContextSettings, Device, DeviceAddress, DeviceKind, Host, Machine, Margins,
    PlanInput, Policy, Survey,
};
use berth_protocol::{HostKernels, ModelParts, ModelSpec};
use berth_test_models::{SHAPES, hollow};
use berth_worker::survey::survey;

const GIB: u64 = 1 << 30;
const SCALE: usize = 10;

fn main() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    println!("shape               context   survey     plan   at 10x  ratio");
    for name in SHAPES {
        let path = hollow(name, &folder);
        for (label, context) in [
            ("32768", ContextLength::Tokens(32768)),
            ("max", ContextLength::Max),
        ] {
            let settings = ContextSettings {
                context,
                ..ContextSettings::default()
            };
            let spec = ModelSpec {
                parts: ModelParts { main: path.clone() },
                settings,
                kernels: HostKernels::Berth,
                threads: None,
            };
            let take = || survey(&spec).expect("a survey");
            let (surveyed, surveying) = (take(), median(3, take));
            let once = planning(&surveyed, settings, 1);
            let scaled = planning(&deeper(&surveyed), settings, SCALE as u64);
            let ratio = scaled.div_duration_f64(once);
            println!("{name:20}{label:>7}{surveying:>9.0?}{once:>9.0?}{scaled:>9.0?}{ratio:>7.1}");
        }
    }
}

fn median<T>(runs: usize, mut work: impl FnMut() -> T) -> Duration {
    let mut times: Vec<Duration> = (0..runs)
        .map(|_| {
            let start = Instant::now();
            black_box(work());
            start.elapsed()
        })
        .collect();
    times.sort_unstable();
    times[runs / 2]
}

/// On cards of 8, 12 and 16 GiB and a host with 64 GiB, all times `scale`.
fn planning(survey: &Survey, settings: ContextSettings, scale: u64) -> Duration {
    let card = |gib: u64| Device {
        name: format!("card{gib}"),
        address: DeviceAddress::Local {
            name: format!("CUDA{gib}"),
            pci: None,
        },
        kind: DeviceKind::Discrete,
        unified: false,
        memory: gib * GIB * scale,
        budget: gib * GIB * scale,
        dedicated: 0,
    };
    let machine = Machine {
        host: Host {
            budget: 64 * GIB * scale,
            pin_cap: 16 * GIB * scale,
        },
        devices: [8, 12, 16].map(card).into(),
    };
    let input = PlanInput {
        model: "model",
        policy_name: None,
        machine: &machine,
        policy: &Policy::default(),
        settings,
        survey,
    };
    median(101, || {
        berth_plan::plan(&input, &Margins::default()).expect("a plan")
    })
}

/// The same model with its layers repeated, before one output.
fn deeper(survey: &Survey) -> Survey {
    fn repeat<T: Clone>(row: &mut Vec<T>) {
        let output = row.pop();
        *row = vec![std::mem::take(row); SCALE].concat();
        row.extend(output);
    }
    let mut deeper = survey.clone();
    repeat(&mut deeper.layers);
    for sample in &mut deeper.samples {
        repeat(&mut sample.state);
    }
    deeper
}
