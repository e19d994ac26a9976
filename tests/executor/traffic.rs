//! What crosses between the host and the device that runs the dense layers.

use berth_experts::Traffic;
use berth_plan::{DevicePlacement, ExpertRun};
use berth_test_models::Spec;

use crate::rig::{Generated, Script, device, lend, load, placement, start};

const USED: u64 = 3;
/// The ids of one token.
const IDS: u64 = 4 * USED;

/// For one decoded token: each layer's traffic, and its experts.
fn decode(
    adjust: impl FnOnce(&Generated, &mut DevicePlacement),
) -> (Spec, Vec<(Traffic, Vec<usize>)>) {
    let (_turn, [lent]) = lend();
    let model = Generated::new(Spec {
        experts_used: USED as u32,
        layers: 12,
        ffn: 32,
        ..Spec::moe()
    });
    let mut gpu = DevicePlacement {
        dense_layers: model.places(),
        ..device(&lent)
    };
    adjust(&model, &mut gpu);
    let mut loaded = start(&load(&model.path, &placement(model.places(), vec![gpu])));
    loaded.executor().take_trace();
    Script(vec![(0..1, 1, true)]).run(&mut loaded, |_| {});
    let executor = loaded.executor();
    let experts = executor
        .take_trace()
        .into_iter()
        .map(|(_, experts)| experts);
    let layers: Vec<_> = executor.take_traffic().into_iter().zip(experts).collect();
    assert_eq!(layers.len(), 12);
    (model.spec.clone(), layers)
}

#[test]
fn when_every_expert_is_on_the_dense_device_nothing_comes_back_from_the_host() {
    let (spec, layers) = decode(|model, gpu| gpu.hot_cache = 2 * model.expert_bytes);
    // The first layer brings the slot table.
    for (traffic, _) in layers.into_iter().skip(1) {
        assert_eq!(
            traffic,
            Traffic {
                subgraphs: 1,
                waits: 1,
                bytes_to_host: IDS + 4 * u64::from(spec.width),
                bytes_to_devices: 0,
                streamed: 0,
                ..traffic
            }
        );
    }
}

#[test]
fn a_miss_adds_its_own_row_and_no_wait() {
    let (spec, layers) = decode(|model, gpu| {
        gpu.cold = (0..model.spec.layers)
            .map(|layer| ExpertRun {
                layer,
                experts: 0..6,
            })
            .collect();
    });
    let (row, mut kinds) = (4 * u64::from(spec.width), std::collections::BTreeSet::new());
    for (traffic, experts) in layers.into_iter().skip(1) {
        let misses = experts.iter().filter(|&&expert| expert >= 6).count() as u64;
        let missed = misses.min(1);
        // The wait is not for the device's experts, so the host computes its own meanwhile.
        let expected = Traffic {
            subgraphs: 1,
            waits: 1,
            bytes_to_host: IDS + row,
            bytes_to_devices: misses * row,
            streamed: 0,
            ..traffic
        };
        assert_eq!(traffic, expected, "{experts:?}");
        kinds.insert(missed);
    }
    assert_eq!(kinds.len(), 2, "layers with misses and without");
}
