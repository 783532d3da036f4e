//! `cargo xtask dist`: a release tarball for each architecture.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::portable::Portable;
use crate::shell::{Run, copy, fresh_dir, remove_dir, write};
use crate::workspace::{TRACER, root, target_dir};

const DOCUMENTS: [&str; 4] = ["README.md", "LICENSE-APACHE", "LICENSE-GPL2", "LICENSE-MIT"];

/// The tracer's arguments that print a file, and where the file goes under `share/`.
const GENERATED: [(&[&str], &str); 4] = [
    (&["completions", "bash"], "bash-completion/completions/memscope-trace"),
    (&["completions", "fish"], "fish/vendor_completions.d/memscope-trace.fish"),
    (&["completions", "zsh"], "zsh/site-functions/_memscope-trace"),
    (&["man"], "man/man1/memscope-trace.1"),
];

/// Writes the tarballs and their checksums, and prints the tarballs' paths. Each unpacks like `/usr/local`.
pub fn run() -> Result<()> {
    let dist = fresh_dir(target_dir().join("dist"))?;
    let commit_time = Command::new("git").current_dir(root()).args(["log", "-1", "--format=%ct"]).read();
    // Outside a git checkout the files keep their own times.
    let fixed_time = commit_time.ok().map(|seconds| format!("--mtime=@{seconds}"));
    let mut tarballs = Vec::new();
    for arch in Arch::ALL {
        let tracer = Portable::build(arch)?;
        let name = format!("{TRACER}-{}-{arch}-linux", env!("CARGO_PKG_VERSION"));
        let tree = dist.join(&name);
        copy(&tracer.binary, &tree.join("bin").join(TRACER))?;
        for document in DOCUMENTS {
            copy(&root().join(document), &tree.join("share/doc").join(TRACER).join(document))?;
        }
        // Having the binary itself print these also proves that it starts on the old glibc.
        for (arguments, path) in GENERATED {
            let text = tracer.on_old_glibc()?.args(arguments).read()?;
            ensure!(text.contains("memscope"), "`{TRACER} {}` printed no usable text", arguments.join(" "));
            write(&tree.join("share").join(path), text + "\n")?;
        }
        let tarball = format!("{name}.tar.gz");
        let mut tar = Command::new("tar");
        tar.current_dir(&dist).args(["--sort=name", "--owner=0", "--group=0", "--mode=go=rX"]).args(&fixed_time);
        tar.args(["-czf", &tarball, &name]).run()?;
        remove_dir(&tree)?;
        println!("{}", dist.join(&tarball).display());
        tarballs.push(tarball);
    }
    write(&dist.join("SHA256SUMS"), Command::new("sha256sum").current_dir(&dist).args(tarballs).read()? + "\n")
}
