//! What holds for every machine, model and policy.

use std::collections::BTreeSet;

use berth_plan::{
    ContextLength, FULL_STAGING, HOST, OwnKernels, Planned, Policy, Refusal, Strategy as Division,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;

use crate::fixtures::*;

fn sketches(layers: usize, experts: bool) -> impl Strategy<Value = Vec<Sketch>> {
    let matrix = prop_oneof![8 => 1..40u64, 1 => 40..200u64];
    let experts = proptest::sample::select(if experts { vec![0, 48, 64] } else { vec![0] });
    let sketch =
        (vec(matrix, 1..4), 0..30u64, experts).prop_map(|(matrices, state, experts)| Sketch {
            matrices,
            state,
            experts,
        });
    vec(sketch, 1..=layers)
}

fn pools(devices: usize, host: bool) -> impl Strategy<Value = Option<Vec<String>>> {
    let names: Vec<String> = ('a'..).take(devices).map(String::from).collect();
    let chosen = subsequence(names, 0..=devices).prop_shuffle();
    proptest::option::of(
        (chosen, any::<bool>()).prop_map(move |(mut names, with_host)| {
            names.extend((host && with_host).then(|| HOST.to_owned()));
            names
        }),
    )
}

fn division() -> impl Strategy<Value = Division> {
    prop_oneof![Just(Division::Balanced), Just(Division::Fill)]
}

prop_compose! {
    fn policies(devices: usize)(
        (dense, hot, cold) in (pools(devices, true), pools(devices, false), pools(devices, true)),
        (dense_strategy, hot_strategy) in (division(), division()),
        hot_budget in proptest::option::of(0..600 * MIB),
        cold_min_memory in 0..300 * MIB,
    ) -> Policy {
        let pin = None;
        Policy { dense, hot, cold, dense_strategy, hot_strategy, hot_budget, cold_min_memory, pin }
    }
}

prop_compose! {
    fn cases()(devices in 0..=4usize, experts in any::<bool>())(
        budgets in vec(0..600u64, devices),
        policy in policies(devices),
        sketches in sketches(8, experts),
        (host, dedicated) in (0..900u64, prop_oneof![Just(0), 0..300u64]),
        (unified, common, tied) in (0..8usize, 0..2u64, 0..2u64),
        (mmap, has_kernels, large_batch) in (proptest::bool::weighted(0.8), any::<bool>(), any::<bool>()),
    ) -> Case {
        let mut case = Case::new(survey(&sketches), &budgets);
        (case.policy, case.settings.mmap, case.machine.host.budget) = (policy, mmap, host * MIB);
        (case.survey.common, case.survey.tied) = (common * MIB, tied * 10 * MIB);
        if large_batch {
            case.survey = with_large_batch(case.survey, 4);
        }
        case.survey.layers.last_mut().unwrap().matrices[0].tied = tied > 0;
        if !has_kernels {
            case.survey.kernels = OwnKernels::Unavailable;
        }
        if unified < budgets.len() {
            case.integrate(unified);
            case.machine.devices[unified].dedicated = dedicated * MIB;
        }
        case
    }
}

/// Adds up every place again, from the placement and the survey alone.
fn assert_every_tensor_has_one_home(case: &Case, planned: &Planned) {
    let (survey, devices) = (&case.survey, &planned.placement.devices);
    let counts = devices.iter().map(|device| device.dense_layers);
    let counts = [planned.placement.host_layers].into_iter().chain(counts);
    let homes: Vec<usize> = (counts.enumerate())
        .flat_map(|(place, count)| vec![place; count as usize])
        .collect();
    assert_eq!(homes.len(), survey.layers.len());

    let sample = survey
        .at(
            planned.plan.context,
            case.settings.kv,
            planned.plan.batch.max(512),
        )
        .unwrap();
    let mut weights = vec![0; devices.len() + 1];
    let (mut state, mut experts) = (weights.clone(), weights.clone());
    weights[0] = survey.input;
    let mut executor = 0;
    for ((index, layer), &home) in (0..).zip(&survey.layers).zip(&homes) {
        state[home] += sample.state[index as usize];
        for weight in &layer.weights {
            let mut moved = (1..)
                .zip(devices)
                .filter(|(_, d)| d.tensors.contains(&weight.name));
            weights[moved.next().map_or(home, |(place, _)| place)] += weight.bytes;
            assert!(moved.next().is_none(), "{} lies twice", weight.name);
        }
        let mut held = BTreeSet::new();
        for (place, device) in (1..).zip(devices) {
            let whole = device.expert_layers.contains(&index).then_some(0..EXPERTS);
            let runs = device.cold.iter().filter(|run| run.layer == index);
            for expert in runs.map(|run| run.experts.clone()).chain(whole).flatten() {
                assert!(expert < EXPERTS && held.insert(expert));
                experts[place] += layer.experts.unwrap().each();
            }
        }
        if !devices.iter().any(|d| d.expert_layers.contains(&index)) {
            executor += layer.expert_bytes();
        }
    }
    let repacks_output = (planned.placement.repacking.as_ref())
        .is_some_and(|it| !it.spared.iter().any(|name| name == "output.weight"));
    if homes.last() == Some(&0) && !repacks_output {
        weights[0] -= survey.tied;
    }

    for (index, place) in places(planned).enumerate() {
        let common = u64::from(!place.layers.is_empty()) * survey.common;
        assert_eq!(place.weights, weights[index] + common, "{}", place.name);
        assert_eq!(place.state, state[index], "{}", place.name);
        let layers = (0..survey.layers.len() as u32 - 1).filter(|&l| homes[l as usize] == index);
        assert_eq!(place.layers, layers.collect::<Vec<_>>());
    }
    for ((place, device), held) in planned.plan.devices.iter().zip(devices).zip(&experts[1..]) {
        assert_eq!(place.hot + place.cold, held + device.hot_cache);
        let serves = device.hot_cache + place.cold + device.stream > 0;
        assert_eq!(serves, device.scratch > 0);
        assert!(place.layers.is_empty() || place.compute >= sample.compute.layers);
    }
    let homed: u64 = places(planned).map(|p| p.hot + p.cold + p.mapped).sum();
    assert!(homed >= survey.expert_bytes());
    assert!(case.settings.mmap || planned.plan.host.cold == executor);
}

/// The lowest share of the fullest device, over every way to cut the layers in order.
fn best_share(bytes: &dyn Fn(usize, usize) -> u64, from: usize, to: usize, budgets: &[u64]) -> f64 {
    let Some((&budget, rest)) = budgets.split_first() else {
        return if from == to { 0.0 } else { f64::INFINITY };
    };
    let cut_at = |at| {
        let here = bytes(from, at) as f64 / (budget * MIB) as f64;
        here.max(best_share(bytes, at, to, rest))
    };
    (from..=to).map(cut_at).fold(f64::INFINITY, f64::min)
}

fn fullest_share(planned: &Planned) -> f64 {
    let shares = planned.plan.devices.iter();
    (shares.map(|place| place.total as f64 / place.budget as f64)).fold(0.0, f64::max)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_plan_passes_a_budget_or_leaves_its_policy(case in cases()) {
        let Ok(planned) = case.plan() else { return Ok(()) };
        let (machine, policy) = (&case.machine, &case.policy);
        let mut pool = planned.plan.host.total;
        for place in &planned.plan.devices {
            let device = machine.devices.iter().find(|d| d.name == place.name).unwrap();
            assert!(place.total <= device.budget);
            pool += u64::from(device.unified) * place.total.saturating_sub(device.dedicated);
            let within = |pool: &Option<Vec<String>>| {
                pool.as_ref().is_none_or(|names| names.contains(&place.name))
            };
            assert!(place.weights + place.state == 0 || within(&policy.dense));
            assert!(place.hot == 0 || within(&policy.hot));
            assert!(place.cold == 0 || within(&policy.cold));
            assert!(place.cold == 0 || device.memory >= policy.cold_min_memory);
            let mut named = policy.named_devices().peekable();
            assert!(named.peek().is_none() || named.any(|name| name == place.name));
        }
        assert!(pool <= machine.host.budget);
        assert_eq!(planned.booking().host, pool);
        assert_eq!(planned.over_budget(), None);
        assert!(places(&planned).all(|place| place.total == place.sum()));
        let hot: u64 = places(&planned).map(|place| place.hot).sum();
        assert!(hot <= policy.hot_budget.unwrap_or(u64::MAX));
        let no_host = |names: &Vec<String>| names.last().is_some_and(|last| last != HOST);
        assert!(planned.placement.host_layers == 0 || !policy.dense.as_ref().is_some_and(no_host));
        let unified: u64 = planned.booking().host - planned.plan.host.total;
        assert!(unified == 0 || unified + planned.plan.pin <= machine.host.budget + FULL_STAGING);
    }

    #[test]
    fn every_tensor_has_one_home(case in cases()) {
        if let Ok(planned) = case.plan() {
            assert_every_tensor_has_one_home(&case, &planned);
        }
    }

    #[test]
    fn what_is_repacked_is_booked_and_no_device_needs_it(case in cases()) {
        let Ok(Planned { plan, placement, .. }) = case.plan() else { return Ok(()) };
        assert_eq!(placement.repacking.is_some(), plan.host.repacked > 0);
        let Some(repacking) = placement.repacking else { return Ok(()) };
        assert!(plan.host.mapped == 0 && plan.host.repacked <= plan.host.weights + plan.host.cold);
        for (layer, device) in repacking.expert_layers.iter().flat_map(|it| placement.devices.iter().map(move |device| (it, device))) {
            assert_eq!(device.hot_cache + device.stream, 0);
            assert!(!device.expert_layers.contains(layer));
            assert!(device.cold.iter().all(|run| run.layer != *layer));
        }
    }

    #[test]
    fn more_memory_never_turns_a_fit_into_a_refusal(
        case in cases(),
        more in vec(prop_oneof![Just(0), 0..10 * MIB, 0..300 * MIB], 5),
    ) {
        let mut larger = case.clone();
        larger.machine.host.budget += more[4];
        for (device, more) in larger.machine.devices.iter_mut().zip(&more) {
            (device.budget, device.memory) = (device.budget + more, device.memory + more);
        }
        assert!(case.plan().is_err() || larger.plan().is_ok());
    }

    #[test]
    fn a_refusal_is_short_of_bytes_and_its_advice_works(case in cases()) {
        let Err(Refusal::DoesNotFit(shortfall)) = case.plan() else { return Ok(()) };
        assert!(shortfall.needs > shortfall.has, "{shortfall}");
        let fits = |change: &dyn Fn(&mut Case)| {
            let mut case = case.clone();
            change(&mut case);
            case.plan().is_ok()
        };
        if let Some(context) = shortfall.context {
            assert!(fits(&|case| case.settings.context = ContextLength::Tokens(context)));
            assert!(!fits(&|case| case.settings.context = ContextLength::Tokens(context + 256)));
        }
        assert!(shortfall.kv.is_none_or(|kv| fits(&|case| case.settings.kv = kv)));
        assert_eq!(shortfall.mmap, fits(&|case| case.settings.mmap = true));
    }

    #[test]
    fn balanced_layers_equal_the_optimum(
        sketches in sketches(8, false),
        budgets in vec(50..700u64, 1..=4),
    ) {
        let mut case = Case::new(survey(&sketches), &budgets);
        case.policy.dense = pool(&["a", "b", "c", "d"][..budgets.len()]);
        // With no room to pin a pipeline's inputs, the cut alone decides the shares.
        case.policy.pin = Some(0);
        let output = sketches.len();
        let bytes = |from: usize, to: usize| {
            let layers = &sketches[from.min(output)..to.min(output)];
            let mib = layers.iter().map(|l| l.matrices.iter().sum::<u64>() + l.state).sum::<u64>();
            match (layers.is_empty(), from <= output && output < to) {
                (true, false) => 0,
                (true, true) => (10 + 5) * MIB,
                (false, with_output) => (mib + 30 + 10 * u64::from(with_output)) * MIB,
            }
        };
        let best = best_share(&bytes, 0, output + 1, &budgets);
        if best <= 1.0 {
            assert_eq!(fullest_share(&case.plan().unwrap()), best);
        }
    }

    #[test]
    fn balanced_experts_equal_the_optimum(
        sketches in sketches(8, true),
        budgets in vec(50..400u64, 1..=4),
    ) {
        let mut case = Case::new(survey(&sketches), &budgets);
        case.policy.dense = pool(&[HOST]);
        case.policy.hot = pool(&["a", "b", "c", "d"][..budgets.len()]);
        let bytes = |from: usize, to: usize| match sketches[from..to].iter().map(|l| l.experts).sum() {
            0u64 => 0,
            mib => (mib + 8) * MIB,
        };
        let best = best_share(&bytes, 0, sketches.len(), &budgets);
        let planned = case.plan().unwrap();
        let whole = planned.plan.devices.iter().any(|place| !place.expert_layers.is_empty());
        assert_eq!(whole, 0.0 < best && best <= 1.0);
        if whole {
            assert_eq!(fullest_share(&planned), best);
        }
    }
}
