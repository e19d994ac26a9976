//! Holds the source to the code map in docs/architecture.md.

mod imports;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use imports::Modules;
use toml_edit::DocumentMut;

struct Crate {
    modules: Modules,
    /// Those of its tests too.
    dependencies: Vec<String>,
}

fn root() -> PathBuf {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    tests.parent().unwrap().to_owned()
}

/// The product's, by name.
fn crates() -> BTreeMap<String, Crate> {
    let daemon = fs::read_dir(root().join("daemon")).unwrap();
    let folders = daemon.map(|entry| entry.unwrap().path());
    let read = |folder: PathBuf| {
        let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap();
        let manifest: DocumentMut = manifest.parse().unwrap();
        let tables = ["dependencies", "dev-dependencies"].map(|key| manifest.get(key)?.as_table());
        let names = tables.into_iter().flatten().flatten();
        let roots = ["src/lib.rs", "src/main.rs"].map(|file| folder.join(file));
        let found = Crate {
            modules: Modules::read(roots.iter().find(|file| file.exists()).unwrap()),
            dependencies: names.map(|(name, _)| name.to_owned()).collect(),
        };
        let name = manifest["package"]["name"].as_str().unwrap();
        (name.to_owned(), found)
    };
    folders.chain([root().join("ctl")]).map(read).collect()
}

#[test]
fn only_what_runs_in_a_child_links_llama_cpp() {
    fn links(name: &str, crates: &BTreeMap<String, Crate>) -> bool {
        let mut dependencies = crates.get(name).into_iter().flat_map(|it| &it.dependencies);
        name == "llama-cpp-sys-2" || dependencies.any(|name| links(name, crates))
    }
    let crates = crates();
    let linking = Vec::from_iter(crates.keys().filter(|name| links(name, &crates)));
    let allowed = [
        "berth-experts",
        "berth-ggml",
        "berth-host",
        "berth-kernels",
        "berth-worker",
        "berthd",
    ];
    assert_eq!(linking, allowed);
}

#[test]
fn no_crate_holds_more_than_a_fifth_of_the_source() {
    let sizes = crates().into_iter();
    let sizes = BTreeMap::from_iter(sizes.map(|(name, it)| (name, it.modules.lines())));
    let (largest, all) = (sizes.values().max().unwrap(), sizes.values().sum());
    assert!(5 * largest <= all, "{sizes:#?}");
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let crates = crates();
    let circles = Vec::from_iter(crates.values().flat_map(|it| it.modules.circles()));
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_found_through_a_re_export_and_not_through_tests() {
    let folder = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A; pub use c::*;"),
        ("a.rs", "pub struct A(super::b::B);"),
        ("b.rs", "use crate::{A, C}; pub struct B(Box<A>, C);"),
        (
            "c.rs",
            "pub struct C; #[cfg(test)] mod tests { use crate::A; }",
        ),
    ] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    let modules = Modules::read(&folder.path().join("lib.rs"));
    let [a, b] = ["a.rs", "b.rs"].map(|file| folder.path().join(file));
    assert_eq!(Vec::from_iter(modules.circles()), [[&a, &b]]);
}
