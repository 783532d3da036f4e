//! Opening files as a process sees them. The paths are the process's to choose, and the tracer is root.

use std::{
    ffi::OsStr,
    fs::File,
    os::{
        fd::{AsRawFd as _, OwnedFd},
        unix::{ffi::OsStrExt as _, fs::MetadataExt as _},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{self, FileType, Mode, OFlags};

use crate::host::process::{Mapping, within};

const LOCATE_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A process's root directory. It can still be used when the process has gone.
#[derive(Clone)]
pub struct Root(Arc<OwnedFd>);

fn path_of(fd: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Merely opening a device or a FIFO can do something, and reading one of `/proc`'s empty files can block.
fn open_regular(located: &OwnedFd) -> Option<File> {
    let status = fs::fstat(located).ok()?;
    let is_regular = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile && status.st_size > 0;
    File::open(is_regular.then(|| path_of(located))?).ok()
}

impl Root {
    pub fn of(pid: u32) -> Option<Self> {
        fs::open(format!("/proc/{pid}/root"), LOCATE_ONLY, Mode::empty()).ok().map(|fd| Self(fd.into()))
    }

    /// Follows links by hand, so that none leads out of this root. Linux can do that only from 5.6.
    fn locate(&self, path: &Path) -> Option<OwnedFd> {
        const MAX_STEPS: usize = 256;
        let steps_of = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
        let (mut steps, mut trail) = (steps_of(path), Vec::<OwnedFd>::new());
        for _ in 0..MAX_STEPS {
            let Some(name) = steps.pop() else { return trail.pop().or_else(|| self.0.try_clone().ok()) };
            match name.as_bytes() {
                b"/" => trail.clear(),
                b"." => {}
                b".." => drop(trail.pop()),
                _ => {
                    let here = trail.last().unwrap_or(&self.0);
                    let next = fs::openat(here, &name, LOCATE_ONLY | OFlags::NOFOLLOW, Mode::empty()).ok()?;
                    match fs::readlinkat(&next, "", Vec::new()) {
                        Ok(target) => steps.extend(steps_of(OsStr::from_bytes(target.as_bytes()).as_ref())),
                        Err(_) => trail.push(next),
                    }
                }
            }
        }
        None
    }

    /// Opens the regular file at an absolute path.
    pub fn open(&self, path: &Path) -> Option<File> {
        open_regular(&self.locate(path)?)
    }

    /// `path` with its links followed.
    pub fn real_path(&self, path: &Path) -> Option<PathBuf> {
        self.read_link(&path_of(&self.locate(path)?))
    }

    /// Where one of `/proc`'s links leads, from this root.
    pub(super) fn read_link(&self, link: &str) -> Option<PathBuf> {
        Some(within(&std::fs::read_link(path_of(&self.0)).ok()?, &std::fs::read_link(link).ok()?))
    }

    /// What is in a directory, in order.
    pub fn list(&self, directory: &Path) -> Vec<PathBuf> {
        const MAX_ENTRIES: usize = 1 << 14;
        let Some(located) = self.locate(directory) else { return Vec::new() };
        let entries = std::fs::read_dir(path_of(&located)).into_iter().flatten().flatten().take(MAX_ENTRIES);
        let mut paths: Vec<PathBuf> = entries.map(|entry| directory.join(entry.file_name())).collect();
        paths.sort();
        paths
    }

    /// The very file behind a mapping, even if another has taken its name.
    pub fn open_mapped(&self, pid: u32, mapping: &Mapping) -> Option<File> {
        let link = format!("/proc/{pid}/map_files/{:x}-{:x}", mapping.start, mapping.end);
        let is_same = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() == mapping.inode);
        // Overlay file systems can give one file two inode numbers, so the name may vouch for it instead.
        let has_same_name = || self.read_link(&link).is_some_and(|path| path == mapping.path);
        let mapped = fs::open(&link, LOCATE_ONLY, Mode::empty()).ok().as_ref().and_then(open_regular);
        mapped.filter(|file| is_same(file) || has_same_name()).or_else(|| self.open(&mapping.path).filter(is_same))
    }
}
