//! `cargo xtask demo`: find a leak in a running job, with no NPU.

use std::io::{BufRead, BufReader};
use std::process::{self, Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, as_root, cannot_start, fresh_dir, on_path, step};
use crate::workspace::{build_standin, build_tracer, root, target_dir};

/// Starts the job, records it for three seconds and stops it.
pub fn run() -> Result<()> {
    for program in ["cc", "python3"] {
        ensure!(on_path(program), "{program} is not on PATH; install a C compiler and Python 3, then run this again");
    }
    let tracer = build_tracer()?;
    let directory = target_dir().join("demo");
    let standin = fresh_dir(directory.join("standin"))?;
    step("build the stand-in CANN", || build_standin(&standin).run())?;

    // The job stops when its input closes, so it cannot outlive us.
    let mut python = Command::new("python3");
    python.arg(root().join("tests/standin/demo_job.py")).env("LD_LIBRARY_PATH", &standin);
    let mut job = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().with_context(|| cannot_start(&python))?;
    let mut pid = String::new();
    BufReader::new(job.stdout.as_mut().context("the job has no output")?).read_line(&mut pid)?;
    let pid = pid.trim();
    ensure!(!pid.is_empty(), "the demo job ended before it was ready");

    // Root owns an earlier run's trace, so each run takes a new name.
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let trace = directory.join(format!("trace-{now}-{}", process::id()));
    eprintln!("==> sudo memscope-trace --pid {pid} --duration 3s -o {}", trace.display());
    let recorded = as_root(&tracer, &[]).args(["--pid", pid, "--duration", "3s", "-o"]).arg(&trace).run();
    drop(job.stdin.take());
    let status = job.wait()?;
    recorded?;
    ensure!(status.success(), "the demo job failed ({status})");
    eprintln!("\nTo see this again, without root: {} report {}", tracer.display(), trace.display());
    Ok(())
}
