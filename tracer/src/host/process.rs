//! What `/proc` says about a process. Any of it may be gone by the time that it is read.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, BufRead as _, BufReader, Read as _},
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, bail};
use memscope_symbols::ReadAt as _;
use procfs::process::{Process, StatFlags};

pub type Environment = BTreeMap<OsString, OsString>;

const MAX_COMMAND_BYTES: u64 = 4096;
const MAX_ENVIRONMENT_BYTES: u64 = 1 << 20;

/// An executable mapping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    /// 0 if there is no file.
    pub inode: u64,
    pub path: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Status {
    pub name: String,
    pub parent: u32,
    /// With the pid, this identifies a process.
    pub start_ticks: u64,
    /// Where the main thread's frames begin.
    pub stack_start: u64,
    /// It was forked and has not called `exec`.
    pub is_forked_copy: bool,
}

/// `None` once its last thread has exited.
pub fn status(pid: u32) -> Option<Status> {
    let stat = Process::new(pid as i32).ok()?.stat().ok()?;
    let has_exited = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
    let (parent, start_ticks, stack_start) = (stat.ppid as u32, stat.starttime, stat.startstack);
    let is_forked_copy = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
    (!has_exited).then_some(Status { name: stat.comm, parent, start_ticks, stack_start, is_forked_copy })
}

fn read(pid: u32, name: &str, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(format!("/proc/{pid}/{name}"))?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The first word of a line of `/proc/PID/status`.
pub fn status_field(pid: u32, name: &str) -> Option<u32> {
    let status = read(pid, "status", 1 << 16).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}

pub fn is_under_seccomp(pid: u32) -> bool {
    status_field(pid, "Seccomp").is_some_and(|mode| mode != 0)
}

pub fn has_shadow_stack(pid: u32) -> bool {
    let status = read(pid, "status", 1 << 16).unwrap_or_default();
    let is_enabled = |line: &str| line.starts_with("x86_Thread_features:") && line.contains("shstk");
    String::from_utf8_lossy(&status).lines().any(is_enabled)
}

/// The process that a user means by `pid`, which may be one of its threads, if it can be examined.
pub fn find(pid: u32) -> Result<u32> {
    let Some(process) = status_field(pid, "Tgid") else {
        bail!(
            "no process has pid {pid}; find the job's with `pgrep -af python` or `npu-smi info`, outside any container"
        );
    };
    if status(process).is_none() {
        bail!("process {pid} has already exited; find a running one with `pgrep -af python` or `npu-smi info`");
    }
    if process == std::process::id() {
        bail!("pid {pid} is this tracer; give the pid of the job");
    }
    mappings(process)
        .map_err(|error| anyhow!("no permission to examine process {pid} ({error}); run this as root, with sudo"))?;
    Ok(process)
}

/// Every process, by its parent.
pub fn family_tree() -> BTreeMap<u32, Vec<u32>> {
    let mut tree = BTreeMap::<u32, Vec<u32>>::new();
    for pid in
        fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
    {
        if let Some(status) = status(pid) {
            tree.entry(status.parent).or_default().push(pid);
        }
    }
    tree
}

/// The descendants of `roots`, parents first, leaving out the tracer and what it started.
pub fn descendants(roots: &[u32]) -> Vec<u32> {
    let (mut tree, mut found, mut next) = (family_tree(), roots.to_vec(), 0);
    while let Some(&parent) = found.get(next) {
        let children = tree.remove(&parent).unwrap_or_default();
        found.extend(children.into_iter().filter(|child| !roots.contains(child) && *child != std::process::id()));
        next += 1;
    }
    found.split_off(roots.len())
}

/// `/proc` gives paths from the tracer's root. This gives one from `root`, as a process under `chroot` knows it.
pub fn within(root: &Path, path: &Path) -> PathBuf {
    path.strip_prefix(root).map_or_else(|_| path.to_owned(), |rest| Path::new("/").join(rest))
}

/// Parsed by hand, since paths need not be UTF-8.
pub fn mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    let root = fs::read_link(format!("/proc/{pid}/root"))?;
    let parse = |line: &[u8]| {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let hex = |text: &str| u64::from_str_radix(text, 16).ok();
        let ((start, end), permissions, offset, _device, inode) =
            (next()?.split_once('-')?, next()?, next()?, next()?, next()?);
        let path = within(&root, OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).as_ref());
        let mapping =
            Mapping { start: hex(start)?, end: hex(end)?, offset: hex(offset)?, inode: inode.parse().ok()?, path };
        permissions.contains('x').then_some(mapping)
    };
    let lines = BufReader::new(File::open(format!("/proc/{pid}/maps"))?).split(b'\n');
    lines.filter_map(|line| line.map(|line| parse(&line)).transpose()).collect()
}

