//! How much ordinary host memory a process and its cgroup use.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::process;

const CGROUPS: &str = "/sys/fs/cgroup";

/// Version 1 has no word for "no limit", and gives nearly 2^63.
const NO_LIMIT: u64 = 1 << 62;

pub fn resident_bytes(pid: u32) -> Option<u64> {
    process::status_field(pid, "VmRSS").map(|kib| u64::from(kib) << 10)
}

/// The bytes charged to the process's cgroup, and its limit.
pub fn cgroup_bytes(pid: u32) -> (Option<u64>, Option<u64>) {
    let files = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok().and_then(|list| cgroup_files(&list));
    let number = |path: PathBuf| fs::read_to_string(path).ok()?.trim().parse().ok().filter(|&bytes| bytes < NO_LIMIT);
    files.map(|files| files.map(number)).unwrap_or_default().into()
}

/// On a host with both versions, the memory controller is version 1's.
fn cgroup_files(list: &str) -> Option<[PathBuf; 2]> {
    let path_of = |wanted: &str| {
        list.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            // A cgroup outside the tracer's cgroup namespace is not under its mount.
            (controllers.split(',').any(|name| name == wanted) && !path.starts_with("..")).then_some(path)
        })
    };
    let files = |mount: &str, path: &str, names: [&str; 2]| {
        names.map(|name| Path::new(CGROUPS).join(mount).join(path).join(name))
    };
    let first = path_of("memory").map(|path| files("memory", path, ["memory.usage_in_bytes", "memory.limit_in_bytes"]));
    first.or_else(|| Some(files("", path_of("")?, ["memory.current", "memory.max"])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_of_each_cgroup_version() {
        let usage = |list| cgroup_files(list).map(|[usage, _]| usage);
        assert_eq!(usage("0::/a.slice/b\n"), Some("/sys/fs/cgroup/a.slice/b/memory.current".into()));
        let first = "/sys/fs/cgroup/memory/docker/c/memory.usage_in_bytes";
        assert_eq!(usage("5:cpu:/x\n4:memory:/docker/c\n0::/\n"), Some(first.into()));
        assert_eq!(usage("0::/../../other\n"), None);
    }
}
