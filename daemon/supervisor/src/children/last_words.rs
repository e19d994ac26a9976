//! Puts a child's end into words for people who have never seen the engine's source.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;

/// How the engine's RPC client aborts.
const RPC_FAILURES: [&str; 3] = [
    "Remote RPC server crashed",
    "RPC handshake failed",
    "Failed to connect to",
];

/// Follows the child's name. `lent` are the ids of its lent devices.
pub fn describe(status: ExitStatus, last_error: &str, lent: &[String]) -> String {
    if !lent.is_empty()
        && RPC_FAILURES
            .iter()
            .any(|failure| last_error.contains(failure))
    {
        return format!(
            "lost its connection to {}. The lender has stopped, is of another version, or does not let this user in",
            lent.join(" or ")
        );
    }
    let exit = match status.signal().map(Signal::try_from) {
        Some(Ok(Signal::SIGKILL)) => "was killed by SIGKILL, perhaps for lack of memory".into(),
        Some(Ok(Signal::SIGBUS)) => {
            "was killed by SIGBUS, as happens when a model's file is cut short while in use".into()
        }
        Some(Ok(signal)) => format!("was killed by {signal}"),
        _ => format!("ended with {status}"),
    };
    match last_error {
        "" => exit,
        error => format!("{exit}. Its last error: {error}"),
    }
}

/// Aborts and panics name their source file by its path on the machine that built berth.
pub fn without_build_paths(line: &str) -> String {
    let short = |word| {
        let (path, rest) = str::split_once(word, ':')?;
        let is_source = [".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs"]
            .iter()
            .any(|end| path.ends_with(end));
        (is_source && rest.starts_with(|it: char| it.is_ascii_digit()))
            .then(|| &word[path.rfind('/').map_or(0, |at| at + 1)..])
    };
    Vec::from_iter(line.split(' ').map(|word| short(word).unwrap_or(word))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_paths_of_source_files_are_cut() {
        assert_eq!(
            without_build_paths(
                "/build/llama.cpp/ggml/src/ggml.c:330: cannot read /srv/a.h: /srv/m.gguf:3"
            ),
            "ggml.c:330: cannot read /srv/a.h: /srv/m.gguf:3"
        );
    }
}
