//! Streaming a trace's rows, in memory that does not grow with its length.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
    sync::Once,
};

use memscope_ledger::{Event, Recording};
use parquet::{
    errors::ParquetError,
    file::reader::{FileReader as _, SerializedFileReader},
};

use crate::{FORMAT_VERSION, StoreError, Table, VERSION_KEY, cells::Fill};

const BATCH_ROWS: usize = 2048;
const MAX_DEPTH: usize = 8;

/// A trace on disk, which may still be growing.
pub struct TraceReader {
    path: PathBuf,
    /// Listed in the reverse of the order of writing, so that each finds all that it refers to.
    recording_files: Vec<PathBuf>,
    event_files: Vec<PathBuf>,
}

impl TraceReader {
    /// Checks that `path` is a trace.
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        fs::metadata(path).map_err(|error| StoreError::Read(path.to_owned(), error))?;
        let recording_files = files_of(&path.join(Recording::NAME))?;
        let event_files = files_of(&path.join(Event::NAME))?;
        if event_files.is_empty() {
            return Err(StoreError::NotATrace(path.to_owned()));
        }
        Ok(Self { path: path.to_owned(), recording_files, event_files })
    }

    /// Calls `visit` with each row of a table, in the order written.
    pub fn for_each<R: Table>(&self, mut visit: impl FnMut(R)) -> Result<(), StoreError> {
        self.for_each_batch(|rows| rows.into_iter().for_each(&mut visit))
    }

    /// The same, with many rows at a time.
    pub fn for_each_batch<R: Table>(&self, mut visit: impl FnMut(Vec<R>)) -> Result<(), StoreError> {
        let files = match R::NAME {
            Recording::NAME => self.recording_files.clone(),
            Event::NAME => self.event_files.clone(),
            name => files_of(&self.path.join(name))?,
        };
        files.iter().try_for_each(|file| read_file(file, &mut visit))
    }
}

fn files_of(table: &Path) -> Result<Vec<PathBuf>, StoreError> {
    let (mut files, mut directories) = (Vec::new(), vec![(table.to_owned(), 0)]);
    while let Some((directory, depth)) = directories.pop() {
        let failed = |error| StoreError::Read(directory.clone(), error);
        let entries = match fs::read_dir(&directory) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => continue,
            entries => entries.map_err(failed)?,
        };
        for entry in entries {
            let entry = entry.map_err(failed)?;
            let path = entry.path();
            // Such as the `._name` files that macOS adds to archives.
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            if entry.file_type().map_err(failed)?.is_dir() && depth < MAX_DEPTH && !is_hidden {
                directories.push((path, depth + 1));
            } else if path.extension().is_some_and(|extension| extension == "parquet") && path.is_file() && !is_hidden {
                files.push(path);
            }
        }
    }
    files.sort();
    Ok(files)
}

fn read_file<R: Table>(path: &Path, visit: &mut impl FnMut(Vec<R>)) -> Result<(), StoreError> {
    let corrupt = |reason: String| StoreError::Corrupt(path.to_owned(), reason);
    let file = File::open(path).map_err(|error| StoreError::Read(path.to_owned(), error))?;
    let file = guarded(|| SerializedFileReader::new(file)).map_err(corrupt)?;
    let metadata = file.metadata().file_metadata();
    let entry = metadata.key_value_metadata().into_iter().flatten().find(|entry| entry.key == VERSION_KEY);
    match entry.and_then(|entry| entry.value.as_ref()?.parse().ok()) {
        Some(1..=FORMAT_VERSION) => {}
        Some(newer @ 1..) => return Err(StoreError::TooNew(path.to_owned(), newer)),
        _ => return Err(corrupt("it has no format version".into())),
    }

    for index in 0..file.num_row_groups() {
        let open_columns = || {
            let group = file.get_row_group(index)?;
            let mut columns: Vec<Fill<R>> = Vec::new();
            for (position, stored) in metadata.schema_descr().columns().iter().enumerate() {
                if let Some(column) = R::COLUMNS.iter().find(|column| column.name == stored.name()) {
                    columns.push((column.read)(group.get_column_reader(position)?)?);
                }
            }
            Ok((columns, usize::try_from(group.metadata().num_rows())?))
        };
        let (mut columns, mut remaining) = guarded(open_columns).map_err(corrupt)?;
        if columns.is_empty() {
            return Err(corrupt(format!("it has none of the columns of `{}`", R::NAME)));
        }
        while remaining > 0 {
            let mut rows: Vec<R> = std::iter::repeat_with(R::default).take(remaining.min(BATCH_ROWS)).collect();
            guarded(|| columns.iter_mut().try_for_each(|fill| fill(&mut rows))).map_err(corrupt)?;
            remaining -= rows.len();
            visit(rows);
        }
    }
    Ok(())
}

/// Runs Parquet's decoder, which panics on some damaged pages, and makes that a quiet error.
fn guarded<T>(decode: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, String> {
    thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                usual(panic);
            }
        }));
    });
    IS_DECODING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(decode));
    IS_DECODING.set(false);
    result.map_err(|_| "it cannot be decoded".to_owned())?.map_err(|error| error.to_string())
}
