//! Measures berthd against llama.cpp's server. docs/performance.md describes the method.

mod client;
mod cuda_calls;
mod gpu;
mod host;
mod isolation;
mod machine;
mod model;
mod reuse;
mod scale;
mod server;
mod shapes;
mod table;

use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Measures the berthd that lies beside this program against llama.cpp's server, "the peer".
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Compares the two on this machine's processor
    Host(host::Options),
    /// One step of the check on a GPU
    Gpu(gpu::Options),
    /// Counts what berth and the plain engine ask of CUDA. `make test-cuda-calls` runs it
    CudaCalls(cuda_calls::Options),
    /// Compares how much of an agent's prompts the two read again
    Reuse(reuse::Options),
    /// Measures berth alone, with ever larger prompts and with a crowd of clients
    Scale,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Host(options) => host::run(&options),
        Command::Gpu(options) => gpu::run(&options),
        Command::CudaCalls(options) => attempt(|| cuda_calls::run(&options)),
        Command::Reuse(options) => attempt(|| reuse::run(&options)),
        Command::Scale => attempt(|| {
            scale::run();
            isolation::constraints();
            isolation::bystander();
            Ok(())
        }),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth-bench: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The harness panics when a server fails. That costs one case, and the others still run.
fn attempt<T>(case: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(case))
        .unwrap_or_else(|_| Err("the server failed, as printed above".into()))
}
