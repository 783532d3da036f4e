//! The signals that end a recording, or are passed to a command.

use std::{io, mem, ptr};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ, c_int};
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithRawSiginfo};

/// A file size limit is then an error to report, like a full disk.
const WATCHED: [c_int; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXFSZ];

pub struct Signal {
    pub number: c_int,
    /// The terminal sent it to its whole foreground group, a command of ours included.
    pub is_from_terminal: bool,
    /// The process that sent it, if one did.
    pub sender: Option<u32>,
}

impl Signal {
    pub fn asks_to_stop(&self) -> bool {
        matches!(self.number, SIGINT | SIGTERM | SIGHUP | SIGQUIT)
    }
}

pub struct Signals {
    queue: SignalsInfo<WithRawSiginfo>,
    /// Those that were ignored when the tracer started, as a command should find them.
    pub ignored: Vec<c_int>,
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Signals {
    pub fn watch() -> io::Result<Self> {
        let ignored: Vec<c_int> = WATCHED.into_iter().filter(|&signal| is_ignored(signal)).collect();
        // nohup is obeyed. A script's `&` ignores SIGINT too, but `kill -INT` must still end a recording.
        let watched = WATCHED.into_iter().filter(|signal| *signal != SIGHUP || !ignored.contains(signal));
        Ok(Self { queue: SignalsInfo::new(watched)?, ignored })
    }

    pub fn pending(&mut self) -> impl Iterator<Item = Signal> {
        let signals = self.queue.pending().filter(|signal| signal.si_signo != SIGXFSZ);
        signals.map(|signal| Signal {
            number: signal.si_signo,
            is_from_terminal: signal.si_code == libc::SI_KERNEL,
            // SAFETY: `kill` fills in the sender.
            sender: (signal.si_code == libc::SI_USER).then(|| unsafe { signal.si_pid() } as u32),
        })
    }
}
