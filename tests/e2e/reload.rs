//! Reloading under a running daemon: new workers, and the ways in which files are replaced.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use berth_api::ModelState;
use berth_api::control::Reloaded;
use berth_tests::{Flaw, Lent, MIB, Wire, binary, is_alive, wait_for};

use crate::tiny::{self, keep_busy, table};

fn with_context(context: u32) -> String {
    table("a").replace("\"max\"", &context.to_string())
}

#[test]
fn a_new_worker_starts_beside_the_old_one_and_ctl_reload_waits_for_it() {
    let daemon = tiny::site(&(table("a") + &table("b"))).start();
    let other = daemon.load("b").pid;
    let mut running = keep_busy(&daemon, "a");
    let old = daemon.model("a").pid.unwrap();
    daemon.site.write_config(&(with_context(512) + &table("b")));
    let Reloaded { changes, earlier } = daemon.ctl_json(&["reload"]);
    assert_eq!([earlier, changes].concat()[0], "a gets a new worker.");

    let new = daemon.model("a");
    assert_eq!((new.state, new.active), (ModelState::Ready, 1));
    assert_eq!(new.plan.unwrap().context, 512);
    tiny::answer(&daemon, "a");
    assert!(running.nth(100).unwrap()["choices"].is_array() && is_alive(old));
    drop(running);
    wait_for("the old worker to end", || (!is_alive(old)).then_some(()));
    assert_eq!(daemon.model("b").pid, other);
}

#[test]
fn without_room_requests_and_ctl_reload_wait_for_the_old_worker_to_drain() {
    // A lent device takes one worker at a time.
    let lent = Lent::start();
    let config = |context| {
        let policy = "policies.p.dense = [\"d\"]\n".to_owned();
        policy + &lent.config("d", "1GiB") + &with_context(context) + "policy = \"p\"\n"
    };
    let daemon = tiny::site(&config(65536)).start();
    let mut running = keep_busy(&daemon, "a");
    daemon.site.write_config(&config(512));
    let mut reload = daemon.site.ctl_command(&["reload"]);
    let mut reload = reload.stdout(Stdio::piped()).spawn().unwrap();
    daemon.wait_for_state("a", ModelState::Draining);
    // It is as good as loaded, so a second edit cannot break it either.
    daemon
        .site
        .write_config(&config(512).replace("tiny", "gone"));
    let refusal = daemon.ctl(&["reload"]).refusal();
    assert!(refusal.contains("would no longer load"), "{refusal}");
    thread::scope(|scope| {
        scope.spawn(|| tiny::answer(&daemon, "a"));
        wait_for("the request to wait", || {
            (daemon.model("a").queued == 1).then_some(())
        });
        assert!(running.nth(100).unwrap()["choices"].is_array());
        assert_eq!(reload.try_wait().unwrap(), None);
        drop(running);
    });
    let told = reload.wait_with_output().unwrap();
    assert!(told.status.success() && told.stdout.ends_with(b"a is ready.\n"));
    assert_eq!(daemon.model("a").plan.unwrap().context, 512);
}

#[test]
fn a_new_worker_that_cannot_load_leaves_the_old_one_serving() {
    let lent = Lent::start();
    let wire = Wire::to(&lent);
    let on_host = format!("policies.p.dense = [{:?}]\n", wire.id()) + &with_context(512);
    let daemon = tiny::site(&on_host).start();
    let old = daemon.load("a").pid;
    // Enough for a probe and a dry run, and not for the weights.
    wire.set(Flaw::BreaksAfter(200_000));
    daemon.site.write_config(&(on_host + "policy = \"p\"\n"));
    let refusal = daemon.ctl(&["reload"]).refusal();
    assert!(
        refusal.contains("a cannot load") && refusal.contains("goes on with its earlier settings"),
        "{refusal}"
    );
    tiny::answer(&daemon, "a");
    assert_eq!(daemon.model("a").pid, old);
    let status = daemon.ctl(&["status"]).success();
    assert!(
        status.contains("ready but it has its earlier settings"),
        "{status}"
    );

    wire.set(Flaw::None);
    daemon.ctl(&["reload"]).success();
    assert_eq!(daemon.model("a").plan.unwrap().devices[0].name, wire.id());
}

