//! Copies the tables that define the i-quants out of the engine's header.

use std::path::PathBuf;
use std::{env, fs};

const TABLES: [(&str, &str); 7] = [
    ("iq2xxs_grid", "u64"),
    ("iq2xs_grid", "u64"),
    ("iq2s_grid", "u64"),
    ("iq3xxs_grid", "u32"),
    ("iq3s_grid", "u32"),
    ("kvalues_iq4nl", "i8"),
    ("kvalues_fp4", "i8"),
];

fn main() {
    let folder = |name| PathBuf::from(env::var(name).expect("cargo and berth-ggml set these"));
    let path = folder("DEP_BERTH_GGML_SOURCE").join("ggml/src/ggml-common.h");
    println!("cargo::rerun-if-changed={}", path.display());
    let header = fs::read_to_string(path).expect("the engine's header");

    // GGML_TABLE_BEGIN(type, name, length) values GGML_TABLE_END()
    let table = |name: &str, kind: &str| {
        let (length, rest) = header
            .split_once(&format!(", {name}, "))?
            .1
            .split_once(')')?;
        let values = rest.split_once("GGML_TABLE_END")?.0;
        let name = name.to_uppercase();
        Some(format!(
            "pub const {name}: [{kind}; {length}] = [{values}];\n"
        ))
    };
    let tables = TABLES.map(|(name, kind)| {
        table(name, kind).unwrap_or_else(|| panic!("the engine's header has no table {name}"))
    });
    fs::write(folder("OUT_DIR").join("tables.rs"), tables.concat()).expect("a writable OUT_DIR");

    // For the tests, which take the weights' values from the engine.
    let engine = folder("DEP_BERTH_GGML_ENGINE");
    let engine = engine.display();
    println!("cargo::rustc-link-arg=-Wl,-rpath,{engine}/lib:{engine}/lib64");
}
