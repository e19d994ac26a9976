//! The command line.

use std::path::PathBuf;

use berth_api::control::Context;
use clap::{Parser, Subcommand};

use crate::chat::Chat;

/// Controls berthd.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 done, 1 refused or failed, 2 wrong usage, 3 no daemon answers."
)]
pub struct Arguments {
    /// The folder of berthd's sockets [default: your own daemon's, else /run/berth]
    #[arg(long, global = true, env = "BERTH_RUN_DIR", value_name = "FOLDER")]
    pub run_dir: Option<PathBuf>,
    /// Print JSON, with every size in bytes
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show models, devices, memory and pinned bytes
    Status,
    /// Load a model, and wait until it is ready
    Load {
        /// A configured or pulled name, or the path of a GGUF file
        model: String,
    },
    /// Let a model finish its requests, and free its memory
    Unload { model: String },
    /// Show where a model would go and why, without loading it
    Plan {
        /// A configured or pulled name, or the path of a GGUF file
        model: String,
        /// Plan for the hardware that this file describes
        #[arg(long, value_name = "RIG.toml")]
        machine: Option<PathBuf>,
        /// Tokens, or "max" for the largest context that fits
        #[arg(long, value_name = "N|max")]
        context: Option<Context>,
    },
    /// Fetch a model from Hugging Face
    Pull {
        #[arg(value_name = "REPO[:QUANT]")]
        source: String,
        /// What to call it [default: after the repository]
        #[arg(long)]
        name: Option<String>,
    },
    /// Get one answer, or hold a conversation
    Chat(Chat),
    /// List the models
    #[command(alias = "ls")]
    List,
    /// Delete a pulled model
    Rm { name: String },
    /// List the devices, with the ids that a config takes
    Devices,
    /// Read the config again
    Reload,
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manuals { folder: PathBuf },
}
