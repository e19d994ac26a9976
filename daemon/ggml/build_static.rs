//! Adds what the engine's static build leaves out.
//!
//! `cargo install` reads no `.cargo/config.toml`, so that build has no remote devices. And where
//! `SOURCE_DATE_EPOCH` is set, ggml builds for x86-64 without vector instructions.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The vendored ggml configures only as a part of another project.
const PROJECT: &str = "cmake_minimum_required(VERSION 3.19)
project(missing C CXX)
add_subdirectory(${GGML_SOURCE} ggml)
";

/// `cache` is the text of the engine's `CMakeCache.txt`.
pub fn add_missing_parts(source: &Path, cache: &str) {
    let is_off = |option: &str| cache.contains(&format!("\n{option}:BOOL=OFF\n"));
    let mut missing = Vec::new();
    if is_off("GGML_RPC") {
        missing.push("ggml-rpc");
    }
    // Whoever sets this builds for an older processor on purpose.
    println!("cargo::rerun-if-env-changed=GGML_AVX2");
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64")
        && env::var_os("GGML_AVX2").is_none()
        && is_off("GGML_AVX2")
        && is_off("GGML_NATIVE")
    {
        missing.push("ggml-cpu");
    }
    if missing.is_empty() {
        return;
    }

    let folder = PathBuf::from(env::var("OUT_DIR").expect("cargo sets this")).join("missing");
    fs::create_dir_all(&folder).expect("a writable OUT_DIR");
    fs::write(folder.join("CMakeLists.txt"), PROJECT).expect("a writable OUT_DIR");
    let cmake = |arguments: &[&str]| {
        let mut command = Command::new("cmake");
        command.current_dir(&folder).env_remove("SOURCE_DATE_EPOCH");
        let status = command.args(arguments).status().expect("cmake runs");
        assert!(status.success(), "cmake {arguments:?} failed");
    };
    cmake(&[
        "-Bobjects",
        &format!("-DGGML_SOURCE={}", source.join("ggml").display()),
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_POSITION_INDEPENDENT_CODE=ON",
        &format!("-DCMAKE_ARCHIVE_OUTPUT_DIRECTORY={}", folder.display()),
        "-DBUILD_SHARED_LIBS=OFF",
        "-DGGML_NATIVE=OFF",
        "-DGGML_LLAMAFILE=ON",
        "-DGGML_RPC=ON",
        "-DGGML_RPC_RDMA=OFF",
    ]);
    let jobs = env::var("NUM_JOBS").expect("cargo sets this");
    let linked = folder.join("linked");
    fs::create_dir_all(&linked).expect("a writable OUT_DIR");
    println!("cargo::rustc-link-search=native={}", linked.display());
    for part in missing {
        cmake(&["--build", "objects", "--parallel", &jobs, "--target", part]);
        let (built, renamed) = (format!("lib{part}.a"), format!("libberth-{part}.a"));
        fs::copy(folder.join(built), linked.join(renamed)).expect("the part's archive");
        // Whole and ahead of the engine, so that the linker takes nothing from the engine's own.
        println!("cargo::rustc-link-lib=static:+whole-archive=berth-{part}");
    }
}
