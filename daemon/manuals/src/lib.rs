//! Man pages and shell completions, which `berthd` and `ctl` write for the packages.

use std::path::Path;
use std::{fs, io};

use clap::Command;
use clap_complete::Shell;

/// Writes `NAME.1`, a page for each subcommand, `NAME.bash`, `_NAME` and `NAME.fish`.
pub fn write(command: &Command, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    clap_mangen::generate_to(command.clone(), folder)?;
    // Completions would offer the hidden subcommands too.
    let name = command.get_name();
    let subcommands = command.get_subcommands();
    let mut public = Command::default()
        .version(env!("CARGO_PKG_VERSION"))
        .args(command.get_arguments())
        .subcommands(subcommands.filter(|command| !command.is_hide_set()));
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut public, name, folder)?;
    }
    Ok(())
}
