//! Starting a command so that it is followed before it runs its first instruction.

use std::{
    ffi::OsString,
    io::{self, PipeWriter, Read as _, Write as _},
    os::{
        fd::AsRawFd as _,
        unix::process::{CommandExt as _, ExitStatusExt as _},
    },
    process::{self, Child, Command, ExitStatus},
    thread::{self, JoinHandle},
};

use anyhow::{Context as _, Result};
use rustix::process::setrlimit;

use crate::host::{self, caller, process::Environment, signals::Signal};

/// A forked child that has not yet called `exec`. Dropping it makes the child exit.
pub struct Held {
    pub pid: u32,
    release: PipeWriter,
    spawning: JoinHandle<io::Result<Child>>,
}

/// A running command.
pub struct Running {
    child: Child,
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Forks the command as the user who called sudo, with their limits and ignored signals, in our process group and
/// on our terminal.
pub fn hold(
    program: &OsString,
    arguments: &[OsString],
    environment: &Environment,
    ignored_signals: &[i32],
) -> Result<Held> {
    let ((mut pid_reader, mut pid_writer), (mut wait, release)) = (io::pipe()?, io::pipe()?);
    let user = caller::owner().map(|owner| (owner, caller::groups(owner)));
    let (limits, ignored_signals, release_fd) =
        (host::original_limits(), ignored_signals.to_vec(), release.as_raw_fd());
    let prepare = move || {
        for &(resource, limit) in &limits {
            setrlimit(resource, limit)?;
        }
        // SAFETY: these take plain values, and a list of groups with its length. The child's copy of `release` is
        // closed so that it sees the tracer's go.
        unsafe {
            libc::close(release_fd);
            ignored_signals.iter().for_each(|&signal| _ = libc::signal(signal, libc::SIG_IGN));
            if let Some((owner, groups)) = &user {
                check(libc::setgroups(groups.len(), groups.as_ptr()))?;
                check(libc::setgid(owner.gid))?;
                check(libc::setuid(owner.uid))?;
            }
        }
        pid_writer.write_all(&process::id().to_ne_bytes())?;
        if wait.read_exact(&mut [0]).is_err() {
            // SAFETY: it ends the child without running anything of the parent's.
            unsafe { libc::_exit(1) }
        }
        Ok(())
    };
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(environment);
    // SAFETY: `prepare` makes system calls only: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    // `spawn` returns only after `exec`.
    let spawning = thread::spawn(move || command.spawn());
    let mut pid = [0; 4];
    if pid_reader.read_exact(&mut pid).is_err() {
        return Err(finish(spawning).err().unwrap_or_else(|| io::ErrorKind::Other.into()))
            .context("cannot start the command");
    }
    Ok(Held { pid: u32::from_ne_bytes(pid), release, spawning })
}

fn finish(spawning: JoinHandle<io::Result<Child>>) -> io::Result<Child> {
    spawning.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

impl Held {
    /// Lets it call `exec`.
    pub fn release(mut self) -> io::Result<Running> {
        self.release.write_all(&[0])?;
        finish(self.spawning).map(|child| Running { child })
    }
}

impl Running {
    /// Its exit status as a shell would give it, once it has exited.
    pub fn exit_code(&mut self) -> Option<u8> {
        let code = |status: ExitStatus| status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;
        self.child.try_wait().map_or(Some(1), |status| status.map(code))
    }

    /// Passes on a signal that was meant for the command. The terminal, and the job itself when it signals its
    /// group, have reached the command already, and a second SIGINT often means "skip the clean-up".
    pub fn forward(&mut self, signal: &Signal) {
        let command = self.child.id();
        let is_from_job = |sender| sender == command || host::process::descendants(&[command]).contains(&sender);
        // Until it has been waited for, its pid cannot be reused.
        if !signal.is_from_terminal && !signal.sender.is_some_and(is_from_job) && self.exit_code().is_none() {
            // SAFETY: it takes plain values.
            unsafe { libc::kill(self.child.id() as i32, signal.number) };
        }
    }
}
