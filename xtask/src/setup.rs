//! `cargo xtask setup`: everything that the end-to-end tests expect to find.

use anyhow::Result;

use crate::arch::Arch;
use crate::install::{apt, python};

const PACKAGES: &[&str] =
    &["binutils", "g++", "gdb", "git", "libc6-dbg", "python3", "python3-dev", "sudo", "util-linux"];
const PYTHONS: &[&str] = &["3.7", "3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"];
const TORCHES: &[&str] = &["2.10", "2.13"];

/// The torch_npu releases whose pool the tests must locate.
const WHEELS: &[&str] = &["2.1.0.post17", "2.7.1", "2.10.0", "2.14.0"];
/// With those, the newest release of every minor version.
const MORE_WHEELS: &[&str] = &[
    "2.3.1.post6",
    "2.4.0.post4",
    "2.5.1.post1",
    "2.6.0.post5",
    "2.7.1.post11",
    "2.8.0.post5",
    "2.9.1",
    "2.10.0.post7",
    "2.11.0.post3",
    "2.12.0.post3",
    "2.13.0",
];

/// Installs what is missing. `full` adds what only the tests marked `full` need.
pub fn run(full: bool) -> Result<()> {
    apt::install(PACKAGES)?;
    python::venv()?;
    for version in PYTHONS {
        python::interpreter(version)?;
    }
    for minor in TORCHES {
        python::torch(minor)?;
    }
    for version in WHEELS.iter().chain(if full { MORE_WHEELS } else { &[] }) {
        for arch in Arch::ALL {
            python::torch_npu_library(version, arch)?;
        }
    }
    Ok(())
}
