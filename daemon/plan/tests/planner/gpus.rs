//! The batch, models that nearly fit, operations that a card lacks, and memory that it shares.

use berth_plan::{ContextLength, DeviceKind, Margins, PIPELINED_BATCHES, Usage};

use crate::cases::usage;
use crate::fixtures::*;

/// 48 layers with 7,680 MiB of experts, on cards of these budgets.
fn moe(budgets: &[u64], more_at_large_batch: u64) -> Case {
    Case::new(
        with_large_batch(alike(48, 10, 160), more_at_large_batch),
        budgets,
    )
}

#[test]
fn the_batch_grows_as_far_as_the_cache_can_pay_for_it() {
    let batch = |more| moe(&[4000], more).plan().unwrap().plan.batch;
    assert_eq!([10, 200, 600, 2000].map(batch), [4096, 2048, 1024, 512]);
    assert_notes(&moe(&[4000], 200).plan().unwrap(), "batches of 2048 tokens");
}

#[test]
fn a_larger_batch_needs_a_local_gpu_and_never_breaks_up_a_model_that_fits() {
    let batch = |case: &Case| case.plan().unwrap().plan.batch;
    assert_eq!(batch(&moe(&[], 10)), 512);
    assert_eq!(batch(&moe(&[20_000], 10)), 2048);
    assert_eq!(batch(&moe(&[9170], 90)), 512);

    let mut lent = moe(&[4000], 10);
    lent.policy.dense = pool(&["a"]);
    lent.machine.devices[0].kind = DeviceKind::Remote;
    assert_eq!(batch(&lent), 512);
    lent.settings.batch = Some(2048);
    assert_eq!(batch(&lent), 2048);
}

#[test]
fn a_dry_run_that_shows_a_large_batch_to_cost_far_more_leads_to_the_usual_one() {
    let (case, mut margins) = (moe(&[4000], 10), Margins::default());
    let planned = case.plan().unwrap();
    let mut usage = usage(&planned);
    usage.devices[0].compute *= 5;
    assert_eq!(margins.check("m", &planned, &usage), Ok(None));
    assert_eq!(case.plan_with(&margins).unwrap().plan.batch, 512);
}

#[test]
fn buffers_that_a_dry_run_finds_pinned_raise_the_least_lease() {
    let planned = moe(&[4000], 10).plan().unwrap();
    let pinned_buffers = planned.placement.pin.min + 10 * MIB;
    let measured = planned.measured(&Usage {
        pinned_buffers,
        ..usage(&planned)
    });
    assert_eq!(measured.placement.pin.min, pinned_buffers + 2 * MIB);
}

#[test]
fn a_model_that_nearly_fits_keeps_most_layers_whole() {
    let whole_layers = |budgets: &[u64], percent: u64| {
        let mut case = moe(budgets, 10);
        case.policy.hot_budget = Some(7680 * MIB * percent / 100);
        let planned = case.plan().unwrap();
        let hot: u64 = places(&planned).map(|place| place.hot).sum();
        assert_eq!(Some(hot), case.policy.hot_budget);
        assert_eq!(planned.measured(&usage(&planned)), planned);
        assert!(places(&planned).all(|it| {
            it.expert_layers
                .iter()
                .all(|layer| it.layers.contains(layer))
        }));
        places(&planned)
            .map(|it| it.expert_layers.len())
            .sum::<usize>()
    };
    assert_eq!(
        [70, 85, 94, 99].map(|percent| whole_layers(&[20_000], percent)),
        [0, 19, 36, 46]
    );
    assert!(whole_layers(&[5500, 5500], 94) >= 32);
}

#[test]
fn batches_follow_each_other_through_cards_that_hold_the_whole_model() {
    let shape = |budgets: &[u64]| moe(budgets, 10).plan().unwrap().placement.shape;
    assert_eq!(
        shape(&[6000, 6000]).longest_step(),
        PIPELINED_BATCHES * 2048
    );
    assert!(!shape(&[20_000, 6000]).pipelined && !shape(&[3000, 3000]).pipelined);
}

