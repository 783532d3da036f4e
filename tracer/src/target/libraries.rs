//! The executable files that targets use. Each is analysed once, however many processes map it.

use std::{
    fs::File,
    io,
    os::unix::{ffi::OsStrExt as _, fs::MetadataExt as _},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use memscope_allocators::Findings;
use memscope_symbols::{ElfFile, FrameTable, python::Interpreter};

use super::Root;

/// Each holds two descriptors open.
const MAX_LIBRARIES: usize = 8192;

/// Tells files apart, and one version of a file from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
    is_on_overlay: bool,
}

impl Identity {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            is_on_overlay: rustix::fs::fstatfs(file)?.f_type == libc::OVERLAYFS_SUPER_MAGIC,
        })
    }

    /// An overlay gives a file a device number of its own, but its probes are those of the layer under it.
    pub fn shares_probes_with(&self, other: &Self) -> bool {
        (self.inode, self.size, self.modified) == (other.inode, other.size, other.modified)
            && (self.device == other.device || self.is_on_overlay || other.is_on_overlay)
    }
}

/// A shared library or an executable.
pub struct Library {
    /// Its index in [`Libraries`].
    pub id: u32,
    pub identity: Identity,
    /// As the first process to use it knew it.
    pub path: PathBuf,
    /// That process's root.
    pub root: Root,
    pub file: File,
    pub elf: Arc<ElfFile>,
    pub findings: Findings,
    pub interpreter: Option<Interpreter>,
    frame_table: OnceLock<Option<FrameTable>>,
}

impl Library {
    pub fn frame_table(&self) -> Option<&FrameTable> {
        self.frame_table.get_or_init(|| FrameTable::load(&self.elf).ok()).as_ref()
    }

    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Whether it makes events, as opposed to context for them.
    pub fn allocates(&self) -> bool {
        self.findings.probes.iter().any(|probe| probe.role.layer().is_some())
    }

    /// What cannot be traced in it, as notices' codes and messages.
    pub fn gaps(&self) -> Vec<(&'static str, String)> {
        let path = self.path.display();
        let mut gaps = Vec::new();
        if self.findings.is_link_stub {
            let advice = "take its directory out of LD_LIBRARY_PATH, and in a container mount the driver";
            gaps.push(("link_stub", format!("{path} is a link stub, which allocates nothing; {advice}")));
        }
        if self.findings.may_throw {
            let message =
                "defines CANN's functions and may throw, so it is not probed; the calls that it passes on are";
            gaps.push(("layer_skipped", format!("{path} {message}")));
        }
        for problem in &self.findings.problems {
            gaps.push(("layer_skipped", format!("{problem} in {path}; please report this torch_npu version")));
        }
        if let Some(Err(reason)) = self.interpreter.as_ref().map(|interpreter| &interpreter.version) {
            gaps.push(("python_unsupported", format!("stacks will have native frames only: {reason} ({path})")));
        }
        gaps
    }
}

#[derive(Default)]
pub struct Libraries {
    all: Vec<Arc<Library>>,
    by_identity: HashMap<Identity, u32>,
}

impl Libraries {
    pub fn all(&self) -> &[Arc<Library>] {
        &self.all
    }

    pub fn load(&mut self, file: File, path: &Path, root: &Root) -> Result<Arc<Library>> {
        let identity = Identity::of(&file)?;
        if let Some(&id) = self.by_identity.get(&identity) {
            return Ok(self.all[id as usize].clone());
        }
        ensure!(self.all.len() < MAX_LIBRARIES, "the targets have used more than {MAX_LIBRARIES} files");
        let elf = ElfFile::open(file.try_clone()?)?;
        let bytes = path.as_os_str().as_bytes();
        let path = PathBuf::from(std::ffi::OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)));
        let library = Arc::new(Library {
            id: self.all.len() as u32,
            identity,
            findings: memscope_allocators::inspect(&elf, &path)?,
            interpreter: Interpreter::detect(&elf),
            path,
            root: root.clone(),
            file,
            elf: elf.into(),
            frame_table: OnceLock::new(),
        });
        self.by_identity.insert(identity, library.id);
        self.all.push(library.clone());
        Ok(library)
    }
}
