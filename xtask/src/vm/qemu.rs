//! Booting the guest under software emulation, with no network.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::Options;
use super::guest::Guest;
use crate::arch::Arch;
use crate::install::apt;
use crate::shell::Run;

const DISK_BYTES: u64 = 256 << 20;

/// Runs the guest until it powers off, and unpacks the tar file that it wrote on its disk into `results`.
pub fn boot(options: &Options, guest: &Guest, results: &Path) -> Result<()> {
    let (package, machine, cpu, console) = match options.arch {
        // Armv8.2, like the Kunpeng 920 of most Ascend hosts.
        Arch::Aarch64 if options.torch => ("qemu-system-arm", "virt", "neoverse-n1", "ttyAMA0"),
        // Only `max` has pointer authentication. The architected cipher is slow, and LPA2 hangs Linux before 5.12.
        Arch::Aarch64 => ("qemu-system-arm", "virt", "max,pauth-impdef=on,lpa2=off,sve=off,sme=off", "ttyAMA0"),
        Arch::X86_64 => ("qemu-system-x86", "q35", "Nehalem", "ttyS0"),
    };
    apt::install(&[package])?;
    let (memory, time_limit) = if options.torch { ("6G", "60m") } else { ("2G", "20m") };
    let disk = results.join("disk.tar");
    File::create(&disk)?.set_len(DISK_BYTES)?;

    Command::new("timeout")
        .current_dir(results)
        .args(["--foreground", time_limit, &format!("qemu-system-{}", options.arch)])
        .args(["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"])
        // A second processor lets events arrive out of order on the legacy object's per-processor buffers.
        .args(["-accel", "tcg", "-machine", machine, "-cpu", cpu, "-smp", "2", "-m", memory])
        .args(["-drive", "file=disk.tar,format=raw,if=virtio"])
        .args(["-append", &format!("console={console} quiet panic=-1")])
        .args([Path::new("-kernel"), &guest.kernel, Path::new("-initrd"), &guest.initrd])
        .stdin(Stdio::null())
        .run()
        .with_context(|| format!("the guest did not power off within {time_limit}"))?;
    Command::new("tar").current_dir(results).args(["--no-same-owner", "-xf", "disk.tar"]).run()?;
    Ok(std::fs::remove_file(disk)?)
}
