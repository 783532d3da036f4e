//! Finding a file's separate debug information, in the places where gdb looks.

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use crate::{ElfFile, elf::c_string};

const DEBUG_ROOT: &str = "/usr/lib/debug";

/// A checksum is not worked out for a larger file.
const MAX_CHECKED_BYTES: u64 = 4 << 30;

/// The debug file of `file`, which is at `path`. `open` opens a path as the target sees it.
pub fn find_debug_file(file: &ElfFile, path: &Path, open: impl Fn(&Path) -> Option<File>) -> Option<ElfFile> {
    let open = |path: &Path| ElfFile::open(open(path)?).ok();
    let build_id = file.build_id();
    if let Some((first, rest)) = build_id.as_deref().and_then(|id| id.split_at_checked(2))
        && let Some(debug) = open(Path::new(&format!("{DEBUG_ROOT}/.build-id/{first}/{rest}.debug")))
        && debug.build_id() == build_id
    {
        return Some(debug);
    }

    let link = file.section(".gnu_debuglink").ok()?;
    let name = Path::new(OsStr::from_bytes(c_string(&link, 0)?)).file_name()?;
    let expected = u32::from_le_bytes(*link.last_chunk()?);
    let directory = path.parent()?;
    let under_root = PathBuf::from(DEBUG_ROOT).join(directory.strip_prefix("/").unwrap_or(directory));
    [directory.to_owned(), directory.join(".debug"), under_root]
        .iter()
        .map(|directory| directory.join(name))
        .filter(|candidate| candidate != path)
        .filter_map(|candidate| open(&candidate))
        .find(|debug| match (&build_id, debug.build_id()) {
            (Some(ours), Some(theirs)) => *ours == theirs,
            _ => checksum(debug) == Some(expected),
        })
}

fn checksum(file: &ElfFile) -> Option<u32> {
    const STEP: u64 = 1 << 20;
    let length = Some(file.length()).filter(|&length| length <= MAX_CHECKED_BYTES)?;
    let mut hasher = crc32fast::Hasher::new();
    for offset in (0..length).step_by(STEP as usize) {
        hasher.update(&file.bytes(offset, STEP.min(length - offset)).ok()?);
    }
    Some(hasher.finalize())
}
