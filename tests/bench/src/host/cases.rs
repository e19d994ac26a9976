//! What a run measures.

use std::fmt;

use berth_tests::I_QUANTS;
use clap::ValueEnum;

use super::Measure;
use super::subject::Subject;
use super::targets::DEPTH;

/// A model at a depth. Each server is started afresh for it.
#[derive(Debug, PartialEq)]
pub struct Case {
    pub subject: Subject,
    /// The tokens of context before those that are timed.
    pub depth: usize,
    pub measures: Vec<Measure>,
}

impl Case {
    /// With its usual measures, if none is chosen.
    pub fn new(subject: Subject, depth: usize, chosen: &[Measure]) -> Self {
        let usual = match &subject {
            Subject::Smollm2 => &[Measure::Decode],
            Subject::File(_) => Measure::value_variants(),
            granite if *granite == named("granite") => Measure::value_variants(),
            Subject::Moe(..) => &Measure::SPEEDS,
        };
        let mut measures = Measure::value_variants().to_vec();
        measures.retain(|measure| {
            (if chosen.is_empty() { usual } else { chosen }).contains(measure)
                && (depth == 0 || Measure::SPEEDS.contains(measure))
        });
        Self {
            subject,
            depth,
            measures,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.depth {
            0 => self.subject.fmt(f),
            depth => write!(f, "{} at {depth} tokens", self.subject),
        }
    }
}

fn named(name: &str) -> Subject {
    name.parse().expect("a known model")
}

/// Each chosen model at each chosen depth. With neither, a case for each row of the targets.
pub fn choose(models: &[Subject], depths: &[usize], measures: &[Measure]) -> Vec<Case> {
    let mut cases = Vec::new();
    if models.is_empty() && depths.is_empty() {
        for (name, depth) in [
            ("granite", 0),
            ("granite", DEPTH),
            ("granite:Q4_0", 0),
            (&format!("granite:{I_QUANTS}"), 0),
            // Stands for the other types: the experts of popular 2-bit files.
            ("granite-like:IQ2_XS/IQ3_XXS", 0),
            ("hybrid", 0),
            ("smollm2", 0),
        ] {
            let mut case = Case::new(named(name), depth, &[]);
            case.measures
                .retain(|measure| measures.is_empty() || measures.contains(measure));
            cases.push(case);
        }
    } else {
        let granite = [named("granite")];
        for subject in if models.is_empty() { &granite } else { models } {
            for &depth in if depths.is_empty() { &[0] } else { depths } {
                cases.push(Case::new(subject.clone(), depth, measures));
            }
        }
    }
    cases.retain(|case| !case.measures.is_empty());
    cases
}

#[cfg(test)]
mod tests {
    use Measure::{Decode, Load, Prefill};

    use super::*;

    #[test]
    fn each_part_of_the_whole_run_can_be_chosen_alone() {
        let whole = choose(&[], &[], &[]);
        for case in &whole {
            let alone = choose(std::slice::from_ref(&case.subject), &[case.depth], &[]);
            assert_eq!(alone, std::slice::from_ref(case));
        }
        assert_eq!(choose(&[], &[DEPTH], &[]), whole[1..2]);
        assert_eq!(whole[1].measures, [Decode, Prefill]);
        let loads = choose(&[], &[], &[Load]);
        assert_eq!(loads, [Case::new(named("granite"), 0, &[Load])]);
        assert_eq!(choose(&[], &[DEPTH], &[Load]), []);
    }
}
