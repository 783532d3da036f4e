//! Interpreters, PyTorch environments and wheels.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{apt, cache, conda};
use crate::arch::Arch;
use crate::shell::{Run, list, read, remove_dir};
use crate::workspace;

/// The Python version of every torch environment and downloaded wheel.
pub const TORCH_PYTHON: &str = "3.11";

fn pip(environment: &Path, action: &str) -> Command {
    let mut command = Command::new(environment.join("bin/python"));
    command.args(["-m", "pip", action, "--quiet"]).env("PIP_ROOT_USER_ACTION", "ignore");
    command
}

/// The virtual environment with pytest, DuckDB and ruff.
pub fn venv() -> Result<PathBuf> {
    let requirements = workspace::root().join("tests/requirements.txt");
    cache::entry_from("venv", &read(&requirements)?, |venv| {
        apt::install(&["python3-venv"])?;
        Command::new("/usr/bin/python3").args(["-m", "venv"]).arg(venv).run()?;
        pip(venv, "install").arg("--requirement").arg(&requirements).run()
    })
}

/// CPython `version` with its headers. A trailing `t` asks for the free-threaded build.
pub fn interpreter(version: &str) -> Result<PathBuf> {
    let package = match version.strip_suffix('t') {
        Some(number) => format!("python-freethreading={number}"),
        None => format!("python={version}"),
    };
    cache::entry(&format!("python-{version}"), |prefix| conda::create(prefix, &[&package]))
}

/// An environment with PyTorch and torch_npu of one minor version.
pub fn torch(minor: &str) -> Result<PathBuf> {
    cache::entry(&format!("torch-{minor}"), |prefix| {
        let (python, torch) = (format!("python={TORCH_PYTHON}"), format!("pytorch={minor}.0=cpu_generic*"));
        conda::create(prefix, &[&python, &torch, "numpy", "pyyaml", "pip"])?;
        // The wheel asks for a `+cpu` build of torch, which PyPI lacks.
        pip(prefix, "install").args(["--no-deps", &format!("torch-npu=={minor}.0")]).run()
    })
}

/// A pip `action` on wheels for `arch`, which need not be this machine's, without their dependencies.
pub fn pip_for(arch: Arch, action: &str) -> Result<Command> {
    let mut command = pip(&venv()?, action);
    command.args(["--no-deps", "--only-binary=:all:", "--python-version", TORCH_PYTHON]);
    command.args(["_2_28", "_2_27", "2014"].map(|glibc| format!("--platform=manylinux{glibc}_{arch}")));
    Ok(command)
}

/// A directory that holds `libtorch_npu.so` from one release of torch_npu.
pub fn torch_npu_library(version: &str, arch: Arch) -> Result<PathBuf> {
    cache::entry(&format!("wheels/{version}-{arch}"), |directory| {
        apt::install(&["unzip"])?;
        let download = directory.join("download");
        pip_for(arch, "download")?.arg("--dest").arg(&download).arg(format!("torch-npu=={version}")).run()?;
        let mut unzip = Command::new("unzip");
        unzip.args(["-q", "-j"]).args(list(&download)?).args(["torch_npu/lib/libtorch_npu.so", "-d"]).arg(directory);
        unzip.run()?;
        remove_dir(&download)
    })
}
