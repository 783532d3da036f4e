//! The command line.

mod record;
mod report;

use clap::{CommandFactory as _, Parser, Subcommand, error::ErrorKind};
pub use record::*;
pub use report::*;

/// Attach to a running job and find the line that holds its accelerator memory.
#[derive(Debug, Parser)]
#[command(name = "memscope-trace", version, arg_required_else_help = true, subcommand_negates_reqs = true)]
#[command(override_usage = "sudo memscope-trace --pid PID[,PID...] [OPTIONS]
       sudo memscope-trace [OPTIONS] -- COMMAND [ARG...]
       sudo memscope-trace snapshot --pid PID [-o DIR]
       memscope-trace report TRACE [--analysis LIST] [--format text|json]
       memscope-trace diff TRACE TRACE | diff TRACE --between A,B
       sudo memscope-trace doctor [--pid PID]")]
pub struct Cli {
    #[command(subcommand)]
    pub subcommand: Option<Command>,
    #[command(flatten)]
    pub record: RecordOptions,
    /// Say what is being probed, and show the BPF programs' log
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

impl Cli {
    pub fn from_arguments() -> Self {
        let cli = Self::parse();
        if cli.subcommand.is_some() && !cli.record.pid.is_empty() {
            Self::command()
                .error(ErrorKind::ArgumentConflict, "put --pid after the subcommand, or leave it out")
                .exit();
        }
        cli
    }
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show what a running job holds now, by owner and by model layer, and leave a trace of it
    Snapshot(SnapshotOptions),
    /// Find leaks, explain out-of-memory errors, and say what holds the memory; needs no root
    Report(ReportOptions),
    /// Show what changed, by source line, between two traces, steps or times; needs no root
    Diff(DiffOptions),
    /// Show what this kernel and a process support, and what to do about each gap
    Doctor(DoctorOptions),
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Man,
    #[command(hide = true, name = crate::bpf::seccomp::SUBCOMMAND)]
    SeccompSubject,
}

/// A size such as `512`, `64M` or `32GiB`, in powers of 1024.
fn bytes(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit.to_ascii_uppercase().trim_end_matches('B').trim_end_matches('I') {
        "" => Some(1),
        "K" => Some(1 << 10),
        "M" => Some(1 << 20),
        "G" => Some(1 << 30),
        _ => None,
    };
    digits.parse::<u64>().ok()?.checked_mul(scale?)
}
