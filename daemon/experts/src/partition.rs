//! Sorts a subgraph's assignments by where their experts lie, and keeps the record of their use.

use berth_api::CacheCounts;

use crate::allocation::Residency;
use crate::expert_batch::Assignment;
use crate::heat::Heat;
use crate::run::SubgraphRun;
use crate::weights::ExpertWeights;
use crate::{Error, Result};

/// On the host and in the stream, an assignment's slot is its expert's number in the layer.
#[derive(Default)]
pub(crate) struct Partition {
    /// By the index of their slot buffer.
    pub resident: Vec<(usize, Vec<Assignment>)>,
    pub streamed: Vec<Assignment>,
    /// In the order of their rows.
    pub host: Vec<Assignment>,
}

/// The ids, token after token. In `raw`, each token's begin `stride` values after the last one's.
pub(crate) fn read_ids(
    run: &SubgraphRun,
    weights: &ExpertWeights,
    raw: &[i32],
    stride: usize,
) -> Result<Vec<usize>> {
    let (layer, experts) = (weights.layers[run.subgraph.layer].number, weights.experts);
    let read = |&id: &i32| {
        let valid = usize::try_from(id).ok().filter(|&id| id < experts);
        valid.ok_or(Error::BadExpert { layer, id, experts })
    };
    let tokens = raw.chunks(stride).take(run.routing.tokens);
    tokens
        .flat_map(|token| &token[..run.routing.used])
        .map(read)
        .collect()
}

impl Partition {
    /// `first` is the number of the layer's first expert among all.
    pub(crate) fn new(residency: &Residency, first: usize, ids: &[usize]) -> Self {
        let (mut resident, mut host) = (Vec::<(usize, Vec<_>)>::new(), Vec::new());
        for (row, &id) in ids.iter().enumerate() {
            match residency.find(first + id) {
                Some((buffer, slot)) => match resident.iter_mut().find(|it| it.0 == buffer) {
                    Some((_, assignments)) => assignments.push(Assignment { row, slot }),
                    None => resident.push((buffer, vec![Assignment { row, slot }])),
                },
                None => host.push(Assignment { row, slot: id }),
            }
        }
        Self {
            resident,
            streamed: Vec::new(),
            host,
        }
    }

    /// Each of the host's experts as its tokens and its number, the least used first.
    pub(crate) fn missed(&self, experts: usize) -> Vec<(usize, usize)> {
        let mut tokens = vec![0; experts];
        self.host.iter().for_each(|it| tokens[it.slot] += 1);
        let mut missed = Vec::from_iter(tokens.into_iter().zip(0..).filter(|it| it.0 > 0));
        missed.sort_unstable();
        missed
    }

    /// Takes these of [`Self::missed`] from the host.
    pub(crate) fn stream(&mut self, missed: &[(usize, usize)], experts: usize) {
        let mut is_streamed = vec![false; experts];
        missed.iter().for_each(|&(_, id)| is_streamed[id] = true);
        self.streamed = self
            .host
            .extract_if(.., |it| is_streamed[it.slot])
            .collect();
    }
}

#[derive(Clone)]
pub(crate) struct Uses {
    pub heat: Heat,
    pub counts: CacheCounts,
    /// Each subgraph's layer and ids, if they are being recorded.
    pub trace: Option<Vec<(usize, Vec<usize>)>>,
    /// The heat stays as it is.
    pub is_frozen: bool,
}

impl Uses {
    pub(crate) fn record(
        &mut self,
        run: &SubgraphRun,
        ids: Vec<usize>,
        is_hot: impl Fn(usize) -> bool,
    ) {
        self.counts.uses += ids.len() as u64;
        self.counts.hits += ids.iter().filter(|&&id| is_hot(id)).count() as u64;
        if !self.is_frozen {
            self.heat.record(run.subgraph.layer, &ids, run.routing.used);
        }
        if let Some(trace) = &mut self.trace {
            trace.push((run.subgraph.layer, ids));
        }
    }
}