/// Each edit leaves a config whose pin cap, in MiB, is its number.
#[test]
fn every_way_of_replacing_files_links_and_folders_is_seen() {
    let site = tiny::site("");
    let at = {
        let root = site.path("");
        move |name: &str| root.join(name)
    };
    let cap = |mib: u64| format!("host.pin_cap = \"{mib}M\"\n");
    let main = |mib| {
        let folders = "run_dir = \"../run\"\nstate_dir = \"../state\"\n".to_owned();
        folders + &cap(mib) + &table("a").replace("tiny", "../tiny")
    };
    let write = |name: &str, text: String| {
        fs::create_dir_all(at(name).parent().unwrap()).unwrap();
        fs::write(at(name), text).unwrap();
    };
    let rename = |from: &str, to: &str| fs::rename(at(from), at(to)).unwrap();
    let link = |target: &str, name: &str| {
        symlink(target, at("new-link")).unwrap();
        rename("new-link", name);
    };
    let remove = |name: &str| fs::remove_dir_all(at(name)).unwrap();
    let pause = || thread::sleep(Duration::from_millis(700));
    const FILE: &str = "etc/berth.toml";

    let edits: [(&str, &dyn Fn(u64)); _] = [
        ("truncate and write", &|n| write(FILE, main(n))),
        ("a writer who stalls where the file is valid", &|n| {
            let (mut file, text) = (File::create(at(FILE)).unwrap(), main(n));
            let (head, models) = text.split_at(text.find("[models").unwrap());
            file.write_all(head.as_bytes()).unwrap();
            pause();
            file.write_all(models.as_bytes()).unwrap();
        }),
        ("rename over", &|n| {
            write("etc/.berth.toml.tmp", main(n));
            rename("etc/.berth.toml.tmp", FILE);
        }),
        ("move aside and write", &|n| {
            rename(FILE, "etc/berth.toml~");
            write(FILE, main(n));
        }),
        ("delete, and create later", &|n| {
            fs::remove_file(at(FILE)).unwrap();
            pause();
            write(FILE, main(n));
        }),
        ("a link in its place", &|n| {
            write("releases/1.toml", main(n));
            link("../releases/1.toml", FILE);
        }),
        ("the link's target", &|n| write("releases/1.toml", main(n))),
        ("a Kubernetes volume", &|n| {
            write("etc/..1/berth.toml", main(n));
            link("..1", "etc/..data");
            link("..data/berth.toml", FILE);
        }),
        ("its ..data swapped", &|n| {
            write("etc/..2/berth.toml", main(n));
            link("..2", "etc/..data");
            remove("etc/..1");
        }),
        ("conf.d created", &|n| write("etc/conf.d/a.toml", cap(n))),
        ("conf.d replaced", &|n| {
            write("next/b.toml", cap(n));
            rename("etc/conf.d", "last");
            rename("next", "etc/conf.d");
        }),
        ("a file in the new conf.d", &|n| {
            write("etc/conf.d/c.toml", cap(n))
        }),
        ("conf.d as a link", &|n| {
            write("drop-ins/a.toml", cap(n));
            remove("etc/conf.d");
            link("../drop-ins", "etc/conf.d");
        }),
        ("a file behind that link", &|n| {
            write("drop-ins/a.toml", cap(n))
        }),
        ("the folder replaced", &|n| {
            write("etc.new/berth.toml", main(n));
            rename("etc", "etc.old");
            rename("etc.new", "etc");
        }),
        ("the folder deleted, and created later", &|n| {
            remove("etc");
            pause();
            write(FILE, main(n));
        }),
        ("the folder as a link", &|n| {
            write("blue/berth.toml", main(n));
            remove("etc");
            link("blue", "etc");
        }),
        ("that link swapped", &|n| {
            write("green/berth.toml", main(n));
            link("green", "etc");
        }),
        ("a file in its new target", &|n| write(FILE, main(n))),
    ];

    write(FILE, main(10));
    let mut command = binary("berthd");
    command.arg("--config").arg(at(FILE));
    let daemon = site.start_with(command);
    let worker = daemon.load("a").pid;
    for (number, (way, edit)) in (11..).zip(edits) {
        edit(number);
        let status = wait_for(way, || {
            Some(daemon.status()).filter(|status| status.pin.cap == number * MIB)
        });
        assert_eq!(status.config_error, None, "{way}");
        assert_eq!(daemon.model("a").pid, worker, "{way}");
    }
    let told = daemon.ctl(&["reload"]).success();
    assert_eq!(told, "Earlier: The pin cap is now 29.0 MiB.\n");
}
