//! Costly requests, and what the other clients of the same daemon see of them.

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use berth_api::ModelState;
use berth_test_models::Spec;
use berth_test_models::tokenizer::{CONTROL, byte_tokens};
use berth_tests::extremes::{KINDS, extreme, holding, recursive, with_schema, with_tools};
use berth_tests::{Daemon, MIB, Site, heap_memory, peak_memory, signal, wait_for};
use nix::sys::signal::Signal;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::dialects::{Api, daemon_with_tools, with};
use crate::tiny::{self, CHAT, chat, keep_busy};

const COUNT: &str = "/v1/messages/count_tokens";
/// As docs/api.md states it.
const SUPERVISOR: u64 = 640 * MIB;

fn counting(text: String) -> Value {
    json!({ "model": "a", "messages": [{ "role": "user", "content": text }] })
}

fn send(daemon: &Daemon, route: &str, request: &Value) -> UnixStream {
    daemon
        .api()
        .send("POST", route, request.to_string().as_bytes())
}

/// Meanwhile one client streams and another asks again and again, on one worker that must live.
fn among_others(daemon: &Daemon, work: impl FnOnce(&dyn Fn())) {
    let (worker, expected) = (
        daemon.load("a").pid,
        tiny::answer(daemon, "a")["usage"]["completion_tokens"].clone(),
    );
    let (is_over, steps) = (AtomicBool::new(false), [0, 0].map(AtomicUsize::new));
    let goes_on = |who: usize| {
        steps[who].fetch_add(1, Ordering::Relaxed);
        !is_over.load(Ordering::Relaxed)
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while goes_on(0) {
                // A short one, so that its context does not slow the test.
                for event in keep_busy(daemon, "a").take(2000).take_while(|_| goes_on(0)) {
                    assert!(event["choices"].is_array(), "{event}");
                }
            }
        });
        scope.spawn(|| {
            while goes_on(1) {
                assert_eq!(
                    tiny::answer(daemon, "a")["usage"]["completion_tokens"],
                    expected
                );
            }
        });
        let both_go_on = || {
            for count in &steps {
                let before = count.load(Ordering::Relaxed);
                wait_for("the others", || {
                    (count.load(Ordering::Relaxed) > before + 1).then_some(())
                });
            }
        };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&both_go_on)));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert_eq!(daemon.model("a").pid, worker);
}

#[test]
fn others_go_on_while_requests_come_at_and_around_every_limit() {
    let daemon = daemon_with_tools();
    let mut random = SmallRng::seed_from_u64(13);
    among_others(&daemon, |others_go_on| {
        for kind in (0..KINDS).chain(0..KINDS) {
            let (route, request) = extreme(kind, "a", &mut random);
            let client = send(&daemon, route, &request);
            others_go_on();
            // Half of the clients leave.
            if random.random() {
                let reply = berth_tests::Response::read(client);
                let (status, text) = (reply.status, reply.text());
                assert!(
                    [200, 400, 413].contains(&status),
                    "{kind}: {status} {text:.300}"
                );
            }
        }
    });
    assert!(peak_memory(daemon.pid()) < SUPERVISOR);
    wait_for("every sandbox to end", || {
        daemon.sandboxes().is_empty().then_some(())
    });
}

#[test]
fn an_ambiguous_pattern_and_a_recursive_schema_are_answered() {
    let daemon = tiny::daemon();
    let ask = |schema, bias: &str| {
        let bias = Value::from_iter(bias.bytes().map(|byte| (byte.to_string(), 100)));
        let extra = json!({ "max_tokens": 200, "logit_bias": bias });
        Api::Chat
            .ask(&daemon, &with(chat("a", with_schema(schema)), extra))
            .text
    };
    among_others(&daemon, |_| {
        let text = ask(
            holding(json!({ "type": "string", "pattern": "^([a-z]*,?){1,50}$" })),
            "a",
        );
        assert!(text.ends_with(&"a".repeat(100)), "{text}");
        let text = ask(recursive(4), "{");
        assert!(text.matches("\"left\"").count() > 8, "{text}");
    });
}

/// However long a request's preparation takes, as a stopped one does.
#[test]
fn nobody_waits_for_a_preparation_and_it_ends_with_its_client() {
    let daemon = daemon_with_tools();
    daemon.load("a");
    for (route, request) in [
        (CHAT, chat("a", with_tools(1024, 256))),
        (COUNT, counting("a".repeat(8_000_000))),
    ] {
        let client = send(&daemon, route, &request);
        let is_large = |&pid: &u32| heap_memory(pid) > 30 * MIB;
        let sandbox = wait_for("its sandbox", || {
            daemon.sandboxes().into_iter().find(is_large)
        });
        signal(sandbox, Signal::SIGSTOP);
        drop(keep_busy(&daemon, "a"));
        tiny::answer(&daemon, "a");
        drop(client);
        wait_for("the cancels", || {
            (daemon.model("a").active == 0).then_some(())
        });
        signal(sandbox, Signal::SIGCONT);
        wait_for("its end", || {
            (!daemon.sandboxes().contains(&sandbox)).then_some(())
        });
    }
}

