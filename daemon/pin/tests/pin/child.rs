//! Locks, limits and a loaded driver belong to a whole process, so each test gets its own.

use std::process::Command;
use std::{env, thread};

const MARK: &str = "PIN_TEST_CHILD";

/// Runs the calling test again in a new process, and `test` only there.
pub fn in_child(prepare: impl FnOnce(&mut Command), test: impl FnOnce()) {
    if env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    prepare(command.env(MARK, "1"));
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && stdout.contains(" 1 passed"),
        "{}\n{stdout}{stderr}",
        output.status
    );
}

pub fn alone(test: impl FnOnce()) {
    in_child(|_| {}, test);
}

pub fn vm_lck() -> u64 {
    berth_tests::vm_lck(std::process::id())
}

/// Holds the calling thread, and those that it starts, to this many locked bytes.
pub fn limit_locks(bytes: u64) {
    use nix::libc::{SYS_capget, SYS_capset, syscall};
    use nix::sys::resource::{Resource, setrlimit};

    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    const CAP_IPC_LOCK: u32 = 1 << 14;
    setrlimit(Resource::RLIMIT_MEMLOCK, bytes, bytes).unwrap();
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: both have the sizes that this version asks for. The effective set comes first.
    unsafe {
        assert_eq!(syscall(SYS_capget, &raw mut header, &raw mut sets), 0);
        sets[0] &= !CAP_IPC_LOCK;
        assert_eq!(syscall(SYS_capset, &raw mut header, &raw const sets), 0);
    }
}
