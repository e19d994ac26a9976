//! One behaviour at a time.

use berth_plan::{
    ContextLength, DeviceKind, HOST, KvType, MIN_STAGING, Margins, PlaceUsage, Planned, Refusal,
    Strategy, Usage,
};

use crate::fixtures::*;

fn layer_counts(planned: &Planned) -> Vec<usize> {
    places(planned).map(|place| place.layers.len()).collect()
}

/// What a dry run reports when the plan is right.
pub fn usage(planned: &Planned) -> Usage {
    let usage = |place: &berth_api::Place, hot_cache| PlaceUsage {
        weights: place.weights + place.hot - hot_cache,
        state: place.state,
        compute: place.compute,
        hot_cache,
        cold: place.cold + place.mapped,
    };
    let devices = planned.plan.devices.iter().zip(&planned.placement.devices);
    Usage {
        devices: devices.map(|(p, d)| usage(p, d.hot_cache)).collect(),
        host: usage(&planned.plan.host, 0),
        ..Usage::default()
    }
}

#[test]
fn the_automatic_policy_takes_the_fewest_local_gpus_and_then_the_host() {
    let plan = |layers| {
        let mut case = Case::new(alike(layers, 80, 0), &[450, 1050, 550, 9000]);
        case.machine.devices[3].kind = DeviceKind::Remote;
        case.plan().unwrap()
    };
    assert_eq!(names(&plan(10)), ["b"]);
    assert_eq!(names(&plan(15)), ["b", "c"]);
    assert_eq!(layer_counts(&plan(19)), [0, 4, 10, 5]);
    let spilled = plan(25);
    assert_eq!(spilled.plan.host.layers, [0, 1, 2, 3, 4, 5]);
    assert_notes(&spilled, "spill to the host");
}

#[test]
fn a_card_comes_before_a_larger_integrated_gpu() {
    let plan = |layers| {
        let mut case = Case::new(alike(layers, 80, 0), &[32768, 1050]);
        case.integrate(0);
        case.plan().unwrap()
    };
    assert_eq!(names(&plan(10)), ["b"]);
    assert_notes(&plan(10), "before an integrated GPU");
    assert_eq!(names(&plan(30)), ["b", "a"]);
    assert_eq!(layer_counts(&plan(30)), [0, 10, 20]);
}

#[test]
fn unified_memory_is_one_pool() {
    let mut case = Case::new(alike(130, 1004, 0), &[132 * 1024]);
    case.machine.host.budget = 128 * 1024 * MIB;
    assert!(case.plan().is_ok());
    case.integrate(0);
    assert_eq!(case.shortfall().device, HOST);

    case.survey = alike(100, 1004, 0);
    let planned = case.plan().unwrap();
    let (device, host) = (&planned.plan.devices[0], &planned.plan.host);
    assert_eq!(host.budget, case.machine.host.budget - device.total);
    assert_eq!(planned.booking().host, host.total + device.total);
}

#[test]
fn weights_and_state_that_fit_without_the_compute_buffer_are_refused() {
    let mut case = Case::new(alike(10, 80, 0), &[1020]);
    case.policy.dense = pool(&["a"]);
    assert_eq!(
        case.plan().unwrap_err().to_string(),
        "qwen does not fit policy \"split\": device \"a\" needs 1.0 GiB and has 1020.0 MiB, \
         20.0 MiB short.\nIt would fit with context = 7168, or kv = \"q8_0\"."
    );
    case.machine.devices[0].budget = 870 * MIB;
    assert_eq!(case.shortfall().kv, None);
    case.machine.devices[0].budget = 900 * MIB;
    assert_eq!(case.shortfall().kv, Some(KvType::Q4_0));
}

