//! What a user who may not open a socket can do about it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::Mode;
use nix::unistd::Group;

pub fn way_in(socket: &Path) -> String {
    match group_of(socket) {
        Some(group) => format!(
            "Only root and the group {group} may open it. \
             Join with `sudo usermod -aG {group} $USER`, and log in again"
        ),
        None => "Run ctl as the user that runs berthd, or as root".into(),
    }
}

fn group_of(socket: &Path) -> Option<String> {
    let file = fs::metadata(socket).ok()?;
    let group = Group::from_gid(file.gid().into()).ok()??;
    let may_connect = Mode::from_bits_truncate(file.mode()).contains(Mode::S_IWGRP);
    may_connect.then_some(group.name)
}
