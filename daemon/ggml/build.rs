//! Binds the engine's internal headers and builds the C++ shim against its vendored source.

mod build_guards;
mod build_static;

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=shim");
    let engine = PathBuf::from(env::var("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 sets this"));
    // The sys crate exports only its build folder, whose CMake cache names the source.
    let cache =
        fs::read_to_string(engine.join("build/CMakeCache.txt")).expect("the engine's CMake cache");
    let source = cache
        .lines()
        .find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="))
        .map(PathBuf::from)
        .expect("the CMake cache names the source folder");
    let includes = [
        "include",
        "ggml/include",
        "ggml/src",
        "src",
        "common",
        "vendor",
    ]
    .map(|dir| source.join(dir));

    // The back-end structs change between releases under one API version: never write them by hand.
    let bindings = bindgen::builder()
        .header("shim/bindings.h")
        .clang_args(includes.iter().map(|dir| format!("-I{}", dir.display())))
        .allowlist_item("(berth|ggml|llama|GGML|LLAMA)_.*")
        // These take any number of arguments, which a guard cannot pass on.
        .blocklist_function("ggml_(abort|format_name|log_internal)")
        .parse_callbacks(Box::new(build_guards::LinkToGuards))
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .expect("bindings to the engine")
        .to_string();
    let out = PathBuf::from(env::var("OUT_DIR").expect("cargo sets this"));
    fs::write(out.join("guards.cpp"), build_guards::source(&bindings)).expect("a writable OUT_DIR");
    fs::write(out.join("sys.rs"), bindings).expect("a writable OUT_DIR");

    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(1)
        .warnings(false)
        .includes(includes)
        .include("shim")
        .file(out.join("guards.cpp"))
        .files(["shim/engine.cpp", "shim/chat.cpp"])
        .compile("berth_shim");

    if env::var_os("CARGO_FEATURE_DYNAMIC_BACKENDS").is_none() {
        build_static::add_missing_parts(&source, &cache);
    }

    let backends = env::var("DEP_LLAMA_BACKENDS_DIR").unwrap_or_default();
    println!("cargo::rustc-env=BUILT_BACKENDS={backends}");
    println!("cargo::metadata=engine={}", engine.display());
    println!("cargo::metadata=source={}", source.display());
}
