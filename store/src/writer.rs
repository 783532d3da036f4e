//! Writing a trace so that it opens whenever the writer dies.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use memscope_ledger::{Event, Frame, Notice, Process, Recording, Totals};
use parquet::{
    basic::{Compression, Encoding, ZstdLevel},
    errors::{ParquetError, Result as ParquetResult},
    file::{
        metadata::KeyValue,
        properties::{EnabledStatistics, WriterProperties},
        writer::SerializedFileWriter,
    },
    schema::types::Type,
};

use crate::{FORMAT_VERSION, Owner, StoreError, Table, VERSION_KEY, directory::Directory, tables::RISING};

/// [`TraceWriter::is_full`] says so at this many rows in a table.
const ROWS_PER_FILE: usize = 128 << 10;

/// The rows of one table that are not yet on disk.
pub struct Pending<R> {
    directory: Directory,
    rows: Vec<R>,
    files: u64,
}

impl<R: Table> Pending<R> {
    fn create(trace: &Directory) -> io::Result<Self> {
        Ok(Self { directory: trace.create_child(R::NAME.as_ref())?, rows: Vec::new(), files: 0 })
    }

    /// Adds a row.
    pub fn push(&mut self, row: R) {
        self.rows.push(row);
    }

    /// A table's first file is written even if empty, so that a query's glob always matches.
    fn flush(&mut self, prefix: &str) -> io::Result<()> {
        if self.files == 0 || !self.rows.is_empty() {
            let contents = encode(&self.rows).map_err(io::Error::other)?;
            self.directory.publish(&format!("{prefix}-{:08}.parquet", self.files), &contents)?;
            self.files += 1;
            self.rows.clear();
        }
        Ok(())
    }
}

/// Collects rows, and writes each batch as new files.
pub struct TraceWriter {
    /// What processes did.
    pub events: Pending<Event>,
    /// Push a stack's frames together, before any event that has it.
    pub stacks: Pending<Frame>,
    /// Push each before any of its events.
    pub processes: Pending<Process>,
    /// The host memory of processes over time.
    pub totals: Pending<Totals>,
    /// What weakens or explains the trace.
    pub notices: Pending<Notice>,
    /// Where and how it was made.
    pub recordings: Pending<Recording>,
    path: PathBuf,
    prefix: String,
}

impl TraceWriter {
    /// Starts a trace in `path`, which must be new or empty. It opens as soon as this returns.
    pub fn create(path: &Path, owner: Option<Owner>, recording: Recording) -> Result<Self, StoreError> {
        let trace = Directory::create_empty(path, owner)?;
        let create = || {
            Ok(Self {
                events: Pending::create(&trace)?,
                stacks: Pending::create(&trace)?,
                processes: Pending::create(&trace)?,
                totals: Pending::create(&trace)?,
                notices: Pending::create(&trace)?,
                recordings: Pending::create(&trace)?,
                path: path.to_owned(),
                prefix: format!("{:016x}", recording.ts_ns),
            })
        };
        let mut writer = create().map_err(|error| StoreError::Create(path.to_owned(), error))?;
        writer.recordings.push(recording);
        writer.flush()?;
        Ok(writer)
    }

    /// Whether it holds enough that it should be flushed now.
    pub fn is_full(&self) -> bool {
        self.events.rows.len().max(self.stacks.rows.len()) >= ROWS_PER_FILE
    }

    /// Writes what is pending. What events refer to goes before them, and the row that says "finished" after.
    pub fn flush(&mut self) -> Result<(), StoreError> {
        let mut flush = || {
            self.stacks.flush(&self.prefix)?;
            self.processes.flush(&self.prefix)?;
            self.totals.flush(&self.prefix)?;
            self.notices.flush(&self.prefix)?;
            self.events.flush(&self.prefix)?;
            self.recordings.flush(&self.prefix)
        };
        flush().map_err(|error| StoreError::Write(self.path.clone(), error))
    }
}

fn encode<R: Table>(rows: &[R]) -> ParquetResult<Vec<u8>> {
    let fields = R::COLUMNS.iter().map(|column| (column.describe)().map(Arc::new)).collect::<ParquetResult<_>>()?;
    let schema = Type::group_type_builder(R::NAME).with_fields(fields).build()?;
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(3)?))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_key_value_metadata(Some(vec![KeyValue::new(VERSION_KEY.to_owned(), FORMAT_VERSION.to_string())]));
    for name in RISING {
        properties = properties
            .set_column_dictionary_enabled(name.into(), false)
            .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
    }
    let mut file = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties.build()))?;
    if !rows.is_empty() {
        let mut group = file.next_row_group()?;
        for column in R::COLUMNS {
            let mut writer = group.next_column()?.ok_or_else(|| ParquetError::General("too few columns".into()))?;
            (column.write)(writer.untyped(), rows)?;
            writer.close()?;
        }
        group.close()?;
    }
    file.into_inner()
}
