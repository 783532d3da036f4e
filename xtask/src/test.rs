//! `cargo xtask test`, `e2e` and `bench`.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;

use crate::arch::Arch;
use crate::install::{cache, python};
use crate::shell::{Run, as_root, step};
use crate::workspace::{build_tracer, cargo, root};
use crate::{ebpf, setup, vm};

/// Every check, the quick ones first.
pub fn all(full: bool) -> Result<()> {
    step("rustfmt", || {
        ["Cargo.toml", "tracer-ebpf/Cargo.toml", "fuzz/Cargo.toml"]
            .iter()
            .try_for_each(|manifest| cargo().args(["fmt", "--all", "--check", "--manifest-path", manifest]).run())
    })?;
    let ruff = python::venv()?.join("bin/ruff");
    step("ruff", || {
        Command::new(&ruff).current_dir(root()).arg("check").run()?;
        Command::new(&ruff).current_dir(root()).args(["format", "--check"]).run()
    })?;
    setup::run(full)?;
    step("clippy", || {
        cargo().args(["clippy", "--workspace", "--all-targets", "--locked", "--", "--deny", "warnings"]).run()
    })?;
    step("clippy on the BPF", ebpf::clippy)?;
    ebpf::run(true)?;
    step("unit tests", || {
        cargo().args(["test", "--workspace", "--locked"]).env("MEMSCOPE_CACHE", cache::root()?).run()
    })?;

    let tracer = build_tracer()?;
    let (first, again) = if full { ("", "not once") } else { ("not full", "not once and not full") };
    step("end-to-end tests", || pytest(&tracer, None)?.args(["tests/e2e", "-m", first]).run())?;
    // This pass mostly waits for the kernel to remove probes, so the virtual machine runs meanwhile.
    let mut legacy = pytest(&tracer, Some("legacy"))?;
    thread::scope(|scope| {
        let machine =
            scope.spawn(|| vm::run(&vm::Options { arch: Arch::Aarch64, kernel: vm::Kernel::V5_10, torch: false }));
        step("end-to-end tests with the legacy BPF", || legacy.args(["tests/e2e", "-m", again]).run())?;
        machine.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// One pytest run. `arguments` come last, so they can name other tests or markers.
pub fn e2e(full: bool, arguments: &[OsString]) -> Result<()> {
    setup::run(full)?;
    let mut pytest = pytest(&build_tracer()?, env::var("MEMSCOPE_TRACE_BPF").ok().as_deref())?;
    pytest.args(["--config-file=tests/e2e/pytest.ini", "--rootdir=.", "--override-ini=testpaths=tests/e2e"]);
    pytest.args(["-m", if full { "" } else { "not full" }]).args(arguments).run()
}

/// Runs the named benchmarks, or all.
pub fn bench(names: &[String]) -> Result<()> {
    const ALL: [&str; 2] = ["report", "snapshot"];
    if let Some(unknown) = names.iter().find(|name| !ALL.contains(&name.as_str())) {
        anyhow::bail!("there is no benchmark named {unknown}; use any of {}", ALL.join(", "));
    }
    setup::run(false)?;
    let tracer = build_tracer()?;
    cargo().args(["build", "--release", "--locked", "--package", "memscope-store", "--example", "repeat"]).run()?;
    let mut chosen = ALL.into_iter().filter(|name| names.is_empty() || names.iter().any(|wanted| wanted == name));
    chosen.try_for_each(|name| step(name, || interpreter(&tracer, None)?.arg(format!("tests/bench/{name}.py")).run()))
}

fn pytest(tracer: &Path, bpf: Option<&str>) -> Result<Command> {
    let mut command = interpreter(tracer, bpf)?;
    command.args(["-m", "pytest", "-p", "no:cacheprovider"]);
    Ok(command)
}

/// Python as root, with what the tests' harness needs.
fn interpreter(tracer: &Path, bpf: Option<&str>) -> Result<Command> {
    let mut variables = vec![
        ("MEMSCOPE_TRACE_BIN", tracer.into()),
        ("MEMSCOPE_CACHE", cache::root()?.into()),
        // Files that root leaves in the checkout or the cache are ones that the user cannot remove.
        ("PYTHONDONTWRITEBYTECODE", "1".into()),
    ];
    variables.extend(bpf.map(|object| ("MEMSCOPE_TRACE_BPF", object.into())));
    // Tests that run cargo need the user's toolchain.
    variables.extend(["PATH", "RUSTUP_HOME"].into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    let mut command = as_root(python::venv()?.join("bin/python"), &variables);
    command.current_dir(root()).env_remove("MEMSCOPE_TRACE_BPF");
    Ok(command)
}
