//! The command line.

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use berth_config::Source;
use berth_store::{ModelFiles, Store};
use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use tracing::level_filters::LevelFilter;

use crate::lend;
use crate::logging::{self, Log};

/// Hosts language models that are too big for one GPU.
#[derive(Parser)]
#[command(name = "berthd", version)]
struct Arguments {
    /// The config [default: /etc/berth/berth.toml, or an ordinary user's ~/.config/berth/berth.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How much to log: error, warn, info, debug or trace
    #[arg(
        long,
        global = true,
        env = "BERTH_LOG",
        default_value = "info",
        value_name = "LEVEL"
    )]
    log: LevelFilter,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Validate the config and exit
    Check,
    /// Offer one device, or the CPU, as an rpc:// device
    Lend {
        /// A loopback address, such as 127.0.0.1:50052
        #[arg(long, value_name = "ADDRESS")]
        listen: SocketAddr,
        /// An id from `ctl devices` [default: the CPU]
        #[arg(long, value_name = "ID")]
        device: Option<String>,
        /// Threads of a lent CPU [default: one for each core]
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..=512))]
        threads: Option<u32>,
    },
    #[command(hide = true)]
    Child,
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manuals { folder: PathBuf },
}

pub fn run() -> ExitCode {
    let Arguments {
        config,
        log,
        command,
    } = Arguments::parse();
    if let Some(Command::Child) = command {
        logging::start_in_child(log);
        return child();
    }
    let log = Log::start(log);
    let outcome = match command {
        None => berth_supervisor::run(Source::find(config.as_deref())),
        Some(Command::Check) => check(&Source::find(config.as_deref())),
        Some(Command::Lend {
            listen,
            device,
            threads,
        }) => lend::run(listen, device.as_deref(), threads),
        Some(Command::Manuals { folder }) => {
            berth_manuals::write(&Arguments::command(), &folder).map_err(Into::into)
        }
        Some(Command::Child) => unreachable!("a child has returned above"),
    };
    match &outcome {
        Err(error) if log.is_journal => tracing::error!("{error}"),
        Err(error) if log.flush() => eprintln!("berthd: {error}"),
        _ => {}
    }
    log.flush();
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Fails exactly where the daemon would not start on this config, and warns of the rest.
fn check(source: &Source) -> Result<(), Box<dyn Error>> {
    let config = source.read()?;
    for (name, model) in &config.models {
        if let Err(error) = ModelFiles::open(model.setup.path()) {
            eprintln!("warning: {name} cannot load: {error}");
        }
    }
    let store = Store::new(&config.state_dir);
    for name in config
        .pulled
        .keys()
        .filter(|name| matches!(store.get(name), Ok(None)))
    {
        eprintln!(
            "warning: [models.{name}] has no `path`, and no model of that name has been pulled"
        );
    }
    for note in berth_supervisor::read_limits()?.pin_notes(config.pin_cap) {
        eprintln!("warning: {note}");
    }
    let files = source.files()?;
    if files.is_empty() {
        println!(
            "{} does not exist, so the defaults apply.",
            source.file().display()
        );
    }
    for file in files {
        println!("{} is valid.", file.display());
    }
    Ok(())
}

fn child() -> ExitCode {
    // Started through /proc/self/exe, it would be listed as "exe".
    let named = prctl::set_name(c"berthd-child");
    // One that is stuck in a driver would not notice that its socket has closed.
    if let Err(error) = named.and(prctl::set_pdeathsig(Signal::SIGKILL)) {
        tracing::warn!("this child may outlive berthd: {error}");
    }
    berth_worker::run_child()
}
