//! `cargo xtask ebpf`: the BPF objects that are checked in beside the crate that embeds them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::install::rust;
use crate::shell::{Run, cannot_start, path_with, read, step, write};
use crate::workspace::{root, target_dir};

const TARGET: &str = "bpfel-unknown-none";
/// Each object's name and cargo features.
const FLAVOURS: [(&str, &str); 2] = [("modern", ""), ("legacy", "legacy")];

/// Set when cargo starts this program as its `RUSTC_WRAPPER`.
pub const WRAPPER_MODE: &str = "XTASK_WRAPS_RUSTC";

/// Builds the four objects, then stores them or, with `check`, compares them with the stored ones.
pub fn run(check: bool) -> Result<()> {
    let mut stale = Vec::new();
    for arch in Arch::ALL {
        for (flavour, features) in FLAVOURS {
            let name = format!("tracer/bpf/{arch}-{flavour}.o");
            let built = step(&format!("build {name}"), || build(arch, features))?;
            let stored = root().join(&name);
            // An untouched file keeps its time stamp, and the tracer is not built again.
            if read(&stored).is_ok_and(|stored| stored == built) {
                continue;
            }
            if check { stale.push(name) } else { write(&stored, built)? }
        }
    }
    ensure!(
        stale.is_empty(),
        "{} differ from what Rust {} makes of tracer-ebpf; run `cargo xtask ebpf` and commit them",
        stale.join(", "),
        rust::version()?
    );
    Ok(())
}

/// Runs clippy on every build of the crate.
pub fn clippy() -> Result<()> {
    for arch in Arch::ALL {
        for (_, features) in FLAVOURS {
            cargo("clippy", arch, features)?.args(["--", "--deny", "warnings"]).run()?;
        }
    }
    Ok(())
}

fn build_dir() -> PathBuf {
    target_dir().join("ebpf")
}

fn cargo(action: &str, arch: Arch, features: &str) -> Result<Command> {
    let target_arch = format!("--cfg=bpf_target_arch=\"{arch}\"");
    let flags = [&target_arch, "-Ctarget-cpu=v1", "-Clink-arg=--disable-memory-builtins", "-Cdebuginfo=0"];
    let mut command = rust::cargo_with_sources()?;
    command
        .current_dir(root().join("tracer-ebpf"))
        .args([action, "--quiet", "--release", "--locked", "-Zbuild-std=core", "--target", TARGET])
        .args(["--bin", "probes", "--features", features])
        .env("CARGO_TARGET_DIR", build_dir())
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0")
        .env("PATH", path_with(&[rust::bpf_linker()?])?)
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(WRAPPER_MODE, "1");
    Ok(command)
}

fn build(arch: Arch, features: &str) -> Result<Vec<u8>> {
    cargo("build", arch, features)?.run()?;
    let linked = build_dir().join(TARGET).join("release/probes");
    let stripped = linked.with_extension("o");
    // Stripping also drops the file symbol, which is named after a hash of the checkout's path.
    let mut objcopy = Command::new(rust::llvm()?.join("llvm-objcopy"));
    objcopy.args(["--strip-debug", "--remove-section=.BTF*", "--remove-section=.rel.BTF*"]);
    objcopy.arg(linked).arg(&stripped).run()?;
    read(&stripped)
}

/// Becomes the rustc that cargo asked for, minus everything that depends on where the sources are.
///
/// Cargo hashes a path dependency's location into `-C metadata`. That reaches symbol names and, through their
/// order, the code itself, so renaming symbols afterwards would not be enough.
pub fn wrap_rustc() -> Result<()> {
    let mut arguments = env::args_os().skip(1);
    let mut rustc = Command::new(arguments.next().context("cargo named no compiler")?);
    let arguments: Vec<OsString> = arguments.collect();
    let is_metadata = |argument: &OsStr| argument.as_encoded_bytes().starts_with(b"metadata=");
    if arguments.iter().any(|argument| argument == TARGET) && arguments.iter().any(|argument| is_metadata(argument)) {
        let package = format!("{}-{}", env::var("CARGO_PKG_NAME")?, env::var("CARGO_PKG_VERSION")?);
        let metadata = OsString::from(format!("metadata={package}"));
        rustc.args(arguments.iter().map(|argument| if is_metadata(argument) { &metadata } else { argument }));
        // Generic code of one crate is compiled into others, with its paths, so every crate remaps its own.
        for variable in ["__CARGO_TESTS_ONLY_SRC_ROOT", "CARGO_MANIFEST_DIR", "OUT_DIR"] {
            if let Ok(directory) = env::var(variable) {
                rustc.arg(format!("--remap-path-prefix={directory}={package}"));
            }
        }
    } else {
        rustc.args(arguments);
    }
    Err(rustc.exec()).with_context(|| cannot_start(&rustc))
}
