//! Debian packages of any release and architecture, unpacked without touching this machine's own apt state.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::install::apt;
use crate::shell::{Run, create_dir, fresh_dir, list, write};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// A private apt that believes that nothing is installed.
pub struct Archive {
    state: PathBuf,
    arch: Arch,
}

impl Archive {
    /// Fetches the package list of `suite` into the scratch directory `state`.
    pub fn open(state: PathBuf, suite: &str, arch: Arch) -> Result<Self> {
        apt::install(&["debian-archive-keyring"])?;
        let archive = Self { state: fresh_dir(state)?, arch };
        for directory in ["lists/partial", "archives/partial", "empty"] {
            create_dir(&archive.state.join(directory))?;
        }
        write(&archive.state.join("status"), "")?;
        write(&archive.state.join("sources.list"), format!("deb [signed-by={KEYRING}] {} {suite} main\n", mirror()?))?;
        archive.apt("apt-get").args(["update", "-qq", "--error-on=any"]).run()?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let paths = [
            ("Dir::State", ""),
            ("Dir::State::status", "status"),
            ("Dir::Cache", ""),
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "empty"),
            ("Dir::Etc::PreferencesParts", "empty"),
        ];
        let mut command = Command::new(program);
        command.args(paths.map(|(option, path)| format!("-o{option}={}", self.state.join(path).display())));
        command.args(["Architecture", "Architectures"].map(|option| format!("-oAPT::{option}={}", self.arch.debian())));
        // apt's own download user cannot enter a cache under root's home.
        command.args(["-oAPT::Sandbox::User=root", "-oAcquire::Languages=none", "-oDebug::NoLocking=true"]);
        command.env("LC_ALL", "C").current_dir(self.state.join("archives"));
        command
    }

    /// Unpacks `packages` and all that they depend on into `root`.
    pub fn unpack_with_dependencies(&self, packages: &[&str], root: &Path) -> Result<()> {
        let options = ["install", "-qq", "--download-only", "--no-install-recommends"];
        self.apt("apt-get").args(options).args(packages).run()?;
        self.unpack(root)
    }

    /// Unpacks the release's current cloud kernel into `root`.
    pub fn unpack_kernel(&self, root: &Path) -> Result<()> {
        let meta = format!("linux-image-cloud-{}", self.arch.debian());
        let depends = self.apt("apt-cache").args(["depends", &meta]).read()?;
        let image = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        let image = image.with_context(|| format!("{meta} names no kernel"))?;
        self.apt("apt-get").args(["download", "-qq", image]).run()?;
        self.unpack(root)
    }

    fn unpack(&self, root: &Path) -> Result<()> {
        let files = list(&self.state.join("archives"))?;
        let mut packages = files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "deb"));
        packages.try_for_each(|package| Command::new("dpkg-deb").arg("--extract").arg(package).arg(root).run())
    }
}

/// The Debian mirror that this machine uses.
fn mirror() -> Result<String> {
    let query = ["indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"];
    let find = || Ok::<_, anyhow::Error>(Command::new("apt-get").args(query).read()?.lines().next().map(str::to_owned));
    if let Some(mirror) = find()? {
        return Ok(mirror);
    }
    // Container images come without package lists.
    apt::update();
    find()?.context("this machine's apt sources name no Debian mirror to take kernels from; add one")
}
