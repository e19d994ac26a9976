//! Starts the daemon's parts, and stops them in order.

use std::error::Error;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use axum::Router;
use berth_api::folders::{API_SOCKET, CONTROL_SOCKET};
use berth_store::Store;
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::config::{Config, Source, Watch};
use crate::core::{Core, Event};
use crate::host::HostLimits;
use crate::http::{self, App};
use crate::reload::Reloader;
use crate::sockets::RunDir;
use crate::supervisor::Supervisor;

/// How long clients get to read their last bytes, once every worker has ended.
const FLUSH_WAIT: Duration = Duration::from_secs(2);

pub fn run(source: Source) -> Result<(), Box<dyn Error>> {
    // Watching starts first, so that no edit falls between the two.
    let watch = Watch::new(source.clone());
    let config = source.read()?;
    let mut run_dir = RunDir::claim(&config.run_dir)?;
    DirBuilder::new().recursive(true).mode(0o700).create(&config.state_dir).map_err(|error| {
        let path = config.state_dir.display();
        format!("cannot create {path}: {error}. Set `state_dir` to a folder that this user may write to")
    })?;
    // The threads only move bytes, and the cores belong to the workers.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(source, watch, config, &mut run_dir));
    // A read from a disk that has hung must not keep the daemon from ending.
    runtime.shutdown_timeout(FLUSH_WAIT);
    outcome
}

async fn serve(
    source: Source,
    watch: Watch,
    config: Config,
    run_dir: &mut RunDir,
) -> Result<(), Box<dyn Error>> {
    // Whoever sees the sockets may send a signal at once.
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let hang_ups = signal(SignalKind::hangup())?;
    let (api, control) = (run_dir.listen(API_SOCKET)?, run_dir.listen(CONTROL_SOCKET)?);
    tracing::info!("listening in {}", config.run_dir.display());

    let host = HostLimits::read()?;
    host.pin_notes(config.pin_cap)
        .iter()
        .for_each(|note| tracing::warn!("{note}"));
    let store = Store::new(&config.state_dir);
    let (supervisor, core) = Supervisor::start(Core::new(config, host, Instant::now()));
    supervisor.read_store(&store);
    let reloads = Reloader {
        source,
        host,
        store: store.clone(),
        supervisor: supervisor.clone(),
    }
    .start(watch, hang_ups);

    let app = App {
        supervisor: supervisor.clone(),
        reloads,
        store,
    };
    let (close, closing) = watch::channel(());
    let servers = [
        listen(api, http::api_routes(app.clone()), closing.clone())?,
        listen(control, http::control_routes(app), closing)?,
    ];
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping");
            supervisor.tell(Event::Stop);
        }
    });

    // The core has this thread to itself, so planning never holds up a stream.
    core.await;
    drop(close);
    if timeout(FLUSH_WAIT, join_all(servers)).await.is_err() {
        tracing::warn!("some clients were still connected");
    }
    Ok(())
}

fn listen(
    socket: UnixListener,
    routes: Router,
    mut closing: watch::Receiver<()>,
) -> std::io::Result<JoinHandle<std::io::Result<()>>> {
    let server = axum::serve(tokio::net::UnixListener::from_std(socket)?, routes);
    let closed = async move { drop(closing.changed().await) };
    Ok(tokio::spawn(
        server.with_graceful_shutdown(closed).into_future(),
    ))
}
