//! Clients that never pause, while the policy is edited and workers are killed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use berth_api::control::RELOAD;
use berth_test_models::{Family, Spec};
use berth_tests::{Daemon, Lent, MIB, Site, descriptors, heap_memory, signal, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::tiny::{CHAT, chat};

const CLIENTS: usize = 8;
const PARALLEL: usize = 4;
const TOKENS: usize = 12;
const TIME_LIMIT: Duration = Duration::from_secs(900);
/// The edit from the second to the third has to wait for the old worker, which holds `d`. The
/// others have room beside it.
const POLICIES: [&str; 3] = [
    r#"{ dense = ["host"], hot = [] }"#,
    r#"{ dense = ["d"], hot = ["d"] }"#,
    r#"{ dense = ["host"], hot = ["d"], hot_budget = "768KiB" }"#,
];

struct Soak {
    daemon: Daemon,
    lent: Lent,
    edits: usize,
}

#[derive(Default)]
struct Tally {
    /// Of the model that is edited, and of the bystander.
    answered: [AtomicUsize; 2],
    /// When each was sent.
    failed: Mutex<Vec<Instant>>,
    is_over: AtomicBool,
}

/// The clients must stop even if the operator's part panics.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn config(lent: &Lent, edits: usize) -> String {
    let model = format!("path = \"m.gguf\"\nthreads = 1\ncontext = 512\nparallel = {PARALLEL}");
    format!(
        "policies.p = {}\n{}[models.edited]\n{model}\npolicy = \"p\"\n[models.bystander]\n{model}",
        POLICIES[edits % POLICIES.len()],
        lent.config("d", "256MiB"),
    )
}

/// A whole answer, or the message of its error. Anything else panics.
fn ask(daemon: &Daemon, model: &str, stream: bool) -> Result<(), String> {
    let mut extra = json!({ "max_tokens": TOKENS, "ignore_eos": true, "stream": stream });
    if stream {
        extra["stream_options"] = json!({ "include_usage": true });
    }
    let response = daemon.api().post(CHAT, &chat(model, extra));
    let last: Value = match response.status {
        200 if stream => {
            let mut events = response.events();
            let last = events.by_ref().last().unwrap();
            assert_eq!(events.done, last["error"].is_null(), "{last}");
            last
        }
        status => response.json(status),
    };
    if let Some(message) = last["error"]["message"].as_str() {
        return Err(message.into());
    }
    assert_eq!(last["usage"]["completion_tokens"], TOKENS, "{last}");
    Ok(())
}

impl Tally {
    fn keep_asking(&self, daemon: &Daemon, client: usize) {
        for turn in (client..).take_while(|_| !self.is_over.load(Relaxed)) {
            let (model, sent) = (usize::from(turn.is_multiple_of(5)), Instant::now());
            match ask(
                daemon,
                ["edited", "bystander"][model],
                turn.is_multiple_of(2),
            ) {
                Ok(()) => _ = self.answered[model].fetch_add(1, Relaxed),
                Err(error) => {
                    let cause = "edited stopped answering: its worker was killed by SIGKILL";
                    assert!(error.starts_with(cause), "{error}");
                    self.failed.lock().unwrap().push(sent);
                }
            }
        }
    }

    /// Until the newest worker has answered, whatever the one before it still had.
    fn let_answers_pass(&self) {
        let goal = self.answered[0].load(Relaxed) + 2 * CLIENTS;
        wait_for("answers", || {
            (self.answered[0].load(Relaxed) > goal).then_some(())
        });
    }

    fn total(&self) -> usize {
        self.answered.iter().map(|count| count.load(Relaxed)).sum()
    }
}

impl Soak {
    fn run(&mut self, requests: usize, edits: usize, kills: usize) {
        let (daemon, tally, start) = (&self.daemon, &Tally::default(), Instant::now());
        let worker = || daemon.model("edited").pid.unwrap();
        let mut blows = Vec::new();
        thread::scope(|scope| {
            let _ending = Ending(&tally.is_over);
            for client in 0..CLIENTS {
                scope.spawn(move || tally.keep_asking(daemon, client));
            }
            for edit in 0..edits {
                tally.let_answers_pass();
                // Every other kill falls in the middle of a reload.
                if (edit + 1) * kills / edits > blows.len() {
                    signal(worker(), Signal::SIGKILL);
                    blows.push(Instant::now());
                    if blows.len().is_multiple_of(2) {
                        tally.let_answers_pass();
                    }
                }
                let old = daemon.model("edited").pid;
                self.edits += 1;
                daemon.site.write_config(&config(&self.lent, self.edits));
                daemon.control().post(RELOAD, &Value::Null).json(200);
                let new = daemon.model("edited");
                let on_host = !new.plan.as_ref().unwrap().host.layers.is_empty();
                assert!(
                    new.pid != old && on_host == (self.edits % POLICIES.len() != 1),
                    "{new:?}"
                );
                assert!(start.elapsed() < TIME_LIMIT);
            }
            wait_for("all requests", || (tally.total() >= requests).then_some(()));
        });

        let failed = tally.failed.lock().unwrap();
        println!(
            "{} requests answered and {} failed, with {edits} edits and {} kills, in {:.0?}",
            tally.total(),
            failed.len(),
            blows.len(),
            start.elapsed()
        );
        // A kill costs at most the requests that its worker was running.
        let mut losses = vec![0; blows.len()];
        for sent in failed.iter() {
            let blow = blows.iter().position(|blow| sent < blow);
            losses[blow.expect("a request failed without a kill")] += 1;
        }
        assert!(losses.iter().all(|&lost| lost <= PARALLEL), "{losses:?}");
        assert_eq!(blows.len(), kills);
    }

    /// The supervisor's descriptors and memory, once the clients and the old workers have gone.
    fn footprint(&self) -> (usize, u64) {
        let pid = self.daemon.pid();
        wait_for("the old workers to end", || {
            (self.daemon.workers().len() == 2).then_some(())
        });
        let samples = (0..20).map(|_| {
            thread::sleep(Duration::from_millis(50));
            descriptors(pid).len()
        });
        (samples.min().unwrap(), heap_memory(pid))
    }
}

#[test]
fn edits_lose_no_request_and_kills_only_their_own() {
    let lent = Lent::start();
    let site = Site::new(&config(&lent, 0));
    Spec::smallest(Family::Moe).write(site.path("m.gguf"));
    let mut soak = Soak {
        daemon: site.start(),
        lent,
        edits: 0,
    };
    let bystander = soak.daemon.load("bystander").pid;
    // The allocator and the runtime take their buffers on first use.
    soak.run(200, 6, 0);
    let before = soak.footprint();
    for kills in [0, 20] {
        soak.run(1000, 50, kills);
        let after = soak.footprint();
        println!(
            "descriptors {} -> {}, memory {} KiB -> {} KiB",
            before.0,
            after.0,
            before.1 >> 10,
            after.1 >> 10
        );
        assert!(after.0 == before.0 && after.1 <= before.1 + MIB);
    }
    assert_eq!(soak.daemon.model("bystander").pid, bystander);
    let status = soak.daemon.status();
    let planned = status
        .models
        .iter()
        .map(|it| it.plan.as_ref().unwrap().host.total);
    assert_eq!(status.host.booked, planned.sum::<u64>());
}
