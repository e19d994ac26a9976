//! Controls `berthd` through its control socket.

mod access;
mod arguments;
mod chat;
mod client;
mod commands;
mod draw_lists;
mod draw_plan;
mod draw_status;
mod load;
mod output;
mod progress;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use crate::arguments::Arguments;
use crate::client::Client;
use crate::output::{Failure, Output};

fn main() -> ExitCode {
    let Arguments {
        run_dir,
        json,
        command,
    } = Arguments::parse();
    let output = Output { json };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let outcome = runtime.map_err(Failure::from).and_then(|runtime| {
        runtime.block_on(commands::run(command, &Client::new(run_dir), output))
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads has seen enough, as `head` does.
        Err(Failure::Terminal(error)) if error.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(failure) => {
            output.failure(&failure.to_string());
            match failure {
                Failure::NoDaemon(_) => ExitCode::from(3),
                _ => ExitCode::FAILURE,
            }
        }
    }
}
