//! `cargo xtask vm`: the real tracer on another kernel or architecture.
//!
//! The guest (`tests/vm/init.sh`) traces jobs that write down what they did. The host (`tests/vm/judge.py`)
//! compares each trace with that record.

mod debian;
mod guest;
mod qemu;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::arch::Arch;
use crate::install::python;
use crate::portable::Portable;
use crate::shell::{fresh_dir, step};
use crate::workspace::{root, target_dir};

/// Which guest to boot and what to run in it.
#[derive(Args)]
pub struct Options {
    /// The guest's architecture
    #[arg(long, default_value = "aarch64")]
    pub arch: Arch,
    /// The guest's kernel
    #[arg(long, default_value = "5.10")]
    pub kernel: Kernel,
    /// Run real torch and torch_npu in place of the C and Python jobs (aarch64 only; slow)
    #[arg(long)]
    pub torch: bool,
}

impl Options {
    fn jobs(&self) -> &'static [&'static str] {
        match self.arch {
            _ if self.torch => &["torch"],
            Arch::Aarch64 => &["c", "c-pac", "python"],
            Arch::X86_64 => &["c", "python"],
        }
    }

    /// One name for each recording: `JOB.HOW.BPF`.
    fn cases(&self) -> Vec<String> {
        let ways = ["attach.auto", "launch.auto", "attach.legacy", "launch.legacy"];
        self.jobs().iter().flat_map(|job| ways.map(|way| format!("{job}.{way}"))).collect()
    }
}

/// A Linux release that Debian ships.
#[derive(Clone, Copy, ValueEnum)]
pub enum Kernel {
    /// From Debian 11.
    #[value(name = "5.10")]
    V5_10,
    /// From Debian 12.
    #[value(name = "6.1")]
    V6_1,
}

impl Kernel {
    fn version(self) -> &'static str {
        match self {
            Self::V5_10 => "5.10",
            Self::V6_1 => "6.1",
        }
    }

    fn debian_suite(self) -> &'static str {
        match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
        }
    }
}

/// Boots the guest and succeeds only if every trace is right.
pub fn run(options: &Options) -> Result<()> {
    let (arch, kernel) = (options.arch, options.kernel.version());
    ensure!(
        !options.torch || arch == Arch::Aarch64,
        "PyPI's x86_64 torch needs gigabytes of CUDA libraries; use --arch aarch64, or `cargo xtask e2e` for x86_64"
    );
    let python = python::venv()?.join("bin/python");
    let tracer = Portable::build(arch)?;
    let name = format!("{arch}-{kernel}{}", if options.torch { "-torch" } else { "" });
    let work = fresh_dir(target_dir().join("vm").join(&name))?;
    let results = fresh_dir(work.join("results"))?;
    let cases = options.cases();

    let guest = step("assemble the guest", || guest::build(options, &tracer.binary, &cases, &work))?;
    step(&format!("run {name} in QEMU"), || qemu::boot(options, &guest, &results))?;
    std::fs::remove_file(&guest.initrd)?;
    let mut judge = Command::new(python);
    judge.arg(root().join("tests/vm/judge.py")).arg(&results).args([&arch.to_string(), kernel]).args(cases);
    ensure!(
        judge.status().context("cannot start the judge")?.success(),
        "not every trace is right; the traces and logs are in {}",
        results.display()
    );
    Ok(())
}
