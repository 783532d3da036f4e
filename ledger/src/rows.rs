//! The rows of a trace's other tables.

use crate::{Text, named};

named! {
    /// What kind of code a frame is in.
    Language {
        /// Machine code.
        #[default]
        Native = "native",
        /// CPython bytecode.
        Python = "python",
    }
}

named! {
    /// Which outer frames a stack lacks.
    Cut {
        /// Native ones.
        #[default]
        Native = "native",
        /// Python ones.
        Python = "python",
        /// Both kinds.
        Both = "both",
    }
}

impl Cut {
    /// `None` for a whole stack.
    pub fn of(native: bool, python: bool) -> Option<Self> {
        match (native, python) {
            (false, false) => None,
            (true, false) => Some(Self::Native),
            (false, true) => Some(Self::Python),
            (true, true) => Some(Self::Both),
        }
    }
}

/// One frame of one stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// A hash of the stack's content.
    pub stack_id: u64,
    /// 0 is innermost.
    pub depth: u32,
    /// What kind of code it is in.
    pub lang: Language,
    /// Absent where a library is stripped or an object was corrupt.
    pub function: Option<Text>,
    /// The source file.
    pub file: Option<Text>,
    /// The line in it.
    pub line: Option<u32>,
    /// A native frame's library or executable.
    pub object: Option<Text>,
    /// That file's build id.
    pub build_id: Option<Text>,
    /// The frame's program counter, less the file's load bias.
    pub offset: Option<u64>,
    /// The compiler inlined this function into the next frame's.
    pub inlined: bool,
    /// The frame belongs to the thread that is waiting in `backward()` for the one that allocated.
    pub waiting: bool,
    /// The autograd node that the stack is running; the same in all of its rows.
    pub node: Option<Text>,
    /// What the stack lacks; the same in all of its rows.
    pub cut: Option<Cut>,
}

/// One program run by one process: `exec` starts another, and so does a reused pid.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    /// Unique in the trace.
    pub process_id: u32,
    /// As the tracer's pid namespace numbers it.
    pub pid: u32,
    /// Its parent's, likewise.
    pub parent_pid: Option<u32>,
    /// When recording of it began.
    pub ts_ns: i64,
    /// It was already running then, so it may hold memory that the trace does not show.
    pub attached_late: bool,
    /// Its arguments, joined by spaces.
    pub command: Option<Text>,
    /// The container that it runs in.
    pub container_id: Option<Text>,
    /// Its interpreter's version.
    pub python: Option<Text>,
}

/// How much ordinary host memory a process used at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// When.
    pub ts_ns: i64,
    /// It has a [`Process`] only if it has events.
    pub process_id: u32,
    /// As the tracer's pid namespace numbers it.
    pub pid: u32,
    /// Its resident bytes.
    pub rss_bytes: Option<u64>,
    /// What is charged to its cgroup, page cache included.
    pub cgroup_bytes: Option<u64>,
    /// That cgroup's own limit.
    pub cgroup_limit: Option<u64>,
}

/// Something that weakens or explains a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notice {
    /// When it began.
    pub ts_ns: i64,
    /// When it ended, if it lasted.
    pub end_ts_ns: Option<i64>,
    /// The process that it is about.
    pub pid: Option<u32>,
    /// What kind it is, for programs.
    pub code: Text,
    /// What happened and what to do, for people.
    pub message: Text,
}

/// Where and how a trace was made. One row is written at the start, and one more at a clean end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recording {
    /// When it began.
    pub ts_ns: i64,
    /// When it ended, in the second row.
    pub end_ts_ns: Option<i64>,
    /// How many rows `events` has, in the second row.
    pub event_rows: Option<u64>,
    /// The host's name.
    pub host: Text,
    /// Its kernel's release.
    pub kernel: Text,
    /// `x86_64` or `aarch64`.
    pub architecture: Text,
    /// The version of memscope-trace.
    pub tool_version: Text,
    /// The options that shaped it.
    pub options: Text,
}
