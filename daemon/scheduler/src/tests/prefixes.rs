use super::world::{Kind, World};
use crate::Token;

fn text(system: usize, own: Token, length: usize) -> Vec<Token> {
    [vec![9; system], vec![own; length]].concat()
}

#[test]
fn a_sequence_that_cannot_go_back_is_not_wiped_for_a_prefix_that_it_cannot_give() {
    for kind in [Kind::Recurrent, Kind::Window(6)] {
        let mut world = World::new(kind, 4096, 4, 64);
        let mut conversations = [text(200, 10, 40), text(200, 11, 40)];
        for turn in 0..6 {
            let conversation = &mut conversations[turn % 2];
            let seen = world.answer(conversation, 5);
            let all_but_the_new = if turn < 2 { 0 } else { conversation.len() - 2 };
            assert_eq!(seen.cached, Some(all_but_the_new), "{kind:?}, turn {turn}");
            *conversation = [&seen.tokens[..], &[12]].concat();
        }
    }
}

#[test]
fn an_edited_prompt_resumes_as_far_back_as_the_memory_can_go() {
    for (kind, near, far) in [
        (Kind::Attention, 98, 60),
        (Kind::Window(6), 98, 0),
        (Kind::Recurrent, 0, 0),
    ] {
        let cached = |shared| {
            let mut world = World::new(kind, 4096, 1, 64);
            world.answer(&text(100, 0, 0), 1);
            world.answer(&text(shared, 10, 5), 1).cached.unwrap()
        };
        assert_eq!([cached(98), cached(60)], [near, far], "{kind:?}");
    }
}

#[test]
fn a_short_shared_prefix_does_not_cost_a_long_conversation_its_sequence() {
    let mut world = World::new(Kind::Attention, 4096, 2, 64);
    world.answer(&text(10, 10, 300), 1);
    assert_eq!(world.answer(&text(10, 11, 50), 1).cached, Some(0));
    assert_eq!(world.answer(&text(10, 10, 310), 1).cached, Some(310));
}

#[test]
fn the_stalest_prefix_makes_room() {
    let mut world = World::new(Kind::Attention, 256, 4, 64);
    for own in [10, 11, 10, 12] {
        world.answer(&text(0, own, 100), 1);
    }
    assert_eq!(world.answer(&text(0, 10, 100), 1).cached, Some(99));
    assert_eq!(world.answer(&text(0, 11, 100), 1).cached, Some(0));
}
