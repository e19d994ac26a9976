//! A C++ exception in the engine ends the process with its text, and never unwinds into Rust.

#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use berth_ggml::{Model, ModelOptions, Token, sys};
use berth_test_models::Spec;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;

use crate::rig::{Generated, lend};

/// Set in the child, to the model's path.
const MODEL: &str = "BERTH_TEST_THROWING_MODEL";

/// The engine looks the token up with `std::vector::at`, and catches nothing.
fn ask_for_a_token_past_the_vocabulary(path: &Path) {
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
    let model = Model::load(path, &ModelOptions::default(), &mut |_| {}).unwrap();
    let token = model.vocab().size() as Token;
    // SAFETY: the model is live, and the engine checks the token's range.
    unsafe { sys::llama_vocab_get_text(sys::llama_model_get_vocab(model.raw()), token) };
}

#[test]
fn an_exception_in_the_engine_aborts_with_its_text() {
    if let Some(path) = env::var_os(MODEL) {
        return ask_for_a_token_past_the_vocabulary(path.as_ref());
    }
    // The child would inherit another test's connections to its lent devices.
    let (_turn, []) = lend();
    let model = Generated::new(Spec::moe());
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(MODEL, &model.path)
        .output()
        .unwrap();

    let log = String::from_utf8_lossy(&child.stderr);
    assert_eq!(child.status.signal(), Some(Signal::SIGABRT as i32), "{log}");
    let cause = (log.lines()).find_map(|line| line.strip_prefix("the engine failed: "));
    let token = model.spec.vocabulary.to_string();
    assert!(
        cause.is_some_and(|text| text.contains("range_check") && text.contains(&token)),
        "{log}"
    );
    assert!(!log.contains("foreign exception"), "{log}");
}
