//! The results of surveys, dry runs and probes in a [`World`].

use std::path::Path;
use std::sync::Arc;

use berth_plan::{
    BATCH, DeviceAddress, DeviceKind, FoundDevice, Layer, PlaceUsage, Placement, Sample, Survey,
    Usage, Weight,
};
use berth_protocol::ModelSpec;

use super::world::{GIB, MIB, World};
use crate::{FileStamp, ProbeResult, SurveyOutcome, Surveyed, TokenizerCheck};

/// Of each card and lent device. The default budget is 1 GiB less.
pub const CARD_MEMORY: u64 = 11 * GIB;
/// What the driver takes on a card for each process.
pub const CONTEXT_BYTES: u64 = 400 * MIB;
const LAYERS: u64 = 10;

impl World {
    pub(super) fn survey(&self, spec: &ModelSpec, unless: Option<FileStamp>) -> SurveyOutcome {
        let (bytes, stamp) = (layer_bytes(&spec.parts.main), FileStamp(self.stamp));
        if bytes == 0 {
            return SurveyOutcome::Failed {
                cause: "the file is empty".into(),
                stamp: None,
            };
        }
        if unless == Some(stamp) {
            return SurveyOutcome::Unchanged;
        }
        let layer = |index| Layer {
            weights: vec![Weight {
                name: format!("blk.{index}"),
                bytes,
                movable: false,
            }],
            ..Layer::default()
        };
        let survey = Survey {
            trained_context: 256,
            layers: (0..LAYERS).map(layer).collect(),
            // For each of the 32 sequences.
            logits: MIB / 32,
            samples: vec![Sample {
                batch: BATCH,
                context: 256,
                state: vec![0; LAYERS as usize],
                ..Sample::default()
            }],
            ..Survey::default()
        };
        SurveyOutcome::Surveyed(Surveyed {
            stamp,
            survey: Arc::new(survey),
            tokenizer: TokenizerCheck::Due,
        })
    }

    pub(super) fn usage(&self, path: &Path, placement: &Placement) -> Usage {
        let layer = layer_bytes(path) * (100 + self.surplus) / 100;
        let place = |layers: u32| PlaceUsage {
            weights: u64::from(layers) * layer,
            ..PlaceUsage::default()
        };
        Usage {
            devices: placement
                .devices
                .iter()
                .map(|device| place(device.dense_layers))
                .collect(),
            host: place(placement.host_layers),
            ..Usage::default()
        }
    }

    pub(super) fn probe(&self, remote: Option<String>) -> ProbeResult {
        let found = |address: DeviceAddress, kind| FoundDevice {
            free: CARD_MEMORY - self.taken - self.in_use(&address),
            addresses: vec![address],
            description: "a card".into(),
            kind,
            uuid: None,
            memory: CARD_MEMORY,
            dedicated: 0,
        };
        let card = |index| {
            found(
                DeviceAddress::Local {
                    name: format!("CUDA{index}"),
                    pci: None,
                },
                DeviceKind::Discrete,
            )
        };
        let Some(endpoint) = remote else {
            return ProbeResult::Local(Ok((0..self.cards).map(card).collect()));
        };
        let address = DeviceAddress::Remote(endpoint.clone());
        assert_eq!(self.in_use(&address), 0, "a busy lent device is probed");
        ProbeResult::Remote(endpoint, Ok(found(address, DeviceKind::Remote)))
    }

    pub(super) fn in_use(&self, address: &DeviceAddress) -> u64 {
        let places = self
            .processes
            .values()
            .flat_map(|process| process.placement.devices.iter().zip(&process.usage.devices));
        places
            .filter(|(device, _)| device.address == *address)
            .map(|(_, used)| used.weights + CONTEXT_BYTES)
            .sum()
    }
}

fn layer_bytes(path: &Path) -> u64 {
    path.file_name()
        .unwrap()
        .to_str()
        .unwrap()
        .parse::<u64>()
        .unwrap()
        * MIB
        / LAYERS
}
