//! `cargo xtask fuzz`: every target in `fuzz/`, one after another.

use anyhow::{Result, ensure};

use crate::install::{apt, rust};
use crate::shell::{Run, copy, fresh_dir, path_with, step};
use crate::workspace::{build_standin, cargo, root, target_dir};

/// Fuzzes each target for `seconds` and stops at the first finding.
pub fn run(seconds: u32) -> Result<()> {
    apt::install(&["g++", "python3"])?;
    let path = path_with(&[rust::cargo_fuzz()?])?;
    let fuzz = |action| {
        let mut command = cargo();
        command.args(["fuzz", action]).env("PATH", &path).env("CARGO_TARGET_DIR", target_dir().join("fuzz"));
        // The instrumentation flags are unstable.
        command.env("RUSTC_BOOTSTRAP", "1");
        command
    };
    let targets = fuzz("list").read()?;
    ensure!(!targets.is_empty(), "fuzz/Cargo.toml lists no target");
    seed_elf_corpus()?;
    // libFuzzer's default would let a hang run for 20 minutes before reporting it.
    let limits = [&format!("-max_total_time={seconds}"), "-timeout=10", "-max_len=131072"];
    for target in targets.lines() {
        step(&format!("fuzz {target}"), || fuzz("run").args([target, "--"]).args(limits).run())?;
    }
    Ok(())
}

/// Random bytes seldom get past an ELF header, so the fuzzer starts from small real libraries with DWARF.
fn seed_elf_corpus() -> Result<()> {
    let standin = fresh_dir(target_dir().join("fuzz/standin"))?;
    build_standin(&standin).args(["--layout", "split"]).run()?;
    ["libascend_hal.so", "libacl_dvpp.so"]
        .iter()
        .try_for_each(|library| copy(&standin.join(library), &root().join("fuzz/corpus/elf").join(library)))
}
