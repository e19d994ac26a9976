//! Tells the linker where the engine, which quantises the models, is found at run time.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let engine = std::env::var("DEP_BERTH_GGML_ENGINE").expect("berth-ggml sets this");
    // The GPU bundle first, then the build tree.
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../lib/berth:{engine}/lib:{engine}/lib64");
}
