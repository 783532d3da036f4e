//! The options of the commands that examine processes.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{ArgGroup, Args, ValueEnum};
use memscope_ledger::{Layer, Named as _};

use super::AnalysisOptions;

/// The most frames of each kind that a stack can have.
pub const MAX_NATIVE_FRAMES: u32 = 1024;
pub const MAX_PYTHON_FRAMES: u32 = 720;

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct RecordOptions {
    /// Record these running processes, and their children
    #[arg(short, long, group = "target", value_delimiter = ',', value_parser = pid())]
    pub pid: Vec<u32>,
    /// Start this command and record it from its first allocation
    #[arg(last = true, group = "target")]
    pub command: Vec<OsString>,
    /// The trace's directory, new or empty [default: memscope-DATE-TIME-N]
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Stop after this long, such as 30s or 2h [default: at Ctrl-C, or when the last target exits]
    #[arg(short, long, value_parser = duration)]
    pub duration: Option<Duration>,
    /// Which frames to keep, and at most how many: c[:N],python[:N] or none
    #[arg(long, value_name = "LIST", default_value = "c,python", value_parser = call_stack)]
    pub call_stack: CallStack,
    /// Which layers to probe: driver, pool
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "driver,pool", value_parser = layer)]
    pub layers: Vec<Layer>,
    /// Leave children alone
    #[arg(long)]
    pub no_follow: bool,
    /// Read neither the blocks that are there at the attach nor the names of tensors
    #[arg(long)]
    pub no_census: bool,
    #[command(flatten)]
    pub walk: WalkOptions,
    /// Keep recording a process that has no CANN library and shows no sign of loading one
    #[arg(long)]
    pub wait: bool,
    /// Probe this library, or those in this directory, before the target loads it
    #[arg(long, value_name = "PATH")]
    pub library: Vec<PathBuf>,
    /// Where breakpoints go [default: process with --pid, library with a command]
    #[arg(long, value_name = "SCOPE")]
    pub probe_scope: Option<ProbeScope>,
    /// The size of the kernel's event buffer, from 256K to 1G [default: 128M; on Linux 4.19 at least 2M a CPU]
    #[arg(long, value_name = "SIZE", value_parser = buffer_size)]
    pub buffer_size: Option<u32>,
    #[command(flatten)]
    pub system: SystemOptions,
    #[command(flatten)]
    pub analysis: AnalysisOptions,
    #[arg(skip)]
    pub is_snapshot: bool,
}

#[derive(Debug, Args)]
pub struct SnapshotOptions {
    /// Read these running processes, and their children
    #[arg(short, long, required = true, value_delimiter = ',', value_parser = pid())]
    pub pid: Vec<u32>,
    /// The trace's directory, new or empty [default: memscope-DATE-TIME-N]
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Leave children alone
    #[arg(long)]
    pub no_follow: bool,
    #[command(flatten)]
    pub walk: WalkOptions,
    #[command(flatten)]
    pub system: SystemOptions,
    #[command(flatten)]
    pub analysis: AnalysisOptions,
}

/// A snapshot is the shortest recording: only events can make a census of a busy job exact.
impl From<SnapshotOptions> for RecordOptions {
    fn from(SnapshotOptions { pid, output, no_follow, walk, system, analysis }: SnapshotOptions) -> Self {
        Self {
            pid,
            command: Vec::new(),
            output,
            duration: Some(Duration::ZERO),
            call_stack: CallStack::default(),
            layers: vec![Layer::Driver, Layer::Pool],
            no_follow,
            no_census: false,
            walk,
            wait: false,
            library: Vec::new(),
            probe_scope: None,
            buffer_size: None,
            system,
            analysis,
            is_snapshot: true,
        }
    }
}

#[derive(Debug, Args)]
pub struct WalkOptions {
    /// How long one walk of a process's Python objects may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = walk_limit)]
    pub walk_limit: Duration,
}

#[derive(Debug, Args)]
pub struct SystemOptions {
    /// Which BPF programs to load
    #[arg(long, value_name = "KIND", default_value = "auto", env = "MEMSCOPE_TRACE_BPF")]
    pub bpf: BpfChoice,
    /// Where the NPU driver's procfs files are
    #[arg(long, value_name = "DIR", default_value = "/proc")]
    pub driver_proc: PathBuf,
}

#[derive(Debug, Args)]
pub struct DoctorOptions {
    /// Examine this process too; it is only read, not probed
    #[arg(short, long, value_parser = pid())]
    pub pid: Option<u32>,
    #[command(flatten)]
    pub system: SystemOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BpfChoice {
    /// The best that the kernel accepts
    Auto,
    /// Those for Linux 5.10 and later
    Modern,
    /// Those for Linux 4.19
    Legacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ProbeScope {
    /// In the targets alone; a new child is unseen for a moment
    Process,
    /// In every process that uses the library; others are slowed a little, and never recorded
    Library,
}

/// How many frames of each kind to keep; 0 is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallStack {
    pub native: u32,
    pub python: u32,
}

fn pid() -> impl clap::builder::TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(1..=i64::from(i32::MAX))
}

fn layer(text: &str) -> Result<Layer, &'static str> {
    Layer::from_name(text).ok_or("use driver, pool or both")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("use a time above zero, such as 30s, 5m or 2h")
}

fn walk_limit(text: &str) -> Result<Duration, &'static str> {
    duration(text).ok().filter(|limit| limit.as_secs() <= 3600).ok_or("use a time above zero and up to 1h, such as 30s")
}

fn call_stack(text: &str) -> Result<CallStack, String> {
    let mut stack = CallStack::default();
    for item in text.split(',').filter(|_| text != "none") {
        let (name, count) = item.split_once(':').map_or((item, None), |(name, count)| (name, Some(count)));
        let (limit, most) = match name {
            "c" => (&mut stack.native, MAX_NATIVE_FRAMES),
            "python" => (&mut stack.python, MAX_PYTHON_FRAMES),
            _ => return Err("use c[:N], python[:N], both with a comma, or none".into()),
        };
        let count = count.map_or(Some(most), |count| count.parse().ok()).filter(|&count| count > 0);
        *limit = count.ok_or_else(|| format!("the number after {name}: must be above zero"))?.min(most);
    }
    Ok(stack)
}

fn buffer_size(text: &str) -> Result<u32, &'static str> {
    let bytes = super::bytes(text).and_then(|bytes| u32::try_from(bytes).ok());
    let bytes = bytes.filter(|bytes| (256 << 10..=1 << 30).contains(bytes)).ok_or("use a size from 256K to 1G")?;
    Ok(1 << bytes.ilog2())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_stack_lists() {
        assert_eq!(call_stack("none"), Ok(CallStack { native: 0, python: 0 }));
        assert_eq!(call_stack("python:5"), Ok(CallStack { native: 0, python: 5 }));
        assert_eq!(call_stack("c:99999,python"), Ok(CallStack { native: 1024, python: 720 }));
        for bad in ["", "c:", "c:0", "c:-1", "none,c", "java"] {
            assert!(call_stack(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_round_down_to_a_power_of_two() {
        assert_eq!(buffer_size("256K"), Ok(262_144));
        assert_eq!(buffer_size("100MiB"), Ok(67_108_864));
        for bad in ["", "1", "5G", "12X", "-4M", "99999999999"] {
            assert!(buffer_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn durations() {
        assert_eq!(duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("2m"), Ok(Duration::from_secs(120)));
        for bad in ["0", "0s", "-1", "inf", "soon"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }
}
