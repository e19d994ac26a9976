//! Prints berth's figures beside those of the peer's best setting for each measure.

use berth_api::size_text;

use super::{Case, Contender, Measure, Setting, best};
use crate::model::Model;
use crate::table::{median, percent, row, summary};

impl Measure {
    pub(super) fn label(self) -> &'static str {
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

pub fn progress(case: &Case, round: u64, contender: &Contender, figures: &[(Measure, f64)]) {
    let figures: Vec<_> = (figures.iter())
        .map(|(measure, figure)| format!("{}: {figure:.1}", measure.label()))
        .collect();
    let (round, name) = (round + 1, contender.name());
    eprintln!("{case}, round {round}, {name:<9}  {}", figures.join("; "));
}

/// Of its decode, if the bandwidth was measured.
pub fn bandwidth_share(contender: &Contender, model: &Model, bandwidth: &[f64]) -> Option<f64> {
    (!bandwidth.is_empty())
        .then(|| contender.median(Measure::Decode) * model.token_bytes as f64 / median(bandwidth))
}

/// berth is the first contender.
pub fn print(case: &Case, model: &Model, contenders: &[Contender], bandwidth: &[f64]) {
    let (berth, best) = (&contenders[0], |measure| best(&contenders[1..], measure));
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
    let title = format!("{case}, {}", size_text(model.bytes));
    println!("\n{}", row(&title, heads));
    for &measure in berth.figures.keys() {
        against(measure.label(), measure, best(measure));
    }
    let usual = (peers.iter().copied()).find(|peer| peer.setting == Some(Setting::Flash));
    if berth.figures.contains_key(&Measure::Memory) && usual.is_some() {
        against("  with the peer's default loading", Measure::Memory, usual);
    }
    if !bandwidth.is_empty() {
        let shares = [Some(berth), best(Measure::Decode)].into_iter().flatten();
        let shares = shares
            .filter_map(|each| bandwidth_share(each, model, bandwidth))
            .map(percent);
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
