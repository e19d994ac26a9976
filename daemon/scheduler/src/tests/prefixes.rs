use super::world::{Kind, World};
use crate::Token;

fn text(system: usize, own: Token, length: usize) -> Vec<Token> {
    [vec![9; system], vec![own; length]].concat()
}

const KINDS: [Kind; 3] = [Kind::Attention, Kind::Window(6), Kind::Recurrent];

#[test]
fn conversations_with_one_system_text_share_it_and_each_go_on_from_their_own_end() {
    for kind in KINDS {
        let mut world = World::new(kind, 4096, 1, 64);
        let mut conversations = [text(200, 10, 40), text(200, 11, 40)];
        world.partings = vec![200];
        for turn in 0..6 {
            let conversation = &mut conversations[turn % 2];
            let seen = world.answer(conversation, 5);
            let all_but_the_new = [0, 200]
                .get(turn)
                .copied()
                .unwrap_or(conversation.len() - 2);
            assert_eq!(seen.cached, Some(all_but_the_new), "{kind:?}, turn {turn}");
            *conversation = [&seen.tokens[..], &[12]].concat();
        }
    }
}

#[test]
fn a_regenerated_answer_and_an_edited_message_resume_where_they_part() {
    for kind in KINDS {
        let mut world = World::new(kind, 4096, 1, 64);
        world.partings = vec![60];
        world.answer(&text(60, 10, 100), 30);
        assert_eq!(
            world.answer(&text(60, 10, 100), 30).cached,
            Some(159),
            "{kind:?}"
        );
        assert_eq!(
            world.answer(&text(60, 11, 5), 30).cached,
            Some(60),
            "{kind:?}"
        );
    }
}

#[test]
fn a_parting_that_nobody_foresaw_is_read_only_twice() {
    let mut world = World::new(Kind::Recurrent, 4096, 1, 64);
    let cached = [10, 11, 12].map(|own| world.answer(&text(100, own, 50), 1).cached.unwrap());
    assert_eq!(cached, [0, 0, 100]);
}

#[test]
fn short_requests_do_not_cost_a_long_conversation_its_sequence() {
    for kind in KINDS {
        let mut world = World::new(kind, 4096, 1, 64);
        let long = world.answer(&text(10, 10, 3000), 2).tokens.clone();
        for own in 11..31 {
            world.answer(&text(10, own, 32), 2);
        }
        assert_eq!(world.answer(&long, 1).cached, Some(3011), "{kind:?}");
    }
}

#[test]
fn requests_that_arrive_together_read_and_hold_their_prefix_once() {
    for kind in KINDS {
        // Twice the prefix would not fit.
        let mut world = World::new(kind, 3000, 4, 64);
        world.submit(&text(2000, 0, 0), 10, 4);
        let together = world.drain().iter().map(|step| step.inputs.len()).max();
        assert_eq!(
            (world.tokens_run, together),
            (1999 + 4 * 10, Some(4)),
            "{kind:?}"
        );

        let mut world = World::new(kind, 3000, 4, 64);
        for own in 10..14 {
            world.submit(&text(2000, own, 50), 1, 1);
        }
        world.drain();
        assert_eq!((world.tokens_run, world.held()), (2200, 2200), "{kind:?}");
    }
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
