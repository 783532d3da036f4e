//! Development tasks. Each installs what it needs, so any of them can be the first command on a new machine.

mod arch;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod install;
mod portable;
mod setup;
mod shell;
mod test;
mod vm;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Development tasks for memscope-trace
///
/// Downloads are kept in $MEMSCOPE_CACHE, by default memscope-trace in $XDG_CACHE_HOME or ~/.cache.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Attach to a leaking job on the stand-in CANN and print the report
    Demo,
    /// Run every check: formatting, lints, unit tests, end-to-end tests and an aarch64 virtual machine
    Test {
        /// Also run the tests marked `full`
        #[arg(long)]
        full: bool,
    },
    /// Run the end-to-end tests once
    E2e {
        /// Also run the tests marked `full`
        #[arg(long)]
        full: bool,
        /// Arguments for pytest
        #[arg(last = true)]
        pytest: Vec<OsString>,
    },
    /// Install what the end-to-end tests need
    Setup {
        /// Also install what the tests marked `full` need
        #[arg(long)]
        full: bool,
    },
    /// Rebuild the BPF objects in tracer/bpf
    Ebpf {
        /// Change nothing, and fail if the objects are stale
        #[arg(long)]
        check: bool,
    },
    /// Run the benchmarks in tests/bench
    Bench {
        /// Which, such as `report` [default: all]
        names: Vec<String>,
    },
    /// Run each fuzz target
    Fuzz {
        /// How long to run each one
        #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Run the tracer on a Debian kernel in QEMU and check its traces
    Vm(vm::Options),
    /// Build a release tarball for each architecture
    Dist,
}

fn run() -> Result<()> {
    if std::env::var_os(ebpf::WRAPPER_MODE).is_some() {
        return ebpf::wrap_rustc();
    }
    match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test { full } => test::all(full),
        Task::E2e { full, pytest } => test::e2e(full, &pytest),
        Task::Setup { full } => setup::run(full),
        Task::Ebpf { check } => ebpf::run(check),
        Task::Bench { names } => test::bench(&names),
        Task::Fuzz { seconds } => fuzz::run(seconds),
        Task::Vm(options) => vm::run(&options),
        Task::Dist => dist::run(),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
