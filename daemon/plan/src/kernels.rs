//! Decides whose kernels multiply by each matrix on the host, and which matrices ggml repacks.
//!
//! The plan's account of this and the worker's placement are both read from one [`KernelChoice`].

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{Fallback, KernelUse, Repack, WeightKind};

use crate::partial::PartialPlan;
use crate::{DevicePlacement, Matrix, OwnKernels, Repacking};

/// What runs on the same kernels for the same reason: a dense matrix, or a layer's experts.
struct MatrixGroup<'a> {
    layer: usize,
    part: WeightKind,
    matrices: Vec<&'a Matrix>,
    /// `None` on berth's kernels.
    fallback: Option<Fallback>,
    repack: Option<Repack>,
}

pub struct KernelChoice<'a> {
    groups: Vec<MatrixGroup<'a>>,
    kernels: &'a OwnKernels,
    output: usize,
    /// What repacking adds to the host's weights: a copy of the input table, as the output.
    pub added_bytes: u64,
}

impl<'a> KernelChoice<'a> {
    pub fn new(plan: &PartialPlan<'a>, devices: &[DevicePlacement]) -> Self {
        let survey = plan.problem.sizes.survey;
        let beside_gpu = devices.iter().any(DevicePlacement::takes_host_products);
        let mut choice = Self {
            groups: (0..survey.layers.len())
                .flat_map(|layer| groups(plan, layer, beside_gpu))
                .collect(),
            kernels: &survey.kernels,
            output: plan.problem.sizes.output(),
            added_bytes: 0,
        };
        let repacked = choice.repacked();
        let added = repacked.filter(|it| it.tied).map(|it| it.bytes).sum();
        // A repacked copy cannot be paged out, so the host has to hold all that it runs.
        if plan.ram_room().is_some_and(|room| room >= added) {
            choice.added_bytes = added;
        } else {
            for group in choice.groups.iter_mut().filter(|it| it.is_repacked()) {
                group.repack = Some(Repack::NoRoom);
            }
        }
        choice
    }

    fn repackable(&self, repacked: bool) -> impl Iterator<Item = &'a Matrix> {
        let groups = self.groups.iter();
        groups
            .filter(move |group| group.is_repacked() == repacked)
            .flat_map(|group| group.matrices.iter().copied())
            .filter(|matrix| matrix.repackable)
    }

    fn repacked(&self) -> impl Iterator<Item = &'a Matrix> {
        self.repackable(true)
    }

    pub fn repacked_bytes(&self) -> u64 {
        self.repacked().map(|matrix| matrix.bytes).sum()
    }

    /// The layers whose experts the engine runs on the host, without the executor.
    pub fn repacked_expert_layers(&self) -> impl Iterator<Item = usize> {
        let groups = self.groups.iter();
        groups
            .filter(|group| group.part == WeightKind::Experts && group.is_repacked())
            .map(|group| group.layer)
    }

    pub fn repacking(&self) -> Option<Repacking> {
        let name = |matrix: &Matrix| matrix.name.clone();
        let spared = self.repackable(false).filter(|matrix| !matrix.routed);
        self.repacked().next().map(|_| Repacking {
            expert_layers: (self.repacked_expert_layers().map(|layer| layer as u32)).collect(),
            spared: spared.map(name).collect(),
        })
    }

    /// One entry for all that shares its part, its kernels and its reasons.
    pub fn summary(&self) -> Vec<KernelUse> {
        let mut alike: BTreeMap<_, Vec<&MatrixGroup>> = BTreeMap::new();
        for group in &self.groups {
            let key = (group.fallback, group.part, group.repack);
            alike.entry(key).or_default().push(group);
        }
        let summary = alike.into_iter().map(|((fallback, part, repack), groups)| {
            let mut layers: BTreeSet<usize> = groups.iter().map(|group| group.layer).collect();
            let types = |wanted: &dyn Fn(&Matrix) -> bool| {
                let matrices = groups.iter().flat_map(|group| &group.matrices);
                let kinds = matrices.filter(|it| wanted(it)).map(|it| &it.kind);
                BTreeSet::from_iter(kinds).into_iter().cloned().collect()
            };
            KernelUse {
                part,
                output: layers.remove(&self.output),
                layers: layers.into_iter().map(|layer| layer as u32).collect(),
                types: types(&|_| true),
                instructions: match self.kernels {
                    OwnKernels::For(set) if fallback.is_none() => Some(set.clone()),
                    _ => None,
                },
                fallback,
                uncovered: types(&|it| fallback == Some(Fallback::Type) && !it.covered),
                repack,
            }
        });
        summary.collect()
    }
}

impl MatrixGroup<'_> {
    fn is_repacked(&self) -> bool {
        self.repack == Some(Repack::Yes)
    }
}

/// What the host runs of a layer, as if it had room to repack.
fn groups<'a>(
    plan: &PartialPlan<'a>,
    layer: usize,
    beside_gpu: bool,
) -> impl Iterator<Item = MatrixGroup<'a>> {
    let survey = plan.problem.sizes.survey;
    let matrices = survey.layers[layer].matrices.iter();
    let (routed, dense): (Vec<_>, Vec<_>) = matrices.partition(|matrix| matrix.routed);
    let on_host = dense
        .into_iter()
        .filter(move |_| plan.host.layers.contains(&layer))
        .map(|matrix| (WeightKind::Dense, vec![matrix]));
    let experts = (plan.host_runs_experts(layer) && !routed.is_empty())
        .then_some((WeightKind::Experts, routed));

    on_host.chain(experts).map(move |(part, matrices)| {
        let fallback = match survey.kernels {
            OwnKernels::Declined => Some(Fallback::Setting),
            _ if part == WeightKind::Dense && beside_gpu => Some(Fallback::Gpu),
            OwnKernels::Unavailable => Some(Fallback::Processor),
            OwnKernels::For(_) => {
                (matrices.iter().any(|matrix| !matrix.covered)).then_some(Fallback::Type)
            }
        };
        // The setting promises the logits of the plain layout, and a GPU can read no other.
        let may_repack = matches!(fallback, Some(Fallback::Processor | Fallback::Type));
        let repack = if !matrices.iter().any(|matrix| matrix.repackable) {
            Repack::NoLayout
        } else if part == WeightKind::Experts && plan.shares_experts(layer) {
            Repack::Shared
        } else {
            Repack::Yes
        };
        MatrixGroup {
            layer,
            part,
            matrices,
            fallback,
            repack: may_repack.then_some(repack),
        }
    })
}
