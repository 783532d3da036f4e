//! The machine that the tracer runs on, and the tracer's own place in it.

pub mod caller;
pub mod clock;
pub mod feed;
pub mod memory;
pub mod process;
pub mod signals;
pub mod usage;

use std::{fs, io, path::Path, sync::Mutex};

use anyhow::ensure;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limits that the tracer started with, for the commands that it starts.
static ORIGINAL_LIMITS: Mutex<Vec<(Resource, Rlimit)>> = Mutex::new(Vec::new());

/// Raises a limit as far as is allowed.
pub fn raise_limit(resource: Resource) {
    let original = getrlimit(resource);
    if setrlimit(resource, Rlimit { current: None, maximum: None }).is_err() {
        let _ = setrlimit(resource, Rlimit { current: original.maximum, ..original });
    }
    if let Ok(mut limits) = ORIGINAL_LIMITS.lock() {
        limits.push((resource, original));
    }
}

pub fn original_limits() -> Vec<(Resource, Rlimit)> {
    ORIGINAL_LIMITS.lock().map(|limits| limits.clone()).unwrap_or_default()
}

/// Never empty.
pub fn online_cpus() -> io::Result<Vec<u32>> {
    let cpus = aya::util::online_cpus().map_err(|(path, error)| io::Error::other(format!("{path}: {error}")))?;
    if cpus.is_empty() { Err(io::Error::other("no CPU is listed as online")) } else { Ok(cpus) }
}

/// Pids would mean one process to the kernel and another in `/proc`.
pub fn check_own_proc() -> anyhow::Result<()> {
    ensure!(
        fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string())),
        "/proc does not show this pid namespace; mount it anew, as `unshare --mount-proc` does"
    );
    Ok(())
}

/// How many bits of a user address count. The main thread's stack is at the very top of the address space.
pub fn address_bits() -> u32 {
    let stack = process::status(std::process::id()).map_or(0, |status| status.stack_start);
    if stack == 0 { 48 } else { stack.ilog2() + 1 }
}
