//! Checking a config, and changing it under a running daemon.

use std::fs;

use berth_api::ModelState;
use berth_api::control::Reloaded;
use berth_tests::{MIB, Site, run, signal, wait_for};
use nix::sys::signal::Signal;

use crate::tiny::{self, table};

#[test]
fn check_judges_a_config_as_the_daemon_does() {
    let site = Site::new("[host]\npincap = \"1G\"");
    let checked = run(site.berthd().arg("check")).refusal();
    assert!(
        checked.contains("berth.toml:4: host.pincap: unknown key. Did you mean `pin_cap`?"),
        "{checked}"
    );
    assert_eq!(run(&mut site.berthd()).refusal(), checked);

    site.write_config(&table("a"));
    let valid = run(site
        .berthd()
        .arg("check")
        .env("BERTH_TEST_MODELS", "x")
        .env("BERTH_RUN_DIR", "y"));
    assert!(
        valid.stderr.contains("tiny.gguf does not exist"),
        "{}",
        valid.stderr
    );
    valid.success();
    let mistyped = run(site.berthd().arg("check").env("BERTH_HOST__PINCAP", "1G")).refusal();
    assert!(mistyped.contains("BERTH_HOST__PINCAP"), "{mistyped}");
    assert!(!site.path("run").exists() && !site.path("state").exists());
}

#[test]
fn edits_take_effect_and_leave_loaded_models_alone() {
    let daemon = tiny::daemon();
    let worker = daemon.load("a").pid;
    fs::create_dir(daemon.site.path("conf.d")).unwrap();
    let more = "host.pin_cap = \"64M\"\nhost.budget = \"2G\"\nmodels.a.idle_unload = \"1h\"\n";
    fs::write(
        daemon.site.path("conf.d/more.toml"),
        format!("{more}{}", table("b")),
    )
    .unwrap();
    wait_for("the new cap", || {
        (daemon.status().pin.cap == 64 * MIB).then_some(())
    });
    assert_eq!(
        (daemon.model("a").pid, daemon.model("a").state),
        (worker, ModelState::Ready)
    );
    tiny::answer(&daemon, "b");

    fs::remove_file(daemon.site.path("conf.d/more.toml")).unwrap();
    wait_for("b to go", || {
        (daemon.status().models.len() == 1).then_some(())
    });
    assert_eq!(daemon.model("a").pid, worker);
}

#[test]
fn a_hang_up_and_ctl_reload_see_what_no_watch_can() {
    let site = Site::new("");
    // A write through a hard link in another folder raises no event in the config's.
    fs::create_dir(site.path("elsewhere")).unwrap();
    let twin = site.path("elsewhere/twin");
    fs::hard_link(site.path("berth.toml"), &twin).unwrap();
    let text = fs::read_to_string(&twin).unwrap();
    let daemon = site.start();

    fs::write(&twin, format!("{text}host.pin_cap = \"1M\"")).unwrap();
    let reloaded: Reloaded = daemon.ctl_json(&["reload"]);
    assert_eq!(reloaded.changes, ["The pin cap is now 1.0 MiB."]);
    fs::write(&twin, format!("{text}host.pin_cap = \"2M\"")).unwrap();
    signal(daemon.pid(), Signal::SIGHUP);
    wait_for("the new cap", || {
        (daemon.status().pin.cap == 2 * MIB).then_some(())
    });
}

#[test]
fn a_config_that_would_do_harm_changes_nothing() {
    let daemon = tiny::daemon();
    let (worker, cap) = (daemon.load("a").pid, daemon.status().pin.cap);
    for (config, cause) in [
        (table("a") + "kv = \"q9\"", "models.a.kv"),
        (
            table("a").replace("tiny", "gone"),
            "gone.gguf does not exist",
        ),
        (
            format!(
                "host.budget = \"1M\"\n{}",
                table("a").replace("\"max\"", "4096")
            ),
            "does not fit",
        ),
    ] {
        daemon
            .site
            .write_config(&format!("host.pin_cap = \"1M\"\n{config}"));
        let refusal = daemon.ctl(&["reload"]).refusal();
        assert!(refusal.contains(cause), "{refusal}");
        let status = daemon.status();
        assert!(status.config_error.unwrap().contains(cause));
        assert_eq!((status.models[0].pid, status.pin.cap), (worker, cap));
    }
    assert!(daemon.ctl(&["status"]).success().contains("rejected"));
    daemon.site.write_config(&table("a"));
    wait_for("the error to clear", || {
        daemon.status().config_error.is_none().then_some(())
    });
}
