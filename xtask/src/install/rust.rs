//! What stable Rust lacks for BPF, cross builds and fuzzing.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{apt, cache, conda};
use crate::shell::{Run, path_with};
use crate::workspace::cargo;

const LLVM: &str = "22";
const BPF_LINKER: &str = "0.13.0";
const CARGO_FUZZ: &str = "0.13.2";

/// The compiler's version number.
pub fn version() -> Result<String> {
    let banner = Command::new("rustc").arg("--version").read()?;
    Ok(banner.split(' ').nth(1).with_context(|| format!("rustc gave no version in {banner:?}"))?.to_owned())
}

/// The standard library's sources: rustup's where that component is installed, or else conda-forge's.
pub fn library_sources() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = Path::new(&Command::new("rustc").args(["--print", "sysroot"]).read()?).join(LIBRARY);
    if own.exists() {
        return Ok(own);
    }
    let version = version()?;
    let install = |prefix: &Path| conda::create(prefix, &["--no-deps", &format!("rust-src={version}")]);
    let prefix = cache::entry(&format!("rust-src-{version}"), install);
    Ok(prefix.context("Rust's sources are missing; `rustup component add rust-src` also gets them")?.join(LIBRARY))
}

/// A cargo that accepts `-Z build-std` although it is a stable one.
pub fn cargo_with_sources() -> Result<Command> {
    let mut command = cargo();
    command.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", library_sources()?);
    Ok(command)
}

/// The directory of LLVM's programs.
pub fn llvm() -> Result<PathBuf> {
    apt::install(&[&format!("llvm-{LLVM}-dev")])?;
    Ok(format!("/usr/lib/llvm-{LLVM}/bin").into())
}

/// The directory that holds `bpf-linker`.
pub fn bpf_linker() -> Result<PathBuf> {
    let path = path_with(&[llvm()?])?;
    cargo_install("bpf-linker", BPF_LINKER, |install| {
        install.args(["--no-default-features", "--features", &format!("llvm-{LLVM}")]).env("PATH", path);
    })
}

/// The directory that holds `cargo-fuzz`.
pub fn cargo_fuzz() -> Result<PathBuf> {
    cargo_install("cargo-fuzz", CARGO_FUZZ, |_| ())
}

fn cargo_install(package: &str, version: &str, configure: impl FnOnce(&mut Command)) -> Result<PathBuf> {
    let root = cache::entry(&format!("{package}-{version}"), |root| {
        apt::install(&["g++"])?;
        let mut install = cargo();
        install.env_remove("CARGO_TARGET_DIR").args(["install", "--locked", package, "--version", version]);
        configure(install.arg("--root").arg(root));
        install.run()
    })?;
    Ok(root.join("bin"))
}
