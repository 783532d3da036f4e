//! Making a trace's directories as root, in places that other users may control. Each step is relative to an open
//! directory, so nothing can be swapped in between the check and the write.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Write as _},
    os::{fd::OwnedFd, unix::ffi::OsStrExt as _},
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Uid},
    io::Errno,
    process::geteuid,
};

use crate::StoreError;

const MAX_LINKS: usize = 40;

/// The user that a trace should belong to, if not the one writing it.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// The user.
    pub uid: u32,
    /// Their group.
    pub gid: u32,
}

/// Makes a new private file, with the same care as a trace.
pub fn create_file(path: &Path, owner: Option<Owner>) -> Result<File, StoreError> {
    let directory = Directory::create(path.parent().unwrap_or(path), owner)?;
    let file = directory.create_file(path.file_name().unwrap_or(".".as_ref()));
    file.map_err(|error| StoreError::CreateFile(path.to_owned(), error))
}

pub(crate) struct Directory {
    fd: OwnedFd,
    owner: Option<Owner>,
}

impl Directory {
    /// Opens `path`, making what is missing of it. It must be empty.
    pub(crate) fn create_empty(path: &Path, owner: Option<Owner>) -> Result<Self, StoreError> {
        let directory = Self::create(path, owner)?;
        match directory.has_entries() {
            Ok(false) => Ok(directory),
            Ok(true) => Err(StoreError::AlreadyUsed(path.to_owned())),
            Err(error) => Err(StoreError::Create(path.to_owned(), error.into())),
        }
    }

    fn create(path: &Path, owner: Option<Owner>) -> Result<Self, StoreError> {
        let failed = |error: Errno| StoreError::Create(path.to_owned(), error.into());
        let steps_of = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<OsString>>();
        let open = |parent: &dyn std::os::fd::AsFd, name: &OsStr| {
            fs::openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
        };
        let mut here = Self { fd: open(&CWD, ".".as_ref()).map_err(failed)?, owner };
        let (mut steps, mut links) = (steps_of(path), 0);
        while let Some(name) = steps.pop() {
            let next = match open(&here.fd, &name) {
                Err(Errno::NOENT) => here.create_child(&name).map_err(failed)?.fd,
                other => other.map_err(failed)?,
            };
            let status = fs::fstat(&next).map_err(failed)?;
            if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
                here.fd = next;
                continue;
            }
            if ![Some(0), Some(geteuid().as_raw()), owner.map(|owner| owner.uid)].contains(&Some(status.st_uid)) {
                return Err(StoreError::ForeignLink(path.to_owned()));
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(failed(Errno::LOOP));
            }
            let target = fs::readlinkat(&next, "", Vec::new()).map_err(failed)?;
            steps.extend(steps_of(OsStr::from_bytes(target.as_bytes()).as_ref()));
        }
        Ok(here)
    }

    fn open_child(&self, name: &OsStr) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(&self.fd, name, flags, Mode::empty())
    }

    fn has_entries(&self) -> rustix::io::Result<bool> {
        for entry in Dir::new(self.open_child(".".as_ref())?)? {
            if !matches!(entry?.file_name().to_bytes(), b"." | b"..") {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Makes a private directory that did not exist.
    pub(crate) fn create_child(&self, name: &OsStr) -> rustix::io::Result<Self> {
        fs::mkdirat(&self.fd, name, Mode::RWXU)?;
        let child = Self { fd: self.open_child(name)?, owner: self.owner };
        // Whoever owns this directory could have renamed another into its place.
        if child.has_entries()? {
            return Err(Errno::EXIST);
        }
        self.hand_over(&child.fd)?;
        Ok(child)
    }

    fn hand_over(&self, fd: &OwnedFd) -> rustix::io::Result<()> {
        let Some(Owner { uid, gid }) = self.owner else { return Ok(()) };
        match fs::fchown(fd, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid))) {
            // Some file systems have no owners, and a trace there is better than none.
            Err(Errno::PERM | Errno::NOTSUP | Errno::INVAL) => Ok(()),
            other => other,
        }
    }

    fn create_file(&self, name: &OsStr) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let fd = fs::openat(&self.fd, name, flags, Mode::RUSR | Mode::WUSR)?;
        self.hand_over(&fd)?;
        Ok(fd.into())
    }

    /// Writes a file under a name that readers ignore, and gives it its own once it is whole.
    pub(crate) fn publish(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let unfinished = format!(".{name}.unfinished");
        let write = || {
            let mut file = self.create_file(unfinished.as_ref())?;
            file.write_all(contents)?;
            file.sync_data()?;
            Ok(fs::renameat(&self.fd, &unfinished, &self.fd, name)?)
        };
        write().inspect_err(|_| {
            let _ = fs::unlinkat(&self.fd, &unfinished, AtFlags::empty());
        })
    }
}
