//! The tracer built for either architecture against an old glibc, as released and as run in virtual machines.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::install::{apt, cache, conda, rust};
use crate::shell::{Run, step};
use crate::workspace::{TRACER, cargo, root, target_dir};

/// The oldest glibc that Rust supports. Ascend hosts have 2.27 and later.
const GLIBC: [u32; 2] = [2, 17];

/// A tracer binary and the old libraries that it was linked against.
pub struct Portable {
    /// The binary.
    pub binary: PathBuf,
    arch: Arch,
    sysroot: Sysroot,
}

struct Sysroot {
    root: PathBuf,
    libgcc: PathBuf,
}

impl Sysroot {
    fn install(arch: Arch) -> Result<Self> {
        let [major, minor] = GLIBC;
        let prefix = cache::entry(&format!("glibc-{major}.{minor}-{arch}"), |prefix| {
            let sysroot = format!("sysroot_{}={major}.{minor}", arch.conda());
            let headers = format!("kernel-headers_{}", arch.conda());
            // Debian's libgcc_s needs Debian's glibc.
            conda::create(prefix, &["--platform", arch.conda(), "--no-deps", &sysroot, &headers, "libgcc"])
        })?;
        Ok(Self { root: prefix.join(format!("{arch}-conda-linux-gnu/sysroot")), libgcc: prefix.join("lib") })
    }

    // `--sysroot` is not enough: Debian's compilers look in their own glibc's directories first.
    fn link_flags(&self) -> Vec<String> {
        let root = self.root.display();
        vec![
            format!("--sysroot={root}"),
            format!("-B{root}/usr/lib64"),
            format!("-L{root}/usr/lib64"),
            format!("-Wl,-rpath-link,{root}/lib64"),
            format!("-L{}", self.libgcc.display()),
        ]
    }

    fn compile_flags(&self, compiler: &str) -> Result<String> {
        let intrinsics = Command::new(compiler).arg("-print-file-name=include").read()?;
        Ok(format!("-nostdinc -isystem '{intrinsics}' -isystem '{}/usr/include'", self.root.display()))
    }
}

impl Portable {
    /// Builds the tracer and checks that it asks for no newer glibc.
    pub fn build(arch: Arch) -> Result<Self> {
        let compiler = arch.c_compiler()?;
        let sysroot = Sysroot::install(arch)?;
        let target = format!("{arch}-unknown-linux-gnu");
        // Build scripts watch RUSTC_BOOTSTRAP, so in one directory each architecture's build would undo the other's.
        let build_dir = target_dir().join(format!("portable-{arch}"));

        let mut flags = vec![format!("-Clinker={compiler}")];
        flags.extend(sysroot.link_flags().iter().map(|flag| format!("-Clink-arg={flag}")));
        // Panic messages should not name the builder's directories.
        for (from, to) in [(std::env::home_dir().unwrap_or_else(root), "~"), (cache::root()?, "cache")] {
            flags.push(format!("--remap-path-prefix={}={to}", from.display()));
        }

        let libraries = Command::new("rustc").args(["--print", "target-libdir", "--target", &target]).read()?;
        let has_std = Path::new(&libraries).exists();
        let mut build = if has_std { cargo() } else { rust::cargo_with_sources()? };
        build
            .args(["build", "--release", "--locked", "--package", TRACER, "--target", &target])
            .args((!has_std).then_some("-Zbuild-std=std,panic_abort"))
            .env("CARGO_TARGET_DIR", &build_dir)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env(format!("CC_{target}"), &compiler)
            .env(format!("CFLAGS_{target}"), sysroot.compile_flags(&compiler)?)
            .env("CC_SHELL_ESCAPED_FLAGS", "1");
        step(&format!("portable build for {arch}"), || build.run())?;

        let binary = build_dir.join(target).join("release").join(TRACER);
        let needed = newest_glibc(&Command::new("readelf").args(["--wide", "--version-info"]).arg(&binary).read()?);
        ensure!(!needed.is_empty(), "{} is not linked against glibc", binary.display());
        ensure!(needed[..] <= GLIBC[..], "{} needs glibc {needed:?}, newer than {GLIBC:?}", binary.display());
        Ok(Self { binary, arch, sysroot })
    }

    /// A command that runs the binary on the old glibc, emulated if need be.
    pub fn on_old_glibc(&self) -> Result<Command> {
        let libraries = self.sysroot.root.join("lib64");
        let loader = libraries.join(format!("ld-{}.{}.so", GLIBC[0], GLIBC[1]));
        let mut command = Command::new(&loader);
        if !self.arch.is_host() {
            apt::install(&["qemu-user"])?;
            command = Command::new(format!("qemu-{}", self.arch));
            command.arg(loader);
        }
        command.arg("--library-path").arg(std::env::join_paths([&libraries, &self.sysroot.libgcc])?).arg(&self.binary);
        Ok(command)
    }
}

/// The highest `GLIBC_x.y` version in readelf's listing, or nothing.
fn newest_glibc(listing: &str) -> Vec<u32> {
    let versions = listing.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_"));
    // A name such as GLIBC_ABI_DT_RELR is a demand for a recent glibc.
    let numbers = |version: &str| version.split('.').map(|part| part.parse().unwrap_or(u32::MAX)).collect();
    versions.map(numbers).max().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glibc_versions_compare_as_numbers() {
        assert_eq!(newest_glibc("Name: GLIBC_2.9 Name: GLIBC_2.17 Name: GLIBC_2.2.5 Name: GCC_4.2.0"), [2, 17]);
        assert!(newest_glibc("Name: GLIBC_2.17 Name: GLIBC_ABI_DT_RELR")[..] > GLIBC[..]);
        assert!(newest_glibc("No version information found in this file.").is_empty());
    }
}
