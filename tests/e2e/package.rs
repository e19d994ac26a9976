//! The packages, in a virtual machine. `tests/package/guest` holds the checks.

use std::path::Path;
use std::process::Command;

use berth_test_models::Spec;
use berth_tests::{SMOLLM2, real_model};
use tempfile::TempDir;

#[test]
#[ignore = "needs QEMU and the packages: make test-package"]
fn the_packages_work_in_a_clean_debian_system() {
    let smollm2 = real_model(SMOLLM2, "Q8_0");
    let pulled = smollm2.ancestors().nth(2).unwrap();
    // Its experts are far more than a process may lock by default.
    let folder = TempDir::new().unwrap();
    let moe = folder.path().join("moe.gguf");
    Spec {
        experts: 32,
        ..Spec::moe()
    }
    .write(&moe);

    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("package/run");
    let status = Command::new(script).arg(pulled).arg(moe).status().unwrap();
    assert!(status.success());
}
