//! Where things are in the checkout, and the builds that several tasks share.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, step};

/// The name of the product's package and of its binary.
pub const TRACER: &str = "memscope-trace";

/// The top of the checkout.
pub fn root() -> PathBuf {
    // Cargo's word at run time comes first: checkouts that share a target directory share this binary.
    let mut path = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into()));
    path.pop();
    path
}

/// Where build products go.
pub fn target_dir() -> PathBuf {
    let chosen = env::var_os("CARGO_TARGET_DIR").and_then(|path| std::path::absolute(path).ok());
    chosen.unwrap_or_else(|| root().join("target"))
}

/// The cargo that started us, at the top of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).env("CARGO_TARGET_DIR", target_dir());
    command
}

/// Builds the tracer for this machine and returns the binary.
pub fn build_tracer() -> Result<PathBuf> {
    step("release build", || cargo().args(["build", "--release", "--locked", "--package", TRACER]).run())?;
    Ok(target_dir().join("release").join(TRACER))
}

/// The command that builds the stand-in CANN into `out`.
pub fn build_standin(out: &Path) -> Command {
    let mut command = Command::new("python3");
    command.arg(root().join("tests/standin/build.py")).arg(out);
    command
}
