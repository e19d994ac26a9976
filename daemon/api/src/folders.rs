//! Where `berthd` and `ctl` meet when neither is told.

use std::ffi::OsString;
use std::path::PathBuf;

/// Inference only.
pub const API_SOCKET: &str = "api.sock";
/// Inference and control.
pub const CONTROL_SOCKET: &str = "control.sock";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folders {
    pub config_file: PathBuf,
    pub run_dir: PathBuf,
    pub state_dir: PathBuf,
}

impl Folders {
    pub fn system() -> Self {
        Self {
            config_file: "/etc/berth/berth.toml".into(),
            run_dir: "/run/berth".into(),
            state_dir: "/var/lib/berth".into(),
        }
    }

    /// The XDG folders of the user with these environment variables, if they have a home.
    pub fn user(variable: impl Fn(&'static str) -> Option<OsString>) -> Option<Self> {
        // The specification has relative and empty values ignored.
        let absolute = |name| {
            variable(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
        };
        let base = |name, in_home| absolute(name).or_else(|| Some(absolute("HOME")?.join(in_home)));
        let state_dir = base("XDG_STATE_HOME", ".local/state")?.join("berth");
        Some(Self {
            config_file: base("XDG_CONFIG_HOME", ".config")?.join("berth/berth.toml"),
            run_dir: absolute("XDG_RUNTIME_DIR")
                .map_or_else(|| state_dir.join("run"), |base| base.join("berth")),
            state_dir,
        })
    }
}
