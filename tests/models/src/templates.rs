//! Real models' chat templates, which come with llama.cpp's source.

use std::path::PathBuf;
use std::{env, fs};

pub fn real_template(name: &str) -> String {
    let usual = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../target/peer");
    let peer = env::var_os("PEER_FOLDER").map_or_else(usual, PathBuf::from);
    fs::read_to_string(peer.join(format!("source/models/templates/{name}.jinja")))
        .expect("`make test` fetches it")
}
