//! Debian packages for this machine.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, on_path, step};

/// Installs those of `packages` that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    ensure!(on_path("apt-get"), "this task installs Debian packages ({}); run it on Debian", packages.join(", "));
    let missing: Vec<_> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    step(&format!("install {}", missing.join(", ")), || {
        let root = |program| as_root(program, &[("DEBIAN_FRONTEND", "noninteractive".into())]);
        // apt refuses to work after an interrupted install until this has run.
        root("dpkg").args(["--configure", "--pending"]).run()?;
        update();
        root("apt-get").args(["install", "-qq", "--no-install-recommends"]).args(&missing).run()
    })
}

/// Refreshes the machine's package lists.
pub fn update() {
    // One unreachable third-party source fails the whole update, although the packages that we need are listed.
    if let Err(error) = as_root("apt-get", &[]).args(["update", "-qq"]).run() {
        eprintln!("warning: {error:#}; going on with the package lists at hand");
    }
}

fn is_installed(package: &str) -> bool {
    let query = Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}\n", package]).output();
    query.is_ok_and(|output| output.stdout.starts_with(b"installed"))
}
