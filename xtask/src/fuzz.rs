//! `cargo xtask fuzz`: every target in `fuzz/`, one after another.

use anyhow::{Result, ensure};

use crate::install::{apt, rust};
use crate::shell::{Run, path_with, step};
use crate::workspace::{cargo, target_dir};

/// Fuzzes each target for `seconds` and stops at the first finding.
pub fn run(seconds: u32) -> Result<()> {
    apt::install(&["g++"])?;
    let path = path_with(&[rust::cargo_fuzz()?])?;
    let fuzz = |action| {
        let mut command = cargo();
        command
            .args(["fuzz", action])
            .env("PATH", &path)
            .env("CARGO_TARGET_DIR", target_dir().join("fuzz"));
        // The instrumentation flags are unstable.
        command.env("RUSTC_BOOTSTRAP", "1");
        command
    };
    let targets = fuzz("list").read()?;
    ensure!(!targets.is_empty(), "fuzz/Cargo.toml lists no target");
    // libFuzzer's default would let a hang run for 20 minutes before reporting it.
    let limits = [format!("-max_total_time={seconds}"), "-timeout=10".to_owned()];
    targets.lines().try_for_each(|target| {
        step(&format!("fuzz {target}"), || fuzz("run").args([target, "--"]).args(&limits).run())
    })
}
