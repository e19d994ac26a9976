//! Where every expert starts out: each device's banks, and what they first hold.

use std::collections::BTreeMap;

use berth_ggml::{Device, Model};

use crate::adapter::Adapters;
use crate::bank::Bank;
use crate::cache::{Cache, Move, Pool};
use crate::heat::Heat;
use crate::slots::{self, Sizes};
use crate::weights::Weights;
use crate::{Error, Result};
use berth_plan::{DevicePlacement, ExpertRun};

/// A device, with what the placement gives it.
pub type Site<'p> = (&'p DevicePlacement, Device);

/// The bytes of experts in each place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// For each site.
    pub hot: Vec<u64>,
    pub cold: Vec<u64>,
    /// What no device holds.
    pub host: u64,
    pub total: u64,
}

/// A bank to be made.
pub(crate) struct Blueprint {
    pub site: usize,
    pub class: usize,
    pub slots: usize,
    /// A cold bank's experts, slot by slot; empty for a hot one.
    pub experts: Vec<usize>,
}

/// Where every expert starts out.
pub(crate) struct Layout {
    /// The hot ones come first, in the order of the cache's pools.
    pub banks: Vec<Blueprint>,
    pub cache: Cache,
    pub fill: Vec<Move>,
}

impl Layout {
    pub(crate) fn new(
        weights: &Weights,
        sites: &[Site],
        adapters: Adapters,
        heat: &Heat,
    ) -> Result<Self> {
        let layers_of = |class| {
            (0..weights.layers.len())
                .filter(|&layer| weights.layers[layer].class == class)
                .collect()
        };
        let sizes: Vec<Sizes> = weights
            .classes
            .iter()
            .enumerate()
            .map(|(index, class)| Sizes::of(class, layers_of(index)))
            .collect();
        let (mut banks, mut pools) = (Vec::new(), Vec::new());
        for (index, &(share, device)) in sites
            .iter()
            .enumerate()
            .filter(|(_, site)| site.0.hot_cache > 0)
        {
            for bank in slots::hot_banks(
                &sizes,
                weights.experts,
                share.hot_cache as usize,
                device.buffer_type().max_size(),
            ) {
                let at_home =
                    |layer: &usize| adapters.0.home(weights.layers[*layer].number) == Some(device);
                let home_layers = bank.layers.iter().copied().filter(at_home).collect();
                pools.push(Pool {
                    slots: bank.slots,
                    layers: bank.layers,
                    home_layers,
                });
                banks.push(Blueprint {
                    site: index,
                    class: bank.class,
                    slots: bank.slots,
                    experts: Vec::new(),
                });
            }
        }
        for (index, (share, device)) in sites.iter().enumerate() {
            let mut by_class: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
            for ExpertRun {
                layer: number,
                experts: run,
            } in &share.cold
            {
                let layer = (weights
                    .index_of(*number)
                    .filter(|_| run.end as usize <= weights.experts))
                .ok_or_else(|| {
                    Error::Unfamiliar(format!("layer {number} has no experts {run:?}"))
                })?;
                let experts = run.clone().map(|id| layer * weights.experts + id as usize);
                by_class
                    .entry(weights.layers[layer].class)
                    .or_default()
                    .extend(experts);
            }
            for (class, experts) in by_class {
                let most = sizes[class].most_slots(device.buffer_type().max_size());
                banks.extend(experts.chunks(most).map(|run| Blueprint {
                    site: index,
                    class,
                    slots: run.len(),
                    experts: run.to_vec(),
                }));
            }
        }
        for bank in &banks {
            if let Some(operation) =
                Bank::unsupported(&weights.classes[bank.class], sites[bank.site].1)
            {
                return Err(Error::Unsupported {
                    device: sites[bank.site].0.name.clone(),
                    operation,
                });
            }
        }
        let mut cache = Cache::new(&pools, weights.layers.len(), weights.experts);
        let fill = cache.fill(&heat.scores());
        Ok(Self { banks, cache, fill })
    }

    pub(crate) fn on_device(&self, weights: &Weights) -> Vec<bool> {
        let mut on_device = vec![false; weights.count()];
        let cold = self.banks.iter().flat_map(|bank| &bank.experts);
        cold.chain(self.fill.iter().map(|upload| &upload.expert))
            .for_each(|&expert| on_device[expert] = true);
        on_device
    }

    pub(crate) fn held(
        &self,
        weights: &Weights,
        sites: usize,
        bank_bytes: impl Fn(usize) -> u64,
    ) -> Held {
        let mut held = Held {
            hot: vec![0; sites],
            cold: vec![0; sites],
            ..Held::default()
        };
        for (index, bank) in self.banks.iter().enumerate() {
            let tier = if bank.experts.is_empty() {
                &mut held.hot
            } else {
                &mut held.cold
            };
            tier[bank.site] += bank_bytes(index);
        }
        for (expert, on_device) in self.on_device(weights).into_iter().enumerate() {
            let bytes = weights.class_of(expert).expert_bytes() as u64;
            held.total += bytes;
            held.host += if on_device { 0 } else { bytes };
        }
        held
    }
}

/// What an executor would hold, for a model that may itself be a dry run. Allocates nothing.
pub fn dry_run(adapters: Adapters, model: &Model, sites: &[Site]) -> Result<Held> {
    let weights = Weights::find(model, adapters.weights_type())?;
    let layout = Layout::new(
        &weights,
        sites,
        adapters,
        &Heat::new(weights.layers.len(), weights.experts),
    )?;
    let bytes = |bank: &Blueprint| (bank.slots * weights.classes[bank.class].expert_bytes()) as u64;
    Ok(layout.held(&weights, sites.len(), |index| bytes(&layout.banks[index])))
}
