//! The steps of the GPU bundle that need no compiler.

mod check;
mod speed;

use std::path::PathBuf;

use berth_api::{ModelStatus, size_text};
use berth_test_models::{Family, Spec, TensorType};
use berth_tests::Lent;
use clap::{Args, ValueEnum, value_parser};

use crate::model::Model;
use crate::server::{Berth, MODEL_NAME};
use crate::shapes::{QWEN_LAYERS, hybrid_shape, qwen_shape};
use crate::{Result, machine};

const HYBRID_LAYERS: u32 = 40;
const SMALL_LAYERS: u32 = 16;
const SMALL_VOCABULARY: u32 = 8192;
/// As much as berth allows, which is meant to be every expert.
const PIN_ALL: &str = "80%";

#[derive(Args)]
pub struct Options {
    step: Step,
    /// Where the generated models are kept
    #[arg(long)]
    folder: PathBuf,
    /// Lends the processor in place of a card, and uses a small model
    #[arg(long)]
    lent: bool,
    /// The peer's llama-server. With --lent, its ggml-rpc-server must lie beside it
    #[arg(long, required_if_eq("step", "peer-speed"))]
    peer: Option<PathBuf>,
    /// Takes Qwen3.5-35B-A3B's shape in place of Qwen3-30B-A3B's
    #[arg(long, conflicts_with = "lent")]
    hybrid: bool,
    /// Times only the cases whose labels contain one of these
    #[arg(long, value_delimiter = '|')]
    cases: Vec<String>,
    /// Of the model, a multiple of 4; each takes 365 MiB [default: 48, or the hybrid's 40]
    #[arg(long, value_parser = layers)]
    layers: Option<u32>,
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..))]
    rounds: u64,
    /// [default: berth's own choice, and for the peer one for each core]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    threads: Option<u32>,
}

fn layers(text: &str) -> std::result::Result<u32, &'static str> {
    let fits = |layers: &u32| *layers > 0 && layers.is_multiple_of(4);
    let layers = text.parse().ok().filter(fits);
    layers.ok_or("give a multiple of 4, so that whole layers can hold a quarter of the experts")
}

#[derive(Clone, Copy, ValueEnum)]
enum Step {
    /// Generates the models
    Model,
    /// Fails unless the device's log-probabilities agree with the processor's
    Check,
    /// berth's speed
    Speed,
    /// The peer's speed, with as many bytes of experts on the device
    PeerSpeed,
}

pub fn run(options: &Options) -> Result<()> {
    let (shape, layers): (fn(u32) -> Spec, _) = if options.lent {
        (small_shape, SMALL_LAYERS)
    } else if options.hybrid {
        (hybrid_shape, HYBRID_LAYERS)
    } else {
        (qwen_shape, QWEN_LAYERS)
    };
    let shallow = Model::generate(&shallow(shape), &options.folder)?;
    let model = Model::generate(&shape(options.layers.unwrap_or(layers)), &options.folder)?;
    match options.step {
        Step::Model => {
            let device = (options.card("name,memory.total,driver_version"))
                .unwrap_or_else(|| "no card".into());
            println!(
                "{device}; {}, {} threads",
                machine::processor(),
                options.threads()
            );
            let (bytes, experts) = (size_text(model.bytes), size_text(model.expert_bytes));
            println!(
                "{} layers, {bytes}, of which experts {experts}",
                model.layers
            );
            Ok(())
        }
        Step::Check => check::run(options, &[shallow, model]),
        Step::Speed => speed::of_berth(options, &model),
        Step::PeerSpeed => speed::of_peer(options, &model),
    }
}

fn small_shape(layers: u32) -> Spec {
    Spec {
        width: 256,
        heads: 4,
        kv_heads: 2,
        head_size: 64,
        ffn: 256,
        vocabulary: SMALL_VOCABULARY,
        ..qwen_shape(layers)
    }
}

/// The fewest layers that have every kind. Only the experts are quantised, so that rounding hides little of a fault.
fn shallow(shape: fn(u32) -> Spec) -> Spec {
    Spec {
        weights: TensorType::F16,
        expert_weights: Some(TensorType::Q4_K.into()),
        vocabulary: SMALL_VOCABULARY,
        ..shape(if shape(1).family == Family::Qwen35 {
            4
        } else {
            2
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Experts {
    AllOnDevice,
    /// All but a sixteenth.
    NearlyAll,
    QuarterHot,
}

impl Experts {
    /// What the device holds of them.
    fn mib(self, model: &Model) -> u64 {
        let sixteenths = match self {
            Self::AllOnDevice => 16,
            Self::NearlyAll => 15,
            Self::QuarterHot => 4,
        };
        (model.expert_bytes / 16 * sixteenths) >> 20
    }
}

/// berth with its dense layers on the device.
struct OnDevice {
    berth: Berth,
    _lender: Option<Lent>,
}

impl Options {
    fn threads(&self) -> u32 {
        self.threads.unwrap_or_else(berth_worker::cores)
    }

    fn card(&self, fields: &str) -> Option<String> {
        (!self.lent).then(|| machine::card(fields))?
    }

    fn start_berth(&self, model: &Model, experts: Experts, pin_cap: &str) -> Result<OnDevice> {
        let lender = self.lent.then(Lent::start);
        let id = lender.as_ref().map_or("cuda:0".into(), Lent::id);
        let limit = match experts {
            Experts::AllOnDevice => String::new(),
            _ => format!(", hot_budget = \"{}MiB\"", experts.mib(model)),
        };
        // The planner chooses a large one only for a local GPU.
        let batch = self
            .lent
            .then(|| format!("\nmodels.{MODEL_NAME}.batch = 2048"));
        let config = format!(
            "host.pin_cap = \"{pin_cap}\"\ndevices.gpu.id = \"{id}\"\n\
             policies.bench = {{ dense = [\"gpu\"], hot = [\"gpu\"]{limit} }}{}",
            batch.unwrap_or_default()
        );
        let berth = Berth::start(model, self.threads, &config);
        placed_as_asked(&berth.status(), model, experts)?;
        Ok(OnDevice {
            berth,
            _lender: lender,
        })
    }
}

/// On a card that is too small, berth makes do with a smaller cache, which is not the case asked for.
fn placed_as_asked(status: &ModelStatus, model: &Model, experts: Experts) -> Result<()> {
    let hot = status.plan.as_ref().expect("a plan").devices[0].hot;
    let wanted = experts.mib(model) << 20;
    if hot < wanted / 10 * 9 || status.cache.is_some() == (experts == Experts::AllOnDevice) {
        let (hot, wanted) = (size_text(hot), size_text(wanted));
        let advice = "Ask for fewer --layers";
        return Err(format!("the device holds {hot} of experts, not {wanted}. {advice}").into());
    }
    Ok(())
}
