//! Every family agrees with the plain engine, on the host and with an expert cache.

use berth_ggml::CacheType;
use berth_plan::{KvType, Placement};
use berth_protocol::HostKernels;
use berth_test_models::{Family, Spec};
use berth_tests::Lent;
use berth_worker::survey::survey;

use crate::rig::{Generated, Script, assert_identical, lend, load, placement, start};

/// Each type of KV cache, with the placements to try it in.
fn cases(model: &Generated, lent: &Lent) -> [(CacheType, Vec<Placement>); 2] {
    let placements = model.placements(lent);
    // Its attention is on the host. A stream takes the misses of its large batches.
    let mut quantised = placements[1].clone();
    quantised.shape.kv = KvType::Q8_0;
    quantised.devices[0].stream = model.expert_bytes / 2;
    [
        (CacheType::F16, placements.into()),
        (CacheType::Q8_0, vec![quantised]),
    ]
}

#[test]
fn every_family_gives_the_plain_engines_logits_on_ggmls_kernels() {
    let ((_turn, [lent]), script) = (lend(), Script::past_the_window());
    for family in Family::WITH_EXPERTS {
        // The engine may abort.
        println!("{family:?}");
        let model = Generated::new(Spec::small(family));
        let survey = survey(&load(&model.path, &placement(0, Vec::new())).spec).unwrap();
        let experts = survey.layers.iter().filter_map(|layer| layer.experts);
        let planned_scratch = experts.map(|experts| experts.scratch_per_use()).max();
        for (cache, placements) in cases(&model, &lent) {
            let plain = script.run_plain_with(&model.path, cache);
            for placement in placements {
                let mut loaded = start(&load(&model.path, &placement));
                let logits = script.run(&mut loaded, |_| {});
                let (counts, layers) =
                    (loaded.executor().counts(), loaded.executor().take_traffic());
                assert_identical(&logits, &plain, &(family, &placement));
                // Its three indices come out of the plan's fixed allowance.
                let needed = layers.iter().map(|layer| layer.scratch_per_use - 12).max();
                assert!(
                    needed <= planned_scratch && needed > Some(0),
                    "{family:?}: {needed:?}"
                );
                for device in &placement.devices {
                    let is_shared = 0 < counts.hits && counts.hits < counts.uses;
                    let streams =
                        layers.iter().any(|layer| layer.streamed > 0) == (device.stream > 0);
                    assert!(is_shared && streams, "{family:?}: {counts:?}");
                }
            }
        }
    }
}

#[test]
fn every_family_agrees_within_rounding_on_berths_kernels() {
    let ((_turn, [lent]), script) = (lend(), Script::past_the_window());
    for family in Family::WITH_EXPERTS {
        let model = Generated::new(Spec::small(family).without_choice());
        for (cache, placements) in cases(&model, &lent) {
            let plain = script.run_plain_with(&model.path, cache);
            for placement in placements {
                let logits = model.run(&script, HostKernels::Berth, &placement);
                let case = format!(
                    "{family:?} with {cache:?}, {} places on the host",
                    placement.host_layers
                );
                model.assert_within_rounding(&logits, &plain, &case);
                // Else ggml's kernels have run instead.
                assert!(logits != plain, "{case}");
            }
        }
    }
}