#[test]
fn a_card_that_lacks_an_operation_keeps_its_layers_and_gets_no_experts() {
    for budget in [4000, 20_000] {
        let (case, mut margins) = (moe(&[budget], 10), Margins::default());
        let planned = case.plan().unwrap();
        let refusals = vec![("a".to_owned(), "GLU".to_owned())];
        assert_eq!(
            margins.check(
                "m",
                &planned,
                &Usage {
                    refusals,
                    ..usage(&planned)
                }
            ),
            Ok(None)
        );
        let planned = case.plan_with(&margins).unwrap();
        let device = &planned.placement.devices[0];
        assert!(
            device.dense_layers == 49
                && device.expert_layers.is_empty()
                && !device.serves_executor()
        );
        assert_notes(&planned, "\"a\" gets no experts: it cannot run GLU.");
    }
}

#[test]
fn on_unified_memory_the_gpu_and_the_pins_together_stay_within_ram() {
    let mut case = moe(&[6000], 10);
    case.integrate(0);
    case.machine.host.budget = 7000 * MIB;
    let planned = case.plan().unwrap();
    assert!(planned.plan.host.mapped > 0 && planned.plan.pin > 500 * MIB);
    assert!(planned.plan.devices[0].total + planned.plan.pin <= case.machine.host.budget);
    assert_eq!(
        planned.placement.pinnable_experts,
        Some(planned.plan.host.cold)
    );
}

#[test]
fn what_the_firmware_has_set_aside_costs_the_host_nothing() {
    let mut case = moe(&[10_000], 10);
    case.integrate(0);
    case.machine.host.budget = 2000 * MIB;
    assert!(case.plan().unwrap().plan.host.mapped > 0);
    case.machine.devices[0].dedicated = 8000 * MIB;
    let planned = case.plan().unwrap();
    let (device, host) = (&planned.plan.devices[0], &planned.plan.host);
    assert_eq!((device.expert_layers.len(), host.mapped), (48, 0));
    assert_eq!(
        planned.booking().host,
        host.total + device.total - 8000 * MIB
    );
    assert_notes(&planned, "that the firmware has set aside");
}

#[test]
fn the_largest_context_puts_no_more_on_disk_and_leaves_half_of_the_cache() {
    let plan = |context, host| {
        let mut case = Case::new(alike(48, 10, 160), &[5000]);
        (case.settings.context, case.machine.host.budget) = (context, host * MIB);
        case.plan().unwrap().plan
    };
    let [default, max] = [ContextLength::Default, ContextLength::Max].map(|it| plan(it, 65536));
    assert!(max.context > 16384 && 2 * max.devices[0].hot >= default.devices[0].hot);
    let [default, max] = [ContextLength::Default, ContextLength::Max].map(|it| plan(it, 2000));
    assert!(
        default.host.mapped > 0
            && max.host.mapped == default.host.mapped
            && max.context == default.context
    );
}

#[test]
fn a_card_with_little_room_gets_a_smaller_stream() {
    let stream = |budget| {
        let mut case = Case::new(alike(48, 10, 160), &[budget]);
        let experts = case
            .survey
            .layers
            .iter_mut()
            .filter_map(|it| it.experts.as_mut());
        experts.for_each(|it| it.count = 160);
        case.plan().unwrap().placement.devices[0].stream / MIB
    };
    assert_eq!([4000, 1680, 1500].map(stream), [96, 50, 0]);
}

#[test]
fn the_default_context_is_the_largest_that_costs_only_slots() {
    // Each 8,192 tokens take 20 MiB of state in each of the 12 layers.
    let plan = |context, card, host| {
        let mut case = Case::new(alike(12, 100, 1600), &[card]);
        case.survey.trained_context = 1 << 18;
        (case.settings.context, case.machine.host.budget) = (context, host * MIB);
        case.plan().unwrap().plan
    };
    for (why, card, host, context) in [
        ("the most", 40_000, 65_536, 65_536),
        ("a tenth of the card", 9600, 65_536, 32_768),
        ("the least", 3000, 65_536, 16_384),
        ("every expert stays on the card", 21_000, 65_536, 18_944),
        ("no more on disk", 9600, 2000, 16_384),
    ] {
        let [default, least] =
            [ContextLength::Default, ContextLength::Tokens(16_384)].map(|it| plan(it, card, host));
        assert_eq!(default.context, context, "{why}");
        assert_eq!(default.host.mapped, least.host.mapped, "{why}");
        assert_eq!(default.host.cold == 0, least.host.cold == 0, "{why}");
    }
}
