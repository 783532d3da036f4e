//! What to ask of a trace.

use std::{path::PathBuf, time::Duration};

use crate::Rules;

/// One question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Analysis {
    /// What keeps growing, and what survives each sleep.
    Leaks,
    /// Why memory ran out.
    Oom,
    /// The most that was in use.
    Peak,
    /// What the memory is for.
    Decompose,
    /// What the pool holds and does not use.
    Fragmentation,
}

impl Analysis {
    /// Each, with its name.
    pub const ALL: [(Self, &'static str); 5] = [
        (Self::Leaks, "leaks"),
        (Self::Oom, "oom"),
        (Self::Peak, "peak"),
        (Self::Decompose, "decompose"),
        (Self::Fragmentation, "fragmentation"),
    ];
}

/// Which part of a trace to report on. An empty list means all.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Processes.
    pub pids: Vec<u32>,
    /// Devices by their numbers on the host; `None` is pinned host memory.
    pub devices: Vec<Option<u32>>,
    /// Since the start of the recording. What is older still counts as live.
    pub from: Option<Duration>,
    /// Likewise.
    pub to: Option<Duration>,
}

impl Filter {
    pub(crate) fn has_pid(&self, pid: u32) -> bool {
        self.pids.is_empty() || self.pids.contains(&pid)
    }

    pub(crate) fn has_device(&self, space: &str, device: Option<u32>) -> bool {
        let wanted = if space == "host" { Some(None) } else { device.map(Some) };
        self.devices.is_empty() || wanted.is_some_and(|wanted| self.devices.contains(&wanted))
    }
}

/// How to analyse.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Those to report; all if empty.
    pub analyses: Vec<Analysis>,
    /// What stacks mean.
    pub rules: Rules,
    /// Where the user's own code is, if not everywhere outside the libraries.
    pub user_code: Vec<PathBuf>,
    /// The Python function whose calls are the steps.
    pub step_function: Option<String>,
    /// The bytes of each device, for a trace that does not say.
    pub device_memory: Option<u64>,
    /// List every live block too.
    pub lists_blocks: bool,
    /// See [`Filter`].
    pub filter: Filter,
}

impl Options {
    pub(crate) fn wants(&self, analysis: Analysis) -> bool {
        self.analyses.is_empty() || self.analyses.contains(&analysis)
    }
}
