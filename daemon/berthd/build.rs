//! Tells the linker where the engine's shared libraries are found at run time, and what they find here.

fn main() {
    println!("cargo::rerun-if-changed=build.rs"); // The engine's plug-ins are to call these, of daemon/ggml/src/rpc.rs, and not the C library's.
    for name in ["accept", "bind", "connect", "listen", "setsockopt"] {
        println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol={name}");
    }

    if std::env::var_os("CARGO_FEATURE_DYNAMIC_BACKENDS").is_some() {
        let engine = std::env::var("DEP_BERTH_GGML_ENGINE").expect("berth-ggml sets this");
        // An installation first, then the build tree.
        println!(
            "cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../lib/berth:{engine}/lib:{engine}/lib64"
        );
    }
}
