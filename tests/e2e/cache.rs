//! The expert cache on a real model's routing.

use berth_api::CacheCounts;
use berth_store::ModelFiles;
use berth_tests::prompts::{ANSWER_LENGTHS, UNSEEN, WARM_UP};
use berth_tests::{Daemon, GRANITE, Lent, real_model};
use serde_json::json;

use crate::tiny::{CHAT, chat};

/// The hit rate over these prompts and their answers, and the uploads for each token.
fn measure(daemon: &Daemon, prompts: &[&str], answer_tokens: u32) -> (f64, f64) {
    let totals = || {
        let model = daemon.model("granite");
        let CacheCounts {
            uses,
            hits,
            uploads,
        } = model.cache.unwrap();
        [uses, hits, uploads, model.tokens].map(|count| count as f64)
    };
    let before = totals();
    for prompt in prompts {
        let messages = json!([{ "role": "system", "content": "Be helpful." }, { "role": "user", "content": prompt }]);
        let request = chat(
            "granite",
            json!({ "messages": messages, "max_tokens": answer_tokens, "stream": true }),
        );
        let mut events = daemon.api().post(CHAT, &request).events();
        assert!(events.by_ref().count() > 0 && events.done);
    }
    let after = totals();
    let [uses, hits, uploads, tokens] = [0, 1, 2, 3].map(|index| after[index] - before[index]);
    (hits / uses, uploads / tokens)
}

#[test]
#[ignore = "needs Granite"]
fn granite_with_half_of_its_experts_hot_beats_a_frozen_cache_and_restarts_warm() {
    let (path, a, b) = (real_model(GRANITE, "Q4_K_M"), Lent::start(), Lent::start());
    let files = ModelFiles::open(&path).unwrap();
    let experts: u64 = files
        .tensors()
        .iter()
        .filter(|tensor| tensor.name.contains("_exps."))
        .map(|tensor| tensor.bytes)
        .sum();
    let config = |heat| {
        format!(
            "{}{}[policies.half]\ndense = [\"host\"]\nhot = [\"a\", \"b\"]\nhot_budget = \"{}B\"
         heat = \"{heat}\"
         [models.granite]\npath = {path:?}\npolicy = \"half\"\ncontext = 2048\nthreads = 1",
            a.config("a", "1GiB"),
            b.config("b", "160MiB"),
            experts / 2,
        )
    };
    let mut daemon = Daemon::start(&config("adaptive"));
    let plan = daemon.load("granite").plan.unwrap();
    assert!(
        plan.devices.len() == 2
            && plan.devices.iter().map(|place| place.hot).sum::<u64>() <= experts / 2
    );

    // One step each, so the cache is as it was loaded.
    let first_step = |daemon: &Daemon| {
        measure(
            daemon,
            &["Name three rivers of South America and the seas that they reach."],
            1,
        )
        .0
    };
    let cold = first_step(&daemon);
    measure(&daemon, &WARM_UP, 256);
    // Frozen, it is a fixed profile of the warm-up. tests/executor compares it with LRU too.
    let [frozen, live] = ["frozen", "adaptive"].map(|heat| {
        daemon.site.write_config(&config(heat));
        daemon.ctl(&["reload"]).success();
        ANSWER_LENGTHS.map(|length| measure(&daemon, &UNSEEN, length as u32))
    });
    daemon.stop();
    daemon.start_again();
    daemon.load("granite");
    let warm = first_step(&daemon);

    println!("first step {cold:.3} cold and {warm:.3} after a restart");
    for ((length, (fixed, _)), (rate, uploads)) in ANSWER_LENGTHS.iter().zip(frozen).zip(live) {
        println!("{length} tokens: {rate:.3} with {uploads:.2} uploads a token, {fixed:.3} frozen");
        assert!(rate >= fixed + 0.03 && uploads <= 4.0);
    }
    assert!(cold < 0.55 && warm > 0.65);
}