pub fn command_line(pid: u32) -> Option<String> {
    let arguments = read(pid, "cmdline", MAX_COMMAND_BYTES).ok().filter(|bytes| !bytes.is_empty())?;
    Some(String::from_utf8_lossy(&arguments).trim_end_matches('\0').replace('\0', " "))
}

/// The environment that it started with.
pub fn environment(pid: u32) -> Option<Environment> {
    let bytes = read(pid, "environ", MAX_ENVIRONMENT_BYTES).ok().filter(|bytes| !bytes.is_empty())?;
    let variable = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
        Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
    };
    Some(bytes.split(|&byte| byte == 0).filter_map(variable).collect())
}

/// Its memory, to read.
pub fn memory(pid: u32) -> Option<File> {
    File::open(format!("/proc/{pid}/mem")).ok()
}

/// A variable as `getenv` would give it now; `environ` is the address of the C library's list. The outer `None`
/// means that the list could not be read.
pub fn current_variable(pid: u32, environ: u64, name: &str) -> Option<Option<String>> {
    const MAX_VARIABLES: u64 = 8192;
    let memory = memory(pid)?;
    let word = |address: u64| {
        let mut bytes = [0; 8];
        memory.fill_at(&mut bytes, address).ok().map(|()| u64::from_ne_bytes(bytes))
    };
    let (list, prefix) = (word(environ).filter(|&list| list != 0)?, format!("{name}="));
    for index in 0..MAX_VARIABLES {
        let entry = word(list.checked_add(index * 8)?)?;
        if entry == 0 {
            return Some(None);
        }
        let mut text = [0; 256];
        let length = std::os::unix::fs::FileExt::read_at(&memory, &mut text, entry).ok()?;
        if let Some(value) = text[..length].strip_prefix(prefix.as_bytes()) {
            return Some(
                value.split(|&byte| byte == 0).next().map(|value| String::from_utf8_lossy(value).into_owned()),
            );
        }
    }
    None
}

/// Whether two processes have one address space, as after `vfork`.
pub fn shares_memory(one: u32, other: u32) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: it takes plain values.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) == 0 }
}

pub fn mount_namespace(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/mnt")).ok()
}

pub fn container_id(pid: u32) -> Option<String> {
    container_in(&String::from_utf8_lossy(&read(pid, "cgroup", 1 << 16).ok()?)).map(str::to_owned)
}

/// Docker, containerd, CRI-O, Podman and iSulad all name a cgroup after the container's 64 hexadecimal digits.
fn container_in(cgroups: &str) -> Option<&str> {
    cgroups.split(|c: char| !c.is_ascii_hexdigit()).rfind(|word| word.len() == 64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn container_ids_of_the_usual_runtimes() {
        let id = "0123456789abcdef".repeat(4);
        for path in [
            format!("12:memory:/docker/{id}\n0::/\n"),
            format!("0::/system.slice/docker-{id}.scope\n"),
            format!("0::/kubepods.slice/kubepods-pod1b2c_33.slice/cri-containerd-{id}.scope\n"),
        ] {
            assert_eq!(container_in(&path), Some(id.as_str()));
        }
        assert_eq!(container_in("0::/user.slice/user-1000.slice/session-3.scope\n"), None);
    }
}