fn daemon_of(spec: Spec) -> Daemon {
    let site = Site::new(&tiny::table("a"));
    spec.write(site.path("tiny.gguf"));
    site.start()
}

#[test]
fn a_word_that_overflows_the_tokenizers_stack_fails_alone() {
    let mut tokens = [byte_tokens(), CONTROL.map(String::from).into()].concat();
    tokens.push("Z".repeat(64));
    let keys = vec![
        ("tokenizer.ggml.pre", "gpt-4o".into()),
        ("tokenizer.ggml.tokens", tokens.into()),
    ];
    let daemon = daemon_of(Spec {
        vocabulary: 260,
        keys,
        ..tiny::spec()
    });
    among_others(&daemon, |_| {
        for length in [250_000, 2_000_000] {
            let request = with(counting("Z".repeat(length)), json!({ "max_tokens": 1 }));
            let message = daemon.api().post(CHAT, &request).error(400);
            assert!(message.contains("token"), "{message}");
        }
    });
}

#[test]
fn a_template_without_end_is_named() {
    for endless in [
        "{% for i in range(10000000000) %}a{% endfor %}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
    ] {
        let daemon = daemon_of(Spec {
            chat_template: Some(endless.into()),
            ..tiny::spec()
        });
        let worker = daemon.load("a").pid.unwrap();
        let message = daemon.api().post(CHAT, &chat("a", json!({}))).error(400);
        assert!(message.contains("template"), "{message}");
        daemon
            .api()
            .post(tiny::COMPLETIONS, &json!({ "model": "a", "prompt": "hi" }))
            .json(200);
        assert!(daemon.model("a").pid == Some(worker) && peak_memory(worker) < 400 * MIB);
    }
}

#[test]
fn answers_and_bodies_keep_to_one_bound_and_their_memory_is_given_back() {
    let daemon = tiny::daemon();
    let large = chat(
        "a",
        json!({ "n": 128, "logprobs": true, "top_logprobs": 20, "max_tokens": 1000, "ignore_eos": true }),
    );
    assert!(
        daemon
            .api()
            .post(CHAT, &large)
            .error(400)
            .contains("80.0 MiB")
    );

    let unread = Vec::from_iter((0..10).map(|_| {
        send(
            &daemon,
            CHAT,
            &with(large.clone(), json!({ "stream": true })),
        )
    }));
    let metadata = chat(
        "a",
        json!({ "metadata": { "a": vec![json!({ "a": 0 }); 1_000_000] } }),
    );
    thread::scope(|scope| {
        for _ in 0..4 {
            scope
                .spawn(|| assert!([413, 429].contains(&daemon.api().post(CHAT, &metadata).status)));
        }
    });
    wait_for("the unread streams to be ended", || {
        let model = daemon.model("a");
        (model.active + model.queued < 9).then_some(())
    });
    drop(unread);
    tiny::answer(&daemon, "a");
    assert!(peak_memory(daemon.pid()) < SUPERVISOR);
    wait_for("memory to be given back", || {
        (heap_memory(daemon.pid()) < 40 * MIB).then_some(())
    });
}

#[test]
fn a_stopped_worker_with_pinned_memory_holds_up_no_other_model() {
    let table = |name| format!("models.{name} = {{ path = \"m.gguf\", threads = 1 }}\n");
    let site = Site::new(&format!(
        "limits.hang = \"1h\"\nhost.pin_cap = \"6MiB\"\n{}{}",
        table("a"),
        table("b")
    ));
    Spec::moe().write(site.path("m.gguf"));
    let daemon = site.start();
    let stopped = daemon.load("a").pid.unwrap();
    wait_for("its pins", || {
        (berth_tests::vm_lck(stopped) > 4 * MIB).then_some(())
    });
    signal(stopped, Signal::SIGSTOP);
    tiny::answer(&daemon, "b");
    let other = daemon.model("b");
    assert_eq!(other.state, ModelState::Ready);
    assert!(berth_tests::vm_lck(stopped) + berth_tests::vm_lck(other.pid.unwrap()) <= 6 * MIB);
    signal(stopped, Signal::SIGCONT);
}

#[test]
fn the_smallest_allowance_holds_the_grammar_of_the_largest_vocabulary() {
    let daemon = daemon_of(Spec {
        vocabulary: 262_144,
        width: 32,
        ..tiny::spec()
    });
    let request = chat("a", with_schema(holding(json!({ "const": 1 }))));
    // The second finds the trie of tokens in the fork server.
    for _ in 0..2 {
        let said = Api::Chat.ask(
            &daemon,
            &with(request.clone(), json!({ "max_tokens": 100 })),
        );
        assert_eq!(
            serde_json::from_str(&said.text).ok(),
            Some(json!({ "a": 1 }))
        );
    }
}
