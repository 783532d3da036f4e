//! What every report has: live and peak bytes by layer and line, exactly as the events give them.

mod gauge;
mod summarizer;
mod text;

use memscope_ledger::Text;
use serde::Serialize;

pub use self::summarizer::Progress;
pub(crate) use self::summarizer::Summarizer;
use crate::Location;

/// What a trace shows.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    /// How many things that processes did are stored.
    pub events: u64,
    /// How many more they did that are not.
    pub lost_events: u64,
    /// Stored events whose stack was dropped.
    pub lost_stacks: u64,
    /// Stored events whose stack lacks its outer frames.
    pub cut_stacks: u64,
    /// How long the recording ran.
    pub duration_ns: i64,
    /// The recording ended cleanly. If not, it is still running or its last seconds are missing.
    pub finished: bool,
    /// In the order in which they were first seen.
    pub processes: Vec<ProcessSummary>,
    /// What weakens or explains the result.
    pub notices: Vec<NoticeSummary>,
}

/// See [`memscope_ledger::Notice`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NoticeSummary {
    /// What kind it is.
    pub code: Text,
    /// The process that it is about.
    pub pid: Option<u32>,
    /// What happened and what to do.
    pub message: Text,
}

/// One process, at the end of the recording or as it exited.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProcessSummary {
    /// Its pid.
    pub pid: u32,
    /// Its command line.
    pub command: Option<Text>,
    /// Its container.
    pub container_id: Option<Text>,
    /// It was running before the recording began.
    pub attached_late: bool,
    /// It exited, or called `exec`, during the recording.
    pub exited: bool,
    /// Driver frees of blocks that the trace did not see allocated, and whose size is therefore unknown.
    pub unmatched_frees: u64,
    /// Its memory on each device, and pinned in the host.
    pub devices: Vec<DeviceSummary>,
    /// Allocations that failed, most frequent first.
    pub failures: Vec<FailureSummary>,
}

/// One process's memory in one place.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DeviceSummary {
    /// `device` or `host`.
    pub space: &'static str,
    /// The device's number on the host.
    pub device: Option<u32>,
    /// Pool blocks lie inside driver blocks, so these are never added up.
    pub layers: Vec<LayerSummary>,
}

/// One layer of it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LayerSummary {
    /// `pool` or `driver`.
    pub layer: &'static str,
    /// At the end.
    pub live_bytes: u64,
    /// The most at any time.
    pub peak_bytes: u64,
    /// By pool, or by driver module.
    pub parts: Vec<PartSummary>,
    /// Lines that hold memory at the end or held some at the peak, most live bytes first.
    pub lines: Vec<LineSummary>,
}

/// One pool, or one driver module.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PartSummary {
    /// Its name.
    pub name: Option<Text>,
    /// At the end. For a pool this is its own count, and includes what it held before the attach.
    pub live_bytes: u64,
    /// The most at any time, likewise.
    pub peak_bytes: u64,
    /// The live bytes whose allocation is not in the trace.
    pub untraced_bytes: u64,
    /// The live blocks whose allocation is.
    pub blocks: u64,
    /// What a pool held from the driver at its last allocation or free.
    pub reserved_bytes: Option<u64>,
}

/// What one line holds.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LineSummary {
    /// The line.
    #[serde(flatten)]
    pub location: Location,
    /// Live at the end.
    pub bytes: u64,
    /// In how many blocks.
    pub blocks: u64,
    /// The part of `bytes` that may have been freed by an event that was lost.
    pub uncertain_bytes: u64,
    /// What it held when the layer peaked.
    pub bytes_at_peak: u64,
    /// The stack of its latest allocation, as a decimal string, since JSON numbers lose 64-bit precision.
    pub stack_id: Option<String>,
}

/// Allocations that failed at one line.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FailureSummary {
    /// `pool` for a framework's out-of-memory error; `driver` includes failures that a pool went on to retry.
    pub layer: &'static str,
    /// The line.
    #[serde(flatten)]
    pub location: Location,
    /// The device.
    pub device: Option<u32>,
    /// How many.
    pub count: u64,
    /// The largest of them.
    pub largest_bytes: u64,
}
