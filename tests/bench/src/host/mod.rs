//! berth against the peer on the processor alone, in alternating rounds.

mod cases;
mod report;
mod subject;
mod targets;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use berth_api::size_text;
use berth_tests::MIB;
use clap::{Args, ValueEnum, value_parser};

use self::cases::Case;
use self::subject::Subject;
use self::targets::Outcome;
use crate::client::{Client, tokens_at_depth};
use crate::model::Model;
use crate::server::{Berth, ON_THE_HOST, Peer, Server};
use crate::table::median;
use crate::{Result, attempt, machine};

/// What a server needs beside its weights, generously.
const HEADROOM: u64 = 2 << 30;
/// A setting that is this many times worse than another in every measure runs no further round.
/// Rounds differ by far less.
const OUTCLASSED: f64 = 1.4;
/// The peer gives a prompt the slot with its prefix only if that is a tenth of it.
const LEAST_DEPTH: usize = 128;

#[derive(Args)]
pub struct Options {
    /// granite, or the generated granite-like, qwen (17 GiB) or hybrid (6 GiB), each with any
    /// types, as in granite:Q4_0 or granite:IQ3_S/IQ4_XS; smollm2; or the path of a GGUF file
    /// [default: one for each target]
    #[arg(long, value_delimiter = ',')]
    models: Vec<Subject>,
    /// Measures prefill and decode after this many tokens of context
    #[arg(long, value_delimiter = ',', value_parser = depth)]
    depth: Vec<usize>,
    /// [default: all for granite:Q4_K_M and a file, decode for smollm2, else decode and prefill]
    #[arg(long, value_delimiter = ',')]
    measures: Vec<Measure>,
    /// The peer's settings to try [default: all]
    #[arg(long, value_delimiter = ',')]
    settings: Vec<Setting>,
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..))]
    rounds: u64,
    /// Of each server
    #[arg(long, default_value_t = berth_worker::cores(), value_parser = value_parser!(u32).range(1..))]
    threads: u32,
    /// How many tokens decode is timed over
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..=960))]
    tokens: u16,
    /// Of a generated model [default: 24 for granite-like, 48 for qwen, 12 for hybrid]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    layers: Option<u32>,
    /// Where generated models are kept
    #[arg(long, default_value = "target/bench")]
    folder: PathBuf,
    /// The peer's llama-server
    #[arg(long, required_unless_present = "no_peer")]
    peer: Option<PathBuf>,
    /// Measures berth alone
    #[arg(long)]
    no_peer: bool,
}

