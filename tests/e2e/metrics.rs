//! `/metrics`.

use std::collections::BTreeMap;
use std::fs;

use berth_api::ModelState;
use berth_test_models::Spec;
use berth_tests::{Lent, Socket, signal, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::tiny::{self, CHAT, chat, final_error, keep_busy, table};

/// Each series, without the prefix that all have.
fn scrape(socket: Socket) -> BTreeMap<String, f64> {
    let page = socket.get("/metrics").text();
    assert!(page.ends_with("# EOF\n"), "{page}");
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    let mut series = BTreeMap::new();
    for (name, value) in samples.map(|line| line.rsplit_once(' ').unwrap()) {
        let name = name.strip_prefix("berth_").unwrap().to_owned();
        assert_eq!(series.insert(name, value.parse().unwrap()), None);
    }
    series
}

#[test]
fn requests_tokens_and_restarts_are_counted_as_clients_saw_them() {
    let config = format!(
        "limits.queue = 1\n{}{}load = \"manual\"",
        table("a"),
        table("b")
    );
    let daemon = tiny::site(&config).start();
    let post = |model, extra| daemon.api().post(CHAT, &chat(model, extra));
    let of_a = |name: &str| scrape(daemon.api())[&format!("{name}{{model=\"a\"}}")];
    let ended = |model: &str, outcome: &str| {
        scrape(daemon.control())[&format!("requests_total{{model={model:?},outcome={outcome:?}}}")]
    };
    assert_eq!(ended("a", "ok"), 0.0);

    let usages = [(); 2].map(|()| tiny::answer(&daemon, "a")["usage"].clone());
    for (name, field) in [
        ("prompt_tokens_total", "/prompt_tokens"),
        (
            "cached_tokens_total",
            "/prompt_tokens_details/cached_tokens",
        ),
        ("generated_tokens_total", "/completion_tokens"),
    ] {
        let told = usages.iter().filter_map(|it| it.pointer(field)?.as_f64());
        let told: f64 = told.sum();
        assert!(told > 0.0 && of_a(name) == told, "{name}");
    }
    let latencies = ["queue_wait", "time_to_first_token", "request_duration"];
    assert_eq!(
        latencies.map(|it| of_a(&format!("{it}_seconds_count"))),
        [2.0; 3]
    );
    assert!(
        latencies
            .map(|it| of_a(&format!("{it}_seconds_sum")))
            .is_sorted()
    );

    post("a", json!({ "logit_bias": { "99999": 1 } })).error(400);
    post("b", json!({})).error(503);
    let leaving = keep_busy(&daemon, "a");
    post("a", json!({})).error(429);
    assert_eq!(
        (of_a("requests_active"), of_a("requests_queued")),
        (1.0, 0.0)
    );
    drop(leaving);
    wait_for("it to leave", || {
        (of_a("requests_active") == 0.0).then_some(())
    });
    let doomed = keep_busy(&daemon, "a");
    let evaluated = of_a("evaluated_tokens_total");
    signal(daemon.model("a").pid.unwrap(), Signal::SIGKILL);
    final_error(doomed);
    daemon.wait_for_state("a", ModelState::Ready);

    let outcomes = ["ok", "refused", "queue_full", "cancelled", "failed"];
    assert_eq!(outcomes.map(|it| ended("a", it)), [2.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(ended("b", "unavailable"), 1.0);
    let workers = ["starts", "failures", "restarts"].map(|it| of_a(&format!("worker_{it}_total")));
    assert_eq!(workers, [2.0, 1.0, 1.0]);
    assert!(evaluated > 0.0 && of_a("evaluated_tokens_total") >= evaluated);
}

#[test]
fn memory_and_hit_rates_agree_with_the_status_and_every_metric_is_documented() {
    let lent = Lent::start();
    let policy = "[policies.p]\ndense = [\"host\"]\nhot = [\"d\"]\nhot_budget = \"6MiB\"\n";
    let model = table("a") + "policy = \"p\"";
    let site = tiny::site(&(lent.config("d", "1GiB") + policy + &model));
    Spec::moe().write(site.path("tiny.gguf"));
    let daemon = site.start();
    tiny::answer(&daemon, "a");
    let series = wait_for("both to agree", || {
        let (series, status) = (scrape(daemon.api()), daemon.status());
        let (device, model) = (&status.devices[0], &status.models[0]);
        let expected = [
            ("device_booked_bytes{device=\"d\"}", device.booked),
            ("device_budget_bytes{device=\"d\"}", device.budget),
            ("host_booked_bytes", status.host.booked),
            ("host_budget_bytes", status.host.budget),
            ("pin_cap_bytes", status.pin.cap),
            ("pinned_bytes", status.pin.used),
            ("expert_uses_total{model=\"a\"}", model.cache?.uses),
            ("expert_hits_total{model=\"a\"}", model.cache?.hits),
            ("model_state{model=\"a\",state=\"ready\"}", 1),
        ];
        let agrees = |(name, value): (&str, u64)| value > 0 && series[name] == value as f64;
        let rate = series["expert_hit_ratio{model=\"a\"}"];
        (expected.into_iter().all(agrees) && (rate - model.hit_rate?).abs() < 1e-9)
            .then_some(series)
    });
    for name in series.keys().map(|it| it.split('{').next().unwrap()) {
        let ends = ["_bucket", "_sum", "_count"].into_iter();
        let name = ends.fold(name, |name, end| name.trim_end_matches(end));
        let docs = include_str!("../../docs/metrics.md");
        assert!(docs.contains(&format!("`berth_{name}`")), "{name}");
    }
}

#[test]
fn a_name_stays_text_and_only_known_models_have_series() {
    let daemon = tiny::site(&(table(r#"'a"} 1 \n'"#) + "aliases = [\"other\"]")).start();
    tiny::answer(&daemon, "other");
    let before = scrape(daemon.api());
    assert_eq!(
        before[r#"requests_total{model="a\"} 1 \\n",outcome="ok"}"#],
        1.0
    );

    daemon
        .api()
        .post(CHAT, &chat("no\nsuch", json!({})))
        .error(404);
    fs::copy(daemon.site.path("tiny.gguf"), daemon.site.path("x\ny.gguf")).unwrap();
    daemon.load("x\ny.gguf");
    assert!(scrape(daemon.api()).len() > before.len());
    daemon.ctl(&["unload", "x\ny.gguf"]).success();
    let after = scrape(daemon.api());
    assert!(after.keys().eq(before.keys()));
    assert_eq!(after["unknown_model_requests_total"], 1.0);
}
