//! Starts the daemon's parts, and stops them in order.

use std::error::Error;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, Instant};

use berth_config::{Config, Source};
use berth_core::{Core, Event};
use berth_store::Store;
use futures_util::future::join_all;
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::config_watch::Watch;
use crate::http::{self, App};
use crate::listeners::{self, ClientSettings, Connections, Port, Sockets, peer_user};
use crate::reload::Reloader;
use crate::{driver, host, memory, service};

/// How long clients get to read their last bytes, once every worker has ended.
const FLUSH_WAIT: Duration = Duration::from_secs(2);

pub fn run(source: Source) -> Result<(), Box<dyn Error>> {
    // What berthd and its children store is for no other user, whatever the mode of its folder.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    let passed = listeners::activated()?;
    listeners::raise_descriptor_limit()?;
    // Watching starts first, so that no edit falls between the two.
    let watch = Watch::new(source.clone());
    let config = source.read()?;
    DirBuilder::new().recursive(true).mode(0o700).create(&config.state_dir).map_err(|error| {
        let path = config.state_dir.display();
        format!("cannot create {path}: {error}. Set `state_dir` to a folder that this user may write to")
    })?;
    close_stored(&config.state_dir);
    // The threads only move bytes, and the cores belong to the workers.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(watch, config, passed));
    // A read from a disk that has hung must not keep the daemon from ending.
    runtime.shutdown_timeout(FLUSH_WAIT);
    outcome
}

/// For what was stored under another mask. The folder itself may be shared with other programs.
fn close_stored(state_dir: &Path) {
    for entry in fs::read_dir(state_dir).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name(), entry.path());
        let is_ours = name == "models"
            || name == "heat"
            || name.as_encoded_bytes().starts_with(b"loaded.json");
        let mode = fs::metadata(&path).map_or(0, |it| it.permissions().mode());
        if is_ours
            && mode & 0o077 != 0
            && let Err(error) = fs::set_permissions(&path, Permissions::from_mode(mode & !0o077))
        {
            tracing::warn!("cannot close {} to other users: {error}", path.display());
        }
    }
}

async fn serve(
    watch: Watch,
    config: Config,
    passed: Vec<UnixListener>,
) -> Result<(), Box<dyn Error>> {
    // Whoever sees the sockets may send a signal at once.
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let hang_ups = signal(SignalKind::hangup())?;
    let Sockets {
        api,
        control,
        mut api_outlives_us,
        run_dir: _claimed,
    } = Sockets::open(passed, &config.run_dir)?;

    let host = host::read_limits()?;
    host.pin_notes(config.pin_cap)
        .iter()
        .for_each(|note| tracing::warn!("{note}"));
    let store = Store::new(&config.state_dir);
    let (supervisor, core) =
        driver::start(Core::new(config.clone(), host, Instant::now()), &store).await;
    let (settings, clients) = watch::channel(ClientSettings {
        limits: config.limits,
        listen: None,
    });
    let (reloads, reload_requests) = mpsc::unbounded_channel();
    let app = App {
        supervisor: supervisor.clone(),
        reloads,
        store: store.clone(),
        clients: clients.clone(),
    };
    let servers = [http::api_routes, http::control_routes, http::port_routes]
        .map(|routes| Connections::new(routes(app.clone()), clients.clone()));
    let [on_api, on_control, on_port] = servers.clone();
    let port = Port {
        connections: on_port,
        settings,
    };
    port.apply(&config).await?;
    let socket = tokio::net::UnixListener::from_std;
    on_api.listen(socket(api)?, peer_user).await;
    on_control.listen(socket(control)?, peer_user).await;

    let reloader = Reloader {
        host,
        port,
        store,
        supervisor: supervisor.clone(),
    };
    tokio::spawn(reloader.run(watch, hang_ups, reload_requests));
    tokio::spawn(memory::give_back());
    tokio::spawn(service::report(supervisor.clone()));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping");
            service::report_stopping(&supervisor).await;
            if std::mem::take(&mut api_outlives_us) {
                on_api.hand_over().await;
            }
            supervisor.tell(Event::Stop);
        }
    });

    // The core has this thread to itself, so planning never holds up a stream.
    core.await;
    let closing = servers.iter().map(|connections| connections.close());
    if timeout(FLUSH_WAIT, join_all(closing)).await.is_err() {
        tracing::warn!("some clients were still connected");
    }
    Ok(())
}