#[test]
fn a_missing_device_is_waited_for_and_a_wrong_pool_is_refused() {
    let mut case = Case::new(alike(2, 80, 0), &[1000]);
    case.policy.cold = pool(&["gone"]);
    assert!(matches!(case.plan(), Err(Refusal::Missing { device, .. }) if device == "gone"));
    case.policy.cold = None;
    for (dense, hot) in [
        (&[HOST, "a"], "a"),
        (&["a", "a"], "a"),
        (&["a", HOST], HOST),
    ] {
        (case.policy.dense, case.policy.hot) = (pool(dense), pool(&[hot]));
        assert!(matches!(case.plan(), Err(Refusal::Invalid(_))));
    }
}

#[test]
fn fill_takes_each_device_in_turn() {
    let mut case = Case::new(alike(12, 80, 0), &[1050, 1050]);
    case.policy.dense = pool(&["b", "a"]);
    assert_eq!(layer_counts(&case.plan().unwrap()), [0, 6, 6]);
    case.policy.dense_strategy = Strategy::Fill;
    let planned = case.plan().unwrap();
    assert_eq!(names(&planned), ["b", "a"]);
    assert_eq!(layer_counts(&planned), [0, 10, 2]);
}

#[test]
fn a_layer_too_big_for_any_device_is_spread() {
    let spread = |matrices: &[u64], budgets: &[u64]| {
        let layer = Sketch {
            matrices: matrices.to_vec(),
            state: 10,
            experts: 0,
        };
        let planned = Case::new(survey(&[layer]), budgets).plan().unwrap();
        assert_notes(&planned, "tensors of layer 0");
        assert_eq!(planned.placement.host_layers, 0);
    };
    spread(&[50, 50, 100, 100], &[250, 250]);
    // No cut of the row fits these: the first tensor belongs on the last device.
    spread(&[300, 90, 90], &[135, 135, 345]);
}

#[test]
fn the_largest_context_keeps_the_layers_on_the_gpu() {
    let mut case = Case::new(alike(10, 80, 0), &[1240]);
    case.settings.context = ContextLength::Max;
    let planned = case.plan().unwrap();
    assert_eq!(planned.plan.context, 2 * CONTEXT);
    assert_eq!(planned.placement.host_layers, 0);
    case.machine.devices[0].budget *= 10;
    assert_eq!(case.plan().unwrap().plan.context, 8 * CONTEXT);
}

#[test]
fn experts_stay_with_their_layers_where_all_fits() {
    let planned = Case::new(alike(10, 10, 160), &[1100, 1100]).plan().unwrap();
    assert_eq!(layer_counts(&planned), [0, 5, 5]);
    assert!(places(&planned).all(|place| place.layers == place.expert_layers));
    assert_eq!(planned.plan.host.cold, 0);
}

#[test]
fn the_dense_cut_leaves_room_for_experts() {
    let mut case = Case::new(alike(10, 80, 80), &[1000, 1000]);
    (case.policy.dense, case.policy.hot) = (pool(&["a", "b"]), pool(&["b"]));
    let planned = case.plan().unwrap();
    assert_eq!(layer_counts(&planned), [0, 9, 1]);
    assert_eq!(planned.plan.devices[1].expert_layers.len(), 10);
}

#[test]
fn layers_and_experts_share_devices_where_the_host_has_no_room_for_the_executor() {
    let mut case = Case::new(alike(4, 80, 160), &[500, 620]);
    (case.settings.mmap, case.machine.host.budget) = (false, 100 * MIB);
    let planned = case.plan().unwrap();
    let experts = places(&planned).map(|place| place.expert_layers.len());
    assert_eq!((experts.sum::<usize>(), planned.plan.host.cold), (4, 0));
    assert_eq!(planned.over_budget(), None);
}

