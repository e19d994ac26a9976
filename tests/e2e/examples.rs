//! The configs in `etc/`.

use std::fs;
use std::path::{Path, PathBuf};

use berth_tests::{Site, binary, run};

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[track_caller]
fn assert_valid(config: &Path) {
    let verdict = run(binary("berthd").arg("check").arg("--config").arg(config)).success();
    assert!(verdict.contains("is valid"), "{verdict}");
}

#[test]
fn each_rig_has_a_valid_example() {
    let rigs: Vec<_> = fs::read_dir(project("tests/rigs")).unwrap().collect();
    assert!(!rigs.is_empty());
    for rig in rigs {
        assert_valid(&project("etc/examples").join(rig.unwrap().file_name()));
    }
}

#[test]
fn the_default_config_is_valid_and_so_are_its_commented_keys() {
    let path = project("etc/berth.toml");
    assert_valid(&path);
    let text = fs::read_to_string(path).unwrap();
    let (_introduction, keys) = text.split_once("\n\n").unwrap();
    let uncommented = format!("\n{keys}").replace("\n# ", "\n");
    assert!(uncommented.contains("\n[models."));
    assert_valid(&Site::new(&uncommented).path("berth.toml"));
}
