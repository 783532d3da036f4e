//! On x86-64, Linux 6.11 to 6.13 return from a probed function through a system call that seccomp filters do not
//! know, and the process dies. Vendors backport both the fault and the fix, so this tries it on a process of our own.

use std::{
    io::{self, Read as _},
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::{Programs, calibrate};

/// The hidden subcommand that runs [`be_subject`].
pub const SUBCOMMAND: &str = "seccomp-self-test";

const URETPROBE_SYSCALL: u32 = 335;

/// Whether a process under seccomp survives a return probe.
pub fn returns_are_safe(programs: &Programs) -> Result<bool> {
    if !cfg!(target_arch = "x86_64") {
        return Ok(true);
    }
    let (executable, offset) = calibrate::own_probe_point()?;
    let mut subject = Command::new("/proc/self/exe");
    subject.arg(SUBCOMMAND).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut subject = subject.spawn().context("cannot start the seccomp self-test")?;
    let links = programs.attach_peek(&executable, offset, true, subject.id());
    // Waiting closes its input, which tells it to go on.
    let status = subject.wait()?;
    links?.remove_later();
    // It exits with an error where there is no seccomp, and then there is nothing to fear.
    Ok(status.code().is_some())
}

/// Waits to be probed, refuses the system call as a container would, and calls the probed function.
pub fn be_subject() -> Result<()> {
    io::stdin().read_to_end(&mut Vec::new())?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, URETPROBE_SYSCALL, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_KILL_PROCESS, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: `program` describes `filter`, and both outlive the call.
    if unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } != 0 {
        return Err(io::Error::last_os_error().into());
    }
    calibrate::hit_probe_point();
    Ok(())
}
