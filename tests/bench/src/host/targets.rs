//! The ratios to the peer that berth aims at, and the table that ends a run.

use berth_tests::{I_QUANTS, Types};

use super::subject::{Base, Subject};
use super::{Case, Measure};
use crate::table::percent;

/// The depth that has targets.
pub const DEPTH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Minimum(f64),
    /// The ratio, or else this share of the read bandwidth, which no server can pass.
    MinimumOrShare(f64, f64),
    Maximum(f64),
}

fn target(case: &Case, measure: Measure) -> Option<Target> {
    use Measure::{Clients, Decode, Load, Prefill};
    let Subject::Moe(base, types) = &case.subject else {
        return None;
    };
    let granite = (*base == Base::Granite).then(|| types.to_string());
    Some(match (granite.as_deref(), case.depth, measure) {
        (Some(Types::USUAL), 0 | DEPTH, Prefill) => Target::Minimum(2.0),
        (Some(Types::USUAL), 0, Decode) => Target::MinimumOrShare(1.7, 0.85),
        (Some(Types::USUAL), DEPTH, Decode) => Target::Minimum(1.7),
        (Some(Types::USUAL), 0, Clients) => Target::Minimum(2.0),
        (Some(Types::USUAL), 0, Load) => Target::Maximum(1.1),
        (Some("Q4_0" | I_QUANTS), 0, Prefill) => Target::Minimum(1.6),
        (Some("Q4_0" | I_QUANTS), 0, Decode) => Target::Minimum(1.5),
        (_, 0, Prefill | Decode) => Target::Minimum(1.3),
        _ => return None,
    })
}

/// The medians of one measure.
pub struct Outcome {
    pub measure: Measure,
    pub berth: f64,
    pub peer: f64,
    /// The peer's best.
    pub setting: String,
    /// berth's, of the read bandwidth.
    pub share: Option<f64>,
}

const HEADS: [&str; 7] = [
    "Model",
    "Measure",
    "berth",
    "The peer at its best",
    "Ratio",
    "Target",
    "Met",
];

/// The target in words, and whether it is met.
fn verdict(target: Target, ratio: f64, share: Option<f64>) -> [String; 2] {
    let (words, miss) = match target {
        Target::Minimum(least) => (least.to_string(), 1.0 - ratio / least),
        Target::Maximum(most) => (format!("{most} or less"), ratio / most - 1.0),
        Target::MinimumOrShare(least, enough) => (
            format!("{least}, or {} of read bandwidth", percent(enough)),
            1.0 - (ratio / least).max(share.unwrap_or(0.0) / enough),
        ),
    };
    let mut met = match miss <= 0.0 {
        true => "Yes".to_owned(),
        false => format!("No, by {:.1}%", 100.0 * miss),
    };
    if let (Target::MinimumOrShare(..), Some(share)) = (target, share) {
        met += &format!(" ({} of read bandwidth)", percent(share));
    }
    [words, met]
}

/// Prefill and decode have a row even where they have no target.
fn row(case: &Case, outcome: &Outcome) -> Option<[String; HEADS.len()]> {
    let ratio = outcome.berth / outcome.peer;
    let [target, met] = match target(case, outcome.measure) {
        Some(target) => verdict(target, ratio, outcome.share),
        None => Measure::SPEEDS
            .contains(&outcome.measure)
            .then(Default::default)?,
    };
    Some([
        case.to_string(),
        outcome.measure.label().into(),
        format!("{:.1}", outcome.berth),
        format!("{:.1} ({})", outcome.peer, outcome.setting),
        format!("{ratio:.2}"),
        target,
        met,
    ])
}

/// In Markdown.
pub fn print(outcomes: &[(&Case, Outcome)]) {
    let rows = (outcomes.iter()).filter_map(|(case, outcome)| row(case, outcome));
    let mut rows: Vec<_> = rows.collect();
    if rows.is_empty() {
        return;
    }
    rows.insert(0, HEADS.map(String::from));
    let widths: [usize; HEADS.len()] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).fold(0, usize::max));
    rows.insert(1, widths.map(|width| "-".repeat(width)));
    println!();
    for row in rows {
        let cells = row.iter().zip(widths);
        let cells: Vec<_> = cells
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        println!("| {} |", cells.join(" | "));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_is_judged_by_the_target_of_its_model_depth_and_measure() {
        use Measure::{Decode, Load, Memory, Prefill};
        let met = |model: &str, depth, measure, berth, share| {
            let outcome = Outcome {
                measure,
                berth,
                peer: 100.0,
                setting: "flash".into(),
                share: Some(share),
            };
            let case = Case::new(model.parse().unwrap(), depth, &[]);
            row(&case, &outcome).map(|[.., met]| met)
        };
        for (model, depth, measure, berth, share, expected) in [
            ("granite", 0, Prefill, 200.0, 0.0, "Yes"),
            ("granite", 0, Prefill, 180.0, 0.9, "No, by 10.0%"),
            (
                "granite",
                0,
                Decode,
                120.0,
                0.9,
                "Yes (90% of read bandwidth)",
            ),
            (
                "granite",
                0,
                Decode,
                153.0,
                0.5,
                "No, by 10.0% (50% of read bandwidth)",
            ),
            ("granite", DEPTH, Decode, 153.0, 0.9, "No, by 10.0%"),
            ("granite", 0, Load, 100.0, 0.0, "Yes"),
            ("granite", 0, Load, 220.0, 0.0, "No, by 100.0%"),
            (
                "granite:IQ3_S/IQ4_XS",
                0,
                Prefill,
                144.0,
                0.0,
                "No, by 10.0%",
            ),
            ("hybrid", 0, Prefill, 144.0, 0.0, "Yes"),
            ("hybrid", DEPTH, Prefill, 144.0, 0.0, ""),
        ] {
            let met = met(model, depth, measure, berth, share);
            assert_eq!(met.as_deref(), Some(expected), "{model} at {depth}");
        }
        assert_eq!(met("granite", 0, Memory, 100.0, 0.0), None);
    }
}
