//! The trace format: a directory of Parquet tables. `docs/trace-format.md` is its specification.

mod cells;
mod directory;
mod reader;
mod tables;
mod writer;

use std::{io, path::PathBuf};

pub use directory::{Owner, create_file};
pub use reader::TraceReader;
pub use tables::Table;
pub use writer::TraceWriter;

/// The format version that this writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

/// The key of the format version in each file's metadata.
const VERSION_KEY: &str = "memscope.format_version";

/// Why a trace could not be written or read. Each message ends with what to do.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The output directory has something in it.
    #[error("the output directory {0} is not empty, and nothing is ever overwritten; choose a new one with --output")]
    AlreadyUsed(PathBuf),
    /// The output path goes through somebody else's symbolic link.
    #[error("{0} goes through a symbolic link that belongs to another user; give --output the real path that you mean")]
    ForeignLink(PathBuf),
    /// The output directory could not be made.
    #[error("cannot create the output directory {0}: {1}; choose a writable place with --output")]
    Create(PathBuf, io::Error),
    /// An output file could not be made.
    #[error("cannot create {0}: {1}; choose a new file in a writable directory")]
    CreateFile(PathBuf, io::Error),
    /// A file could not be written.
    #[error(
        "cannot write to {0}: {1}; what was written before still opens with `report`; \
         free some space or choose another --output"
    )]
    Write(PathBuf, io::Error),
    /// A directory or file could not be read.
    #[error("cannot read {0}: {1}; check the path, and run this as the user who owns the trace")]
    Read(PathBuf, io::Error),
    /// The directory has no events table.
    #[error("{0} is not a trace: it has no events/*.parquet; give the directory that a recording's --output named")]
    NotATrace(PathBuf),
    /// A later version wrote it.
    #[error(
        "{0} has trace format version {1}, and this memscope-trace reads up to {FORMAT_VERSION}; \
         upgrade memscope-trace to open it"
    )]
    TooNew(PathBuf, u32),
    /// A file is damaged.
    #[error("{0} is damaged or is no trace file ({1}); copy it again, or move it out of the trace to read the rest")]
    Corrupt(PathBuf, String),
}