fn depth(text: &str) -> std::result::Result<usize, String> {
    match text.parse::<u32>().map_err(|error| error.to_string())? as usize {
        1..LEAST_DEPTH => Err(format!("a depth is 0, or {LEAST_DEPTH} or more")),
        depth => Ok(depth),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Measure {
    Decode,
    Prefill,
    Clients,
    Prefix,
    Load,
    Memory,
}

impl Measure {
    /// Those that can be taken at a depth.
    const SPEEDS: [Self; 2] = [Self::Decode, Self::Prefill];
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Setting {
    Flash,
    NoFlash,
    Unified,
    NoMmap,
    NoRepack,
    /// No flash attention and no repacking
    Neither,
}

impl Setting {
    fn arguments(self) -> &'static str {
        match self {
            Self::Flash => "--flash-attn on",
            Self::NoFlash => "--flash-attn off",
            Self::Unified => "--flash-attn on --kv-unified",
            Self::NoMmap => "--flash-attn on --load-mode none",
            Self::NoRepack => "--flash-attn on --no-repack",
            Self::Neither => "--flash-attn off --no-repack",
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
    is_outclassed: bool,
}

impl Contender {
    fn new(setting: Option<Setting>) -> Self {
        Self {
            setting,
            figures: BTreeMap::new(),
            failure: None,
            is_outclassed: false,
        }
    }

    fn name(&self) -> String {
        self.setting.as_ref().map_or("berth".into(), name_of)
    }

    fn median(&self, measure: Measure) -> f64 {
        median(&self.figures[&measure])
    }

    /// More is better.
    fn merit(&self, measure: Measure) -> f64 {
        match measure {
            Measure::Decode | Measure::Prefill | Measure::Clients => self.median(measure),
            Measure::Prefix | Measure::Load | Measure::Memory => 1.0 / self.median(measure),
        }
    }
}

/// The best of the peer's settings.
fn best(peers: &[Contender], measure: Measure) -> Option<&Contender> {
    let measured = peers.iter().filter(|peer| peer.failure.is_none());
    measured.max_by(|a, b| a.merit(measure).total_cmp(&b.merit(measure)))
}

fn mark_outclassed(peers: &mut [Contender], measures: &[Measure]) {
    for index in 0..peers.len() {
        let peer = &peers[index];
        let is_far_behind = |&measure: &Measure| {
            best(peers, measure)
                .is_some_and(|best| best.merit(measure) > OUTCLASSED * peer.merit(measure))
        };
        let is_outclassed = peer.failure.is_none() && measures.iter().all(is_far_behind);
        peers[index].is_outclassed = is_outclassed;
    }
}

fn name_of(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is hidden");
    value.get_name().into()
}

pub fn run(options: &Options) -> Result<()> {
    let cases = cases::choose(&options.models, &options.depth, &options.measures);
    if cases.is_empty() {
        return Err("at a depth, only decode and prefill are measured".into());
    }
    let open = |case: &Case| {
        let model = case.subject.open(options.layers, &options.folder)?;
        Ok(match case.depth {
            0 => model,
            depth => model.with_room_for(tokens_at_depth(depth, options.tokens.into())),
        })
    };
    let models = cases.iter().map(open).collect::<Result<Vec<_>>>()?;
    println!(
        "{}, {} threads, load average {}. Rounds: {}; medians ± half the range.",
        machine::processor(),
        options.threads,
        machine::load_average(),
        options.rounds
    );
    let (mut outcomes, mut failures) = (Vec::new(), Vec::new());
    for (case, model) in cases.iter().zip(&models) {
        match compare(options, case, model) {
            Ok(found) => outcomes.extend(found.into_iter().map(|outcome| (case, outcome))),
            Err(error) => failures.push(format!("{case}: {error}")),
        }
    }
    targets::print(&outcomes);
    match failures.is_empty() {
        true => Ok(()),
        false => Err(failures.join("\n").into()),
    }
}

fn contenders(options: &Options, model: &Model) -> Vec<Contender> {
    let chosen = &options.settings;
    let settings = (Setting::value_variants().iter())
        .filter(|setting| !options.no_peer && (chosen.is_empty() || chosen.contains(setting)));
    let peers = settings.map(|&setting| Contender {
        failure: lack_of_memory(model, setting),
        ..Contender::new(Some(setting))
    });
    [Contender::new(None)].into_iter().chain(peers).collect()
}

fn compare(options: &Options, case: &Case, model: &Model) -> Result<Vec<Outcome>> {
    let (mut contenders, mut bandwidth) = (contenders(options, model), Vec::new());
    for round in 0..options.rounds {
        // At a depth, the weights are not all that a token reads.
        if case.depth == 0 && case.measures.contains(&Measure::Decode) {
            bandwidth.push(machine::read_bandwidth(options.threads));
        }
        let running = contenders.iter_mut();
        let mut order: Vec<_> = running
            .filter(|each| each.failure.is_none() && !each.is_outclassed)
            .collect();
        if round % 2 == 1 {
            order.reverse();
        }
        for contender in order {
            match attempt(|| take_turn(options, case, model, contender.setting, round)) {
                Ok(figures) => {
                    let figures: Vec<_> = case.measures.iter().copied().zip(figures).collect();
                    report::progress(case, round, contender, &figures);
                    for (measure, figure) in figures {
                        contender.figures.entry(measure).or_default().push(figure);
                    }
                }
                Err(error) if contender.setting.is_none() => return Err(error),
                Err(error) => contender.failure = Some(error.to_string()),
            }
        }
        mark_outclassed(&mut contenders[1..], &case.measures);
    }
    report::print(case, model, &contenders, &bandwidth);
    let (berth, peers) = (&contenders[0], &contenders[1..]);
    if !options.no_peer && peers.iter().all(|peer| peer.failure.is_some()) {
        return Err("the peer ran with none of its settings".into());
    }
    let outcome = |&measure: &Measure| {
        best(peers, measure).map(|peer| Outcome {
            measure,
            berth: berth.median(measure),
            peer: peer.median(measure),
            setting: peer.name(),
            share: report::bandwidth_share(berth, model, &bandwidth),
        })
    };
    Ok(case.measures.iter().filter_map(outcome).collect())
}

/// The pages of a mapped file give way to a copy of the weights, but the copy has to fit.
fn lack_of_memory(model: &Model, setting: Setting) -> Option<String> {
    let (needed, available) = (model.bytes + HEADROOM, machine::available_memory());
    let copies = !matches!(setting, Setting::NoRepack | Setting::Neither);
    (copies && needed > available).then(|| {
        let (needed, available) = (size_text(needed), size_text(available));
        format!("with its copy of the weights it may need {needed}, and {available} is free")
    })
}

/// One server's life, with a figure for each measure.
fn take_turn(
    options: &Options,
    case: &Case,
    model: &Model,
    setting: Option<Setting>,
    round: u64,
) -> Result<Vec<f64>> {
    model.read_into_page_cache()?;
    let start = Instant::now();
    let mut server: Box<dyn Server> = match setting.zip(options.peer.as_ref()) {
        Some((setting, program)) => {
            let mut arguments = format!("--device none {}", setting.arguments());
            // Copying a hybrid's state costs the peer time, and only a changed ending gains by it.
            if !case.measures.contains(&Measure::Prefix) {
                arguments += " --ctx-checkpoints 0";
            }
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
    let tokens = options.tokens.into();
    let deep = (case.depth > 0).then(|| client.at_depth(case.depth, tokens));
    let (deep_prefill, deep_decode) = deep.transpose()?.unzip();
    let figure = |measure: &Measure| match measure {
        Measure::Decode => deep_decode.unwrap_or_else(|| client.decode(tokens)),
        Measure::Prefill => deep_prefill.unwrap_or_else(|| client.prefill()),
        Measure::Clients => client.clients_at_once(),
        Measure::Prefix => 1e3 * client.repeated_prefix(),
        Measure::Load => 1e3 * load,
        Measure::Memory => server.peak_memory() as f64 / MIB as f64,
    };
    let figures = case.measures.iter().map(figure).collect();
    server.stop();
    Ok(figures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_setting_that_is_far_behind_in_every_measure_is_outclassed() {
        let measures = [Measure::Decode, Measure::Load];
        let figures = [[50.0, 900.0], [40.0, 2000.0], [20.0, 500.0], [30.0, 800.0]];
        let mut peers = figures.map(|figures| Contender {
            figures: measures
                .into_iter()
                .zip(figures.map(|one| vec![one]))
                .collect(),
            ..Contender::new(Some(Setting::Flash))
        });
        mark_outclassed(&mut peers, &measures);
        assert_eq!(
            peers.map(|peer| peer.is_outclassed),
            [false, false, false, true]
        );
    }
}
