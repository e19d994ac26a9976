//! What comes back after a restart, and what a full disk does to stored files.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use berth_api::ModelState;
use berth_test_models::Spec;
use berth_tests::hub::Hub;
use berth_tests::{Daemon, Site, is_alive, run, signal, wait_for};
use nix::sys::signal::Signal;

use crate::pull::model;
use crate::pulled::pull_command;
use crate::tiny::{self, table};

const LIST: &str = "state/loaded.json";

fn site() -> Site {
    let manual = table("manual") + "load = \"manual\"\n";
    let site = tiny::site(&(manual + &table("asked") + &table("dropped")));
    fs::copy(site.path("tiny.gguf"), site.path("by-path.gguf")).unwrap();
    fs::create_dir(site.path("state")).unwrap();
    site
}

#[test]
fn loaded_models_return_after_a_kill_and_after_a_stop() {
    let mut daemon = site().start();
    for model in ["dropped", "manual", "by-path.gguf"] {
        daemon.load(model);
    }
    tiny::answer(&daemon, "asked");
    daemon.ctl(&["unload", "dropped"]).success();
    let booked = daemon.status().host.booked;

    for ending in [Signal::SIGKILL, Signal::SIGTERM] {
        let workers = daemon.workers();
        assert_eq!(workers.len(), 3);
        // One that is stopped cannot notice that its socket has closed.
        if ending == Signal::SIGKILL {
            signal(workers[0], Signal::SIGSTOP);
        }
        signal(daemon.pid(), ending);
        daemon.wait();
        wait_for("the workers to end", || {
            (!workers.iter().copied().any(is_alive)).then_some(())
        });
        assert_eq!(daemon.control().path.exists(), ending == Signal::SIGKILL);

        daemon.start_again();
        for model in ["manual", "by-path", "asked"] {
            daemon.wait_for_state(model, ModelState::Ready);
        }
        assert_eq!(daemon.model("dropped").state, ModelState::Unloaded);
        assert_eq!(daemon.status().host.booked, booked);
    }
}

#[test]
fn a_list_of_format_1_opens_and_a_file_that_comes_late_is_waited_for() {
    let site = site();
    let (file, late) = (site.path("by-path.gguf"), site.path("late"));
    let stored = include_str!("../data/loaded-1.json");
    let stored = stored.replace("/site/by-path.gguf", file.to_str().unwrap());
    fs::write(site.path(LIST), stored).unwrap();
    fs::rename(&file, &late).unwrap();

    let daemon = site.start();
    daemon.wait_for_state("manual", ModelState::Ready);
    daemon.wait_for_state("by-path", ModelState::Failed);
    fs::rename(late, file).unwrap();
    daemon.wait_for_state("by-path", ModelState::Ready);
}

#[test]
fn a_later_list_is_left_alone_and_a_damaged_one_is_set_aside() {
    for (text, warning, stays) in [
        (r#"{"version":2,"other":[]}"#, "a later berth", true),
        (r#"{"version":1,"mod"#, "damaged", false),
    ] {
        let site = site();
        fs::write(site.path(LIST), text).unwrap();
        let mut daemon = site.start();
        daemon.load("manual");
        daemon.stop();
        assert!(daemon.log().contains(warning));
        let kept: Vec<_> = stored(&daemon)
            .into_iter()
            .filter(|(_, bytes)| bytes == text.as_bytes())
            .collect();
        assert_eq!(kept.len(), 1);
        assert_eq!(kept[0].0 == daemon.site.path(LIST), stays);
    }
}

#[test]
fn a_full_disk_loses_nothing_that_is_stored() {
    let (site, hub) = (site(), Hub::empty());
    Spec::moe().write(site.path("tiny.gguf"));
    // Past its limit on file sizes a write fails, as on a full disk. The log goes through a pipe.
    let (berthd, mut shell) = (site.berthd(), Command::new("bash"));
    shell.args(["-c", r#"trap "" XFSZ; exec "$@" 2> >(cat >&2)"#, "bash"]);
    shell.arg(berthd.get_program()).args(berthd.get_args());
    for (name, _) in berthd.get_envs() {
        shell.env_remove(name);
    }
    let mut daemon = site.start_with(shell);
    let leave_room = |daemon: &Daemon, bytes: &str| {
        let limit = [
            format!("--pid={}", daemon.pid()),
            format!("--fsize={bytes}:"),
        ];
        run(Command::new("prlimit").args(limit)).success();
    };
    let warm_up = |daemon: &Daemon| {
        tiny::answer(daemon, "asked");
        daemon.ctl(&["unload", "asked"]).success();
    };
    hub.put("tiny-Q8_0.gguf", model(0));
    run(&mut pull_command(&daemon, &hub, "Q8_0")).success();
    daemon.load("dropped");
    warm_up(&daemon);
    let before = stored(&daemon);
    assert_eq!(before.len(), 4, "a list, heat, a manifest and a model");

    leave_room(&daemon, "10");
    hub.put("tiny-Q8_0.gguf", model(1));
    let refusal = run(&mut pull_command(&daemon, &hub, "Q8_0")).refusal();
    assert!(refusal.contains("too large"), "{refusal}");
    warm_up(&daemon);
    daemon.load("manual");
    wait_for("both warnings", || {
        let warnings = ["cannot save loaded.json", "cannot save expert heat"];
        let log = daemon.log();
        warnings.iter().all(|it| log.contains(it)).then_some(())
    });
    let after = stored(&daemon);
    assert!(before.iter().all(|file| after.contains(file)));
    tiny::answer(&daemon, "tiny");

    leave_room(&daemon, "unlimited");
    wait_for("the list to catch up", || {
        daemon.log().contains("up to date again").then_some(())
    });
    signal(daemon.pid(), Signal::SIGKILL);
    daemon.wait();
    daemon.start_again();
    for model in ["dropped", "manual", "tiny"] {
        daemon.wait_for_state(model, ModelState::Ready);
    }
}

/// Every file below the state folder, with its content.
fn stored(daemon: &Daemon) -> Vec<(PathBuf, Vec<u8>)> {
    let (mut files, mut folders) = (Vec::new(), vec![daemon.site.path("state")]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
            match fs::read(&path) {
                Ok(bytes) => files.push((path, bytes)),
                Err(_) => folders.push(path),
            }
        }
    }
    files.sort();
    files
}
