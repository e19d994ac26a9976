//! berth against the peer on the processor alone, in alternating rounds.

mod report;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use berth_api::size_text;
use berth_tests::{GRANITE, MIB, SMOLLM2, real_model};
use clap::{Args, ValueEnum, value_parser};

use crate::client::Client;
use crate::model::{Model, QWEN_LAYERS, qwen_shape};
use crate::server::{Berth, ON_THE_HOST, Peer, Server};
use crate::{Result, attempt, machine};

/// What a server needs beside its weights, generously.
const HEADROOM: u64 = 2 << 30;

#[derive(Args)]
pub struct Options {
    /// granite, smollm2, qwen (generated: 17 GiB), or the path of a GGUF file
    #[arg(long, value_delimiter = ',', default_value = "granite,smollm2")]
    models: Vec<String>,
    /// [default: all, but for smollm2 decode alone]
    #[arg(long, value_delimiter = ',')]
    measures: Vec<Measure>,
    /// The peer's settings to try [default: all]
    #[arg(long, value_delimiter = ',')]
    settings: Vec<Setting>,
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..))]
    rounds: u64,
    /// Of each server
    #[arg(long, default_value_t = machine::cores(), value_parser = value_parser!(u32).range(1..))]
    threads: u32,
    /// How many tokens decode is timed over
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..=960))]
    tokens: u16,
    /// Of the generated model
    #[arg(long, default_value_t = QWEN_LAYERS, value_parser = value_parser!(u32).range(1..))]
    layers: u32,
    /// Where the generated model is kept
    #[arg(long, default_value = "target/bench")]
    folder: PathBuf,
    /// The peer's llama-server
    #[arg(long, required_unless_present = "no_peer")]
    peer: Option<PathBuf>,
    /// Measures berth alone
    #[arg(long)]
    no_peer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Measure {
    Decode,
    Prefill,
    Clients,
    Prefix,
    Load,
    Memory,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Setting {
    Flash,
    NoFlash,
    Unified,
    NoMmap,
    NoRepack,
}

impl Setting {
    fn arguments(self) -> &'static str {
        match self {
            Self::Flash => "--flash-attn on",
            Self::NoFlash => "--flash-attn off",
            Self::Unified => "--flash-attn on --kv-unified",
            Self::NoMmap => "--flash-attn on --load-mode none",
            Self::NoRepack => "--flash-attn on --no-repack",
        }
    }
}

/// berth, or the peer with one setting.
struct Contender {
    setting: Option<Setting>,
    /// A value from each round.
    figures: BTreeMap<Measure, Vec<f64>>,
    /// Why it has no figures.
    failure: Option<String>,
}

impl Contender {
    fn new(setting: Option<Setting>) -> Self {
        Self {
            setting,
            figures: BTreeMap::new(),
            failure: None,
        }
    }

    fn name(&self) -> String {
        let value = self.setting.and_then(|setting| setting.to_possible_value());
        value.map_or("berth".into(), |value| value.get_name().into())
    }
}

fn chosen_or_all<T: ValueEnum + PartialEq>(chosen: &[T]) -> Vec<T> {
    let is_chosen = |value: &&T| chosen.is_empty() || chosen.contains(value);
    T::value_variants()
        .iter()
        .filter(is_chosen)
        .cloned()
        .collect()
}

pub fn run(options: &Options) -> Result<()> {
    let open = |name: &String| match name.as_str() {
        "granite" => Model::open(&real_model(GRANITE, "Q4_K_M")),
        "smollm2" => Model::open(&real_model(SMOLLM2, "Q8_0")),
        "qwen" => Model::generate(&qwen_shape(options.layers), &options.folder),
        path => Model::open(path.as_ref()).map_err(|error| {
            format!("{error}\nA model is granite, smollm2, qwen or a GGUF file.").into()
        }),
    };
    let models = options
        .models
        .iter()
        .map(open)
        .collect::<Result<Vec<_>>>()?;
    println!(
        "{}, {} threads, load average {}. Rounds: {}; medians ± half the range.",
        machine::processor(),
        options.threads,
        machine::load_average(),
        options.rounds
    );
    for (name, model) in options.models.iter().zip(&models) {
        let measures = if name == "smollm2" && options.measures.is_empty() {
            vec![Measure::Decode]
        } else {
            chosen_or_all(&options.measures)
        };
        compare(options, name, model, &measures)?;
    }
    Ok(())
}

fn compare(options: &Options, name: &str, model: &Model, measures: &[Measure]) -> Result<()> {
    let mut contenders = vec![Contender::new(None)];
    if !options.no_peer {
        let settings = chosen_or_all(&options.settings).into_iter();
        contenders.extend(settings.map(|setting| Contender {
            failure: lack_of_memory(model, setting),
            ..Contender::new(Some(setting))
        }));
    }
    let mut bandwidth = Vec::new();
    for round in 0..options.rounds {
        if measures.contains(&Measure::Decode) {
            bandwidth.push(machine::read_bandwidth(options.threads));
        }
        let running = contenders.iter_mut().filter(|each| each.failure.is_none());
        let mut order: Vec<_> = running.collect();
        if round % 2 == 1 {
            order.reverse();
        }
        for contender in order {
            match attempt(|| take_turn(options, model, measures, contender.setting, round)) {
                Ok(figures) => {
                    let figures: Vec<_> = measures.iter().copied().zip(figures).collect();
                    report::progress(name, round, contender, &figures);
                    for (measure, figure) in figures {
                        contender.figures.entry(measure).or_default().push(figure);
                    }
                }
                Err(error) if contender.setting.is_none() => return Err(error),
                Err(error) => contender.failure = Some(error.to_string()),
            }
        }
    }
    report::print(name, model, &contenders, &bandwidth);
    if !options.no_peer && contenders[1..].iter().all(|peer| peer.failure.is_some()) {
        return Err("the peer ran with none of its settings".into());
    }
    Ok(())
}

/// The pages of a mapped file give way to a copy of the weights, but the copy has to fit.
fn lack_of_memory(model: &Model, setting: Setting) -> Option<String> {
    let (needed, available) = (model.bytes + HEADROOM, machine::available_memory());
    (setting != Setting::NoRepack && needed > available).then(|| {
        let (needed, available) = (size_text(needed), size_text(available));
        format!("with its copy of the weights it may need {needed}, and {available} is free")
    })
}

/// One server's life, with a figure for each measure.
fn take_turn(
    options: &Options,
    model: &Model,
    measures: &[Measure],
    setting: Option<Setting>,
    round: u64,
) -> Result<Vec<f64>> {
    model.read_into_page_cache()?;
    let start = Instant::now();
    let mut server: Box<dyn Server> = match setting.zip(options.peer.as_ref()) {
        Some((setting, program)) => {
            let arguments = format!("--device none {}", setting.arguments());
            Box::new(Peer::start(program, model, options.threads, &arguments)?)
        }
        None => Box::new(Berth::start(model, options.threads, ON_THE_HOST)),
    };
    let socket = server.socket();
    let client = Client {
        socket,
        model,
        round,
    };
    client.first_answer();
    let load = start.elapsed().as_secs_f64();
    client.warm_up(8);
    let figure = |measure: &Measure| match measure {
        Measure::Decode => client.decode(options.tokens.into()),
        Measure::Prefill => client.prefill(),
        Measure::Clients => client.clients_at_once(),
        Measure::Prefix => 1e3 * client.repeated_prefix(),
        Measure::Load => 1e3 * load,
        Measure::Memory => server.peak_memory() as f64 / MIB as f64,
    };
    let figures = measures.iter().map(figure).collect();
    server.stop();
    Ok(figures)
}