#[test]
fn a_hot_budget_is_shared_by_the_pool_and_the_host_holds_the_rest() {
    let mut case = Case::new(alike(24, 5, 32), &[4000, 4000]);
    (case.policy.dense, case.policy.hot) = (pool(&[HOST]), pool(&["a", "b"]));
    case.policy.hot_budget = Some(300 * MIB);
    let caches = |planned: &Planned| -> Vec<u64> {
        let devices = planned.placement.devices.iter();
        devices.map(|device| device.hot_cache / MIB).collect()
    };
    let planned = case.plan().unwrap();
    assert_eq!(caches(&planned), [150, 150]);
    assert_eq!(planned.plan.host.cold, (24 * 32 - 300) * MIB);
    let mailboxes = 2 * planned.placement.devices[0].mailbox;
    assert!(mailboxes > 0);
    assert_eq!(planned.placement.pin.min, mailboxes + MIN_STAGING);
    assert_eq!(planned.placement.pin.max, mailboxes + (8 + 24 * 32) * MIB);

    case.policy.hot_strategy = Strategy::Fill;
    assert_eq!(caches(&case.plan().unwrap()), [300]);
    case.policy.hot_budget = Some(3 * MIB);
    assert_notes(&case.plan().unwrap(), "\"a\" caches no experts");
}

#[test]
fn cold_experts_go_down_the_list_and_then_stay_on_disk() {
    let mut case = Case::new(alike(10, 10, 160), &[400, 500, 1000]);
    (case.policy.dense, case.policy.hot) = (pool(&["a"]), pool(&[]));
    case.policy.cold = pool(&["b", "c", HOST]);
    case.policy.cold_min_memory = 600 * MIB;
    case.machine.host.budget = 300 * MIB;
    let planned = case.plan().unwrap();
    assert_eq!(names(&planned), ["a", "c"]);
    assert_notes(&planned, "\"b\" is passed over for cold experts");
    assert_notes(&planned, "stay mapped");
    let host = &planned.plan.host;
    // A prefill passes its experts through three buffers of four.
    assert_eq!(planned.plan.devices[1].cold, 870 * MIB);
    assert_eq!(
        (host.total, host.cold + host.mapped),
        (300 * MIB, 730 * MIB)
    );

    case.settings.mmap = false;
    let shortfall = case.shortfall();
    assert!(shortfall.device == HOST && shortfall.mmap);
}

#[test]
fn a_right_measurement_changes_nothing() {
    for budget in [1000, 3000] {
        let mut case = Case::new(alike(10, 10, 160), &[budget]);
        case.machine.host.budget = 300 * MIB;
        case.survey.lazy = 900 * MIB;
        let planned = case.plan().unwrap();
        // The engine counts a lazy table among the host's weights.
        let mut usage = usage(&planned);
        usage.host.weights += case.survey.lazy;
        usage.host.cold -= case.survey.lazy;
        let measured = planned.measured(&usage);
        assert_eq!(measured, planned);
        assert_eq!(
            Margins::default().check("m", &planned, &usage),
            Ok(Some(measured))
        );
    }
}

#[test]
fn a_dry_run_that_passes_a_budget_leads_to_a_plan_with_room_for_it() {
    let case = Case::new(alike(10, 10, 160), &[1000]);
    let dry_run = |planned: &Planned| {
        let mut usage = usage(planned);
        usage.devices[0].compute += 100 * MIB;
        usage
    };
    let mut margins = Margins::default();
    let first = case.plan().unwrap();
    assert_eq!(margins.check("m", &first, &dry_run(&first)), Ok(None));
    let second = case.plan_with(&margins).unwrap();
    let measured = margins
        .check("m", &second, &dry_run(&second))
        .unwrap()
        .unwrap();
    assert_eq!(measured.booking().devices["a"], first.plan.devices[0].total);
}

#[test]
fn dry_runs_that_keep_passing_a_budget_end_in_an_error() {
    let (case, mut margins) = (Case::new(alike(10, 10, 160), &[1000]), Margins::default());
    let outcomes = (1..=4).map(|round| {
        let planned = case.plan_with(&margins).unwrap();
        let mut usage = usage(&planned);
        usage.devices[0].compute += round * 100 * MIB;
        margins.check("m", &planned, &usage)
    });
    let [Ok(None), Ok(None), Ok(None), Err(error)] = &outcomes.collect::<Vec<_>>()[..] else {
        panic!("it should give up at the fourth");
    };
    assert!(
        error.starts_with("m does not fit: a dry run took"),
        "{error}"
    );
}
