//! Starts the engine once in a process: its log and its back ends.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::sync::{Mutex, Once};

use crate::{Error, c_path, owned, sys};

/// The engine reports a failure as a null pointer and logs the cause, so errors are kept here.
static LOGGED_ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());
const ERRORS_KEPT: usize = 4;

/// Each file, and the back end that it holds.
const GPU_PLUGINS: [(&str, &CStr); 3] = [
    ("libggml-cuda.so", c"CUDA"),
    ("libggml-hip.so", c"ROCm"),
    ("libggml-vulkan.so", c"Vulkan"),
];
/// Lies among the plug-ins of an installation, and not among those of a build tree.
const INSTALLED_ENGINE: &str = "libggml.so.0";

/// All that a tokenizer needs. It loads no driver, and so starts no thread.
pub(crate) fn init_log() {
    static START: Once = Once::new();
    // SAFETY: `log` is thread-safe and needs no user data.
    START.call_once(|| unsafe {
        sys::llama_log_set(Some(log), std::ptr::null_mut());
        // The template code has a log of its own, which can quote messages.
        sys::berth_silence_common_log();
    });
}

/// Loads the back ends. Every entry point of this crate that needs one calls it.
pub fn init() {
    static START: Once = Once::new();
    START.call_once(|| {
        init_log();
        if cfg!(feature = "dynamic-backends") {
            load_plugins();
        }
        // SAFETY: the back end is static, and the registry takes it only once.
        #[cfg(not(feature = "dynamic-backends"))]
        unsafe {
            sys::ggml_backend_register(sys::ggml_backend_rpc_reg())
        };
        // SAFETY: no arguments, and called once.
        unsafe {
            // With no back end, it would search the build tree and the working folder.
            if sys::ggml_backend_reg_count() > 0 {
                sys::llama_backend_init();
            }
        }
    });
}

/// An installation keeps all plug-ins in `../lib/berth`. A build tree keeps only GPU ones there.
fn load_plugins() {
    let load = |folder: &Path| {
        if let Ok(folder) = c_path(folder) {
            // SAFETY: a valid C string. A named folder keeps ggml from searching the working one.
            unsafe { sys::ggml_backend_load_all_from_path(folder.as_ptr()) };
        }
    };
    let program = std::env::current_exe().unwrap_or_default();
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let folder = prefix.join("lib/berth");
    load(&folder);
    for (file, backend) in GPU_PLUGINS {
        let file = folder.join(file);
        // SAFETY: a read of the registry, with a C string.
        if file.exists() && unsafe { sys::ggml_backend_reg_by_name(backend.as_ptr()) }.is_null() {
            let file = file.display();
            tracing::warn!(
                "{file} did not load. Is its driver there? `ldd {file}` shows missing libraries"
            );
        }
    }
    // On another machine, anyone might own the folder in which an installation was built.
    if !folder.join(INSTALLED_ENGINE).exists() {
        load(Path::new(env!("BUILT_BACKENDS")));
    }
}

unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: the engine passes a C string.
    let text = unsafe { owned(text) };
    let text = text.trim();
    match level {
        sys::GGML_LOG_LEVEL_ERROR => {
            tracing::error!(target: "engine", "{text}");
            if let Ok(mut errors) = LOGGED_ERRORS.lock()
                && errors.len() < ERRORS_KEPT
            {
                errors.push(without_function_name(text).to_owned());
            }
        }
        // That is the blank vocabulary which a dry run asks for.
        sys::GGML_LOG_LEVEL_WARN if text.ends_with("dummy tokens") => {}
        sys::GGML_LOG_LEVEL_WARN => tracing::warn!(target: "engine", "{text}"),
        _ => tracing::trace!(target: "engine", "{text}"),
    }
}

fn without_function_name(line: &str) -> &str {
    match line.split_once(": ") {
        Some((name, rest)) if !name.contains(' ') => rest,
        _ => line,
    }
}

/// An error that says what failed, followed by what the engine has logged since the last one.
pub(crate) fn failure(what: impl std::fmt::Display) -> Error {
    let causes = LOGGED_ERRORS
        .lock()
        .map(|mut errors| std::mem::take(&mut *errors))
        .unwrap_or_default();
    if causes.is_empty() {
        Error(what.to_string())
    } else {
        Error(format!("{what}: {}", causes.join("; ")))
    }
}
