//! The guest's kernel and files. All of its files are in the initial RAM disk.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::debian::Archive;
use super::{Kernel, Options};
use crate::arch::Arch;
use crate::install::python::{self, TORCH_PYTHON};
use crate::install::{apt, cache};
use crate::shell::{Run, cannot_start, copy, create_dir, fresh_dir, list, remove_dir, write};
use crate::workspace::{TRACER, build_standin, root};

/// The Debian release whose Python is [`TORCH_PYTHON`].
const USERLAND: &str = "bookworm";
const PACKAGES: &[&str] = &["busybox-static", "libgcc-s1", "libstdc++6", "python3"];
const SITE_PACKAGES: &str = "usr/lib/python3/dist-packages";

const TORCH: &[&str] = &["torch==2.10.0", "torch-npu==2.10.0"];
/// What those two import. pip cannot work this out itself for another architecture.
const TORCH_IMPORTS: &[&str] = &[
    "filelock",
    "fsspec",
    "jinja2",
    "markupsafe",
    "mpmath<1.4",
    "networkx",
    "numpy",
    "packaging",
    "pyyaml",
    "setuptools",
    "sympy",
    "typing-extensions",
];

/// What QEMU boots.
pub struct Guest {
    /// The kernel image.
    pub kernel: PathBuf,
    /// The initial RAM disk.
    pub initrd: PathBuf,
}

/// Assembles, in `work`, a guest that runs `cases` with `tracer`.
pub fn build(options: &Options, tracer: &Path, cases: &[String], work: &Path) -> Result<Guest> {
    apt::install(&["cpio", "python3"])?;
    let arch = options.arch;
    let kernel = kernel(arch, options.kernel)?;
    let own = fresh_dir(work.join("root"))?;
    let mut trees = vec![userland(arch)?, kernel.join("root"), own.clone()];

    let sources = root().join("tests/vm");
    copy(&sources.join("init.sh"), &own.join("init"))?;
    copy(tracer, &own.join("bin").join(TRACER))?;
    write(&own.join("cases"), cases.join("\n") + "\n")?;
    let compiler = arch.c_compiler()?;
    // Each job has a directory, with a stand-in built as it needs.
    let job = |name: &str| {
        let directory = own.join("jobs").join(name);
        let mut standin = build_standin(&directory);
        standin.args(["--cc", &compiler]);
        (directory, standin)
    };
    for name in options.jobs() {
        let (directory, mut standin) = job(name);
        match *name {
            "python" => standin.args(["--layout", "split"]).run()?,
            "torch" => {
                let torch = torch(arch)?;
                standin.arg("--torch-npu").arg(torch.join(SITE_PACKAGES).join("torch_npu")).run()?;
                trees.push(torch);
            }
            _ => {
                let flag = if *name == "c-pac" { "-mbranch-protection=standard" } else { "-fomit-frame-pointer" };
                standin.args(["--cflags", flag]).run()?;
                let mut cc = Command::new(&compiler);
                cc.args(["-O2", "-g", "-Wall", "-pthread", flag, "-I"]).arg(root().join("tests/standin"));
                cc.arg(sources.join("job.c")).arg("-o").arg(directory.join("job")).arg("-L").arg(&directory);
                cc.args(["-lascendcl", "-lruntime", "-lascend_hal"]).run()?;
                continue;
            }
        }
        copy(&sources.join(format!("{name}_job.py")), &directory.join("job"))?;
        copy(&sources.join("protocol.py"), &directory.join("protocol.py"))?;
    }

    // The kernel unpacks archives that follow one another into the same tree.
    let initrd = work.join("initrd.cpio");
    let mut file = File::create(&initrd).with_context(|| format!("cannot create {}", initrd.display()))?;
    trees.iter().try_for_each(|tree| append_archive(tree, &mut file))?;
    Ok(Guest { kernel: kernel.join("vmlinuz"), initrd })
}

fn append_archive(tree: &Path, to: &mut File) -> Result<()> {
    let names = Command::new("find").current_dir(tree).args([".", "-print0"]).read()?;
    let mut cpio = Command::new("cpio");
    cpio.current_dir(tree).args(["--create", "--null", "--quiet", "--format=newc", "--owner=0:0"]);
    let mut child = cpio.stdin(Stdio::piped()).stdout(to.try_clone()?).spawn().with_context(|| cannot_start(&cpio))?;
    io::copy(&mut names.as_bytes(), &mut child.stdin.take().context("cpio has no input")?)?;
    ensure!(child.wait()?.success(), "cpio could not archive {}", tree.display());
    Ok(())
}

/// A directory with `vmlinuz`, and in `root` the modules that a virtio disk needs.
fn kernel(arch: Arch, kernel: Kernel) -> Result<PathBuf> {
    cache::entry(&format!("vm/linux-{}-{arch}", kernel.version()), |directory| {
        let scratch = directory.join("scratch");
        Archive::open(scratch.join("apt"), kernel.debian_suite(), arch)?.unpack_kernel(&scratch)?;
        let modules = list(&scratch.join("lib/modules"))?.pop().context("the kernel package has no modules")?;
        let release = modules.file_name().unwrap_or_default().to_string_lossy();
        copy(&scratch.join(format!("boot/vmlinuz-{release}")), &directory.join("vmlinuz"))?;
        let mut wanted = list(&modules.join("kernel/drivers/virtio"))?;
        wanted.push(modules.join("kernel/drivers/block/virtio_blk.ko"));
        for module in wanted {
            copy(&module, &directory.join("root").join(module.strip_prefix(&scratch)?))?;
        }
        remove_dir(&scratch)
    })
}

fn userland(arch: Arch) -> Result<PathBuf> {
    let recipe = format!("{USERLAND} {PACKAGES:?}");
    cache::entry_from(&format!("vm/userland-{arch}"), recipe.as_bytes(), |tree| {
        let scratch = tree.join("scratch");
        Archive::open(scratch.clone(), USERLAND, arch)?.unpack_with_dependencies(PACKAGES, tree)?;
        for unused in [scratch, tree.join("usr/share")] {
            remove_dir(&unused)?;
        }
        compile_python(tree)
    })
}

fn torch(arch: Arch) -> Result<PathBuf> {
    let recipe = format!("{TORCH:?} {TORCH_IMPORTS:?}");
    cache::entry_from(&format!("vm/torch-{arch}"), recipe.as_bytes(), |tree| {
        let site = tree.join(SITE_PACKAGES);
        create_dir(&site)?;
        let mut pip = python::pip_for(arch, "install")?;
        pip.args(["--no-compile", "--target"]).arg(&site).args(TORCH).args(TORCH_IMPORTS).run()?;
        for unused in ["torch/include", "torch/test", "torch_npu/include"] {
            remove_dir(&site.join(unused))?;
        }
        compile_python(tree)
    })
}

/// Compiles bytecode here, since an emulated guest would spend minutes on it.
fn compile_python(tree: &Path) -> Result<()> {
    let mut compile = Command::new(python::interpreter(TORCH_PYTHON)?.join("bin/python"));
    compile.args(["-m", "compileall", "-qq", "--invalidation-mode=unchecked-hash"]).arg(tree.join("usr/lib"));
    // Packages ship a few files in newer syntax that they never import, so the exit status means nothing.
    compile.status().with_context(|| cannot_start(&compile))?;
    Ok(())
}
