//! Environments from conda-forge.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, on_path};

/// Creates an environment at `prefix`. `arguments` are package specifications and options for `micromamba create`.
pub fn create(prefix: &Path, arguments: &[&str]) -> Result<()> {
    ensure!(
        on_path("micromamba"),
        "micromamba is not on PATH; install it (see \"Micromamba Installation\" in the mamba manual) and run this again"
    );
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(arguments)
        .run()
}
