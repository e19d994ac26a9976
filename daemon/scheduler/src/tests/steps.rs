use berth_plan::{ContextShape, KvType};

use super::world::{Kind, World};
use crate::{Step, StepKind};

fn counts(step: &Step) -> (StepKind, Vec<usize>) {
    let counts = step.inputs.iter().map(|input| input.tokens.len());
    (step.kind, counts.collect())
}

#[test]
fn many_streams_decode_and_a_short_prompt_prefills() {
    let mut world = World::new(Kind::Attention, 4096, 16, 64);
    world.submit(&[1, 2], 3, 16);
    let steps = Vec::from_iter(world.drain().iter().map(counts));
    let decode = (StepKind::Decode, vec![1; 16]);
    assert_eq!(
        steps,
        [(StepKind::Prefill, vec![2; 16]), decode.clone(), decode]
    );

    world.submit(&[5], 1, 1);
    assert_eq!(counts(&world.drain()[0]), (StepKind::Prefill, vec![1]));
}

#[test]
fn a_prompt_gets_a_quarter_of_the_batch_while_an_answer_streams() {
    let mut world = World::new(Kind::Attention, 4096, 2, 64);
    world.submit(&[1], 3, 1);
    world.step();
    world.submit(&[2; 150], 1, 1);
    let steps = Vec::from_iter(world.drain().iter().map(|step| counts(step).1));
    assert_eq!(steps, [&[1, 16][..], &[1, 16], &[64], &[54]]);
}

#[test]
fn a_pipeline_takes_four_batches_in_a_step_unless_an_answer_streams() {
    let shape = ContextShape {
        context: 4096,
        parallel: 2,
        sequences: 2,
        kv: KvType::F16,
        batch: 64,
        pipelined: true,
    };
    let mut world = World::of_shape(Kind::Attention, shape);
    world.submit(&[1], 2, 1);
    world.step();
    world.submit(&[2; 300], 1, 1);
    let steps = Vec::from_iter(world.drain().iter().map(|step| counts(step).1));
    assert_eq!(steps, [&[1, 16][..], &[256], &[28]]);
}

#[test]
fn a_full_context_preempts_the_newest_request() {
    let mut world = World::new(Kind::Attention, 512, 2, 64);
    let [old, new] = [10, 11].map(|own| world.submit(&[own; 20], 400, 1));
    world.drain();
    assert!(world.requests[&old].ended < world.requests[&new].ended);
    // The newest had run 255 tokens when the two no longer fitted.
    assert_eq!(world.tokens_run, 2 * 419 + 256);
}

#[test]
fn a_large_batch_of_inputs_holds_up_neither_a_later_request_nor_a_running_one() {
    for input in [&[1][..], &[1; 30]] {
        let mut world = World::new(Kind::Recurrent, 4096, 4, 64);
        let running = world.submit(&[2], 10, 1);
        world.step();
        world.submit(input, 0, 2000);
        let later = world.submit(&[3], 10, 1);
        world.drain();
        for id in [running, later] {
            assert!(world.requests[&id].ended < Some(30));
        }
    }
}

#[test]
fn a_request_whose_token_is_late_sits_steps_out() {
    let mut world = World::new(Kind::Attention, 4096, 4, 64);
    let slow = world.submit(&[1, 2], 5, 1);
    world.is_late = true;
    world.step();
    world.is_late = false;
    let other = world.submit(&[3], 5, 1);
    let steps = Vec::from_iter((0..6).map(|_| world.step().unwrap().inputs.len()));
    assert_eq!(
        (steps, world.requests[&other].ended.is_some()),
        (vec![1, 1, 1, 1, 1, 0], true)
    );
    world.drain();
    assert_eq!(world.requests[&slow].tokens.len(), 7);
}
