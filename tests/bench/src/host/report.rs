//! Prints berth's figures beside those of the peer's best setting for each measure.

use berth_api::size_text;

use super::{Contender, Measure, Setting};
use crate::model::Model;
use crate::table::{median, percent, row, summary};

impl Measure {
    fn label(self) -> &'static str {
        match self {
            Self::Decode => "Decode, tokens/s",
            Self::Prefill => "Prefill, tokens/s",
            Self::Clients => "Four clients, tokens/s",
            Self::Prefix => "Repeated prefix, ms",
            Self::Load => "Load, ms",
            Self::Memory => "Peak memory, MiB",
        }
    }
}

impl Contender {
    fn median(&self, measure: Measure) -> f64 {
        median(&self.figures[&measure])
    }
}

pub fn progress(model: &str, round: u64, contender: &Contender, figures: &[(Measure, f64)]) {
    let figures: Vec<_> = (figures.iter())
        .map(|(measure, figure)| format!("{}: {figure:.1}", measure.label()))
        .collect();
    let (round, name) = (round + 1, contender.name());
    eprintln!("{model}, round {round}, {name:<9}  {}", figures.join("; "));
}

fn best<'c>(peers: &[&'c Contender], measure: Measure) -> Option<&'c Contender> {
    let merit = |peer: &Contender| match measure {
        Measure::Decode | Measure::Prefill | Measure::Clients => peer.median(measure),
        Measure::Prefix | Measure::Load | Measure::Memory => -peer.median(measure),
    };
    (peers.iter().copied()).max_by(|a, b| merit(a).total_cmp(&merit(b)))
}

/// berth is the first contender.
pub fn print(name: &str, model: &Model, contenders: &[Contender], bandwidth: &[f64]) {
    let berth = &contenders[0];
    let peers: Vec<_> = (contenders[1..].iter())
        .filter(|peer| peer.failure.is_none())
        .collect();
    let against = |label: &str, measure: Measure, peer: Option<&Contender>| {
        let mut cells = vec![summary(&berth.figures[&measure])];
        if let Some(peer) = peer {
            let ratio = format!("{:.2}", berth.median(measure) / peer.median(measure));
            cells.extend([summary(&peer.figures[&measure]), ratio, peer.name()]);
        }
        println!("{}", row(label, cells));
    };

    let heads = ["berth", "peer", "berth / peer", "peer's setting"];
    let heads = &heads[..if peers.is_empty() { 1 } else { heads.len() }];
    let title = format!("{name}, {}", size_text(model.bytes));
    println!("\n{}", row(&title, heads));
    for &measure in berth.figures.keys() {
        against(measure.label(), measure, best(&peers, measure));
    }
    let usual = (peers.iter().copied()).find(|peer| peer.setting == Some(Setting::Flash));
    if berth.figures.contains_key(&Measure::Memory) && usual.is_some() {
        against("  with the peer's default loading", Measure::Memory, usual);
    }
    if berth.figures.contains_key(&Measure::Decode) {
        let fastest = best(&peers, Measure::Decode);
        let share = |contender: &Contender| {
            percent(
                contender.median(Measure::Decode) * model.token_bytes as f64 / median(bandwidth),
            )
        };
        let shares = [Some(berth), fastest].into_iter().flatten().map(share);
        println!("{}", row("Decode, share of read bandwidth", shares));
        let gigabytes: Vec<_> = bandwidth.iter().map(|bytes| bytes / 1e9).collect();
        println!(
            "A token reads {} of weights. Read bandwidth in GB/s: {}",
            size_text(model.token_bytes),
            summary(&gigabytes)
        );
    }

    if peers.len() > 1 {
        let names = peers.iter().map(|peer| peer.name());
        println!("\n{}", row("The peer's settings", names));
        for measure in berth.figures.keys() {
            let cells = peers.iter().map(|peer| summary(&peer.figures[measure]));
            println!("{}", row(measure.label(), cells));
        }
    }
    for peer in contenders {
        if let Some(failure) = &peer.failure {
            println!("Left out: the peer's {}, because {failure}", peer.name());
        }
    }
}
