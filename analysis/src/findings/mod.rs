//! The answers: one file for each, with its JSON shape, how it is worked out, and its text.

mod blocks;
mod decomposition;
mod fragmentation;
mod holdings;
mod host;
mod leak;
mod oom;
mod peak;
mod sleep;
mod steps;
mod suspicion;

use std::fmt::{self, Formatter};

pub use blocks::LiveBlock;
pub use decomposition::{Decomposition, ModelLayer};
pub use fragmentation::{Fragmentation, PinnedSegment, Sample};
pub use holdings::{Holdings, Owners, Share};
pub use host::HostGrowth;
pub(crate) use host::HostSamples;
pub use leak::Leak;
use memscope_ledger::Named as _;
pub use oom::{Cause, Oom};
pub use peak::{AfterProfile, Peak};
use serde::Serialize;
pub use sleep::{SleepCycle, SleepVerdict};
pub use steps::StepCount;

use crate::{
    Location, Phase,
    replay::{Context, Place, Replay},
};

/// How many rows of a list the text shows.
pub(crate) const SHOWN: usize = 5;

/// Whose memory a finding is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Whose {
    /// The process.
    pub pid: u32,
    /// `device`, or `host` for pinned memory.
    pub space: &'static str,
    /// The device's number on the host.
    pub device: Option<u32>,
}

impl Whose {
    pub(crate) fn of(replay: &Replay, (space, device): Place) -> Self {
        Self { pid: replay.pid, space: space.name(), device }
    }
}

impl fmt::Display for Whose {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.space, self.device) {
            ("host", _) => write!(f, "pid {}, pinned host memory", self.pid),
            (_, Some(device)) => write!(f, "pid {}, device {device}", self.pid),
            (_, None) => write!(f, "pid {}, unknown device", self.pid),
        }
    }
}

/// When something happened.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct When {
    /// Since the recording began.
    pub time_s: f64,
    /// Counting from 1, in the recording.
    pub step: Option<u64>,
    /// What the job was doing.
    pub phase: Option<Phase>,
}

impl When {
    pub(crate) fn of(replay: &Replay, ts_ns: i64, clock: u64, stack: u32, context: Context<'_>) -> Self {
        let phase = context.stacks[stack].phase;
        let steps = replay.steps.best().filter(|_| !phase.is_some_and(Phase::is_start_up));
        Self {
            time_s: crate::seconds(context.started, ts_ns),
            step: steps.and_then(|steps| steps.number(clock)),
            phase,
        }
    }
}

impl fmt::Display for When {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "at {:.1} s", self.time_s)?;
        self.step.iter().try_for_each(|step| write!(f, ", in step {step}"))?;
        self.phase.iter().try_for_each(|phase| write!(f, ", {}", phase.description()))
    }
}

/// The frames around `location`, innermost first, if there is more to see than that.
fn write_stack(f: &mut Formatter<'_>, stack: &[Location], location: &Location) -> fmt::Result {
    let own = stack.iter().position(|frame| (&frame.file, frame.line) == (&location.file, location.line)).unwrap_or(0);
    stack.iter().skip(own + 1).take(SHOWN).try_for_each(|frame| writeln!(f, "      called from {frame}"))
}
