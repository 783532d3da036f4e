//! The schema. Columns are read by name, and one that a file lacks is left empty, so adding a column keeps old
//! traces readable.

use memscope_ledger::{Event, Frame, Notice, Process, Recording, Totals};
use parquet::{
    column::{reader::ColumnReader, writer::ColumnWriter},
    errors::Result,
    schema::types::Type,
};

use crate::cells::{self, Fill};

/// One column of rows of type `R`.
pub struct Column<R> {
    pub(crate) name: &'static str,
    pub(crate) describe: fn() -> Result<Type>,
    pub(crate) write: fn(&mut ColumnWriter<'_>, &[R]) -> Result<()>,
    pub(crate) read: fn(ColumnReader) -> Result<Fill<R>>,
}

/// The row type of one of a trace's tables.
pub trait Table: Default + 'static {
    /// The table's directory.
    const NAME: &'static str;
    /// Its columns.
    const COLUMNS: &'static [Column<Self>];
}

/// Columns that mostly rise, and so are stored as differences.
pub(crate) const RISING: [&str; 3] = ["ts_ns", "seq", "block_id"];

macro_rules! table {
    ($row:ident, $name:literal: $($field:ident),* $(,)?) => {
        impl Table for $row {
            const NAME: &'static str = $name;
            const COLUMNS: &'static [Column<Self>] = &[$(Column {
                name: stringify!($field),
                describe: || cells::column_type(stringify!($field), |row: &Self| &row.$field),
                write: |column, rows| cells::write(column, rows.iter().map(|row| &row.$field)),
                read: |column| cells::reader(column, |row: &mut Self| &mut row.$field),
            }),*];
        }

        // A field that has no column does not compile.
        const _: fn($row) = |$row { $($field: _),* }| ();
    };
}

table!(Event, "events":
    ts_ns, seq, pid, tid, kind, layer, api, module, space, device, address, size, requested, block_id, stack_id,
    name, weight, process_id, handle, status, stack_lost, pool_allocated, pool_reserved, pool_active, device_free, lost,
    owner, holder,
);
table!(Frame, "stacks":
    stack_id, depth, lang, function, file, line, object, build_id, offset, inlined, waiting, node, cut,
);
table!(Process, "processes": process_id, pid, parent_pid, ts_ns, attached_late, command, container_id, python);
table!(Totals, "totals": ts_ns, process_id, pid, rss_bytes, cgroup_bytes, cgroup_limit);
table!(Notice, "notices": ts_ns, end_ts_ns, pid, code, message);
table!(Recording, "recordings": ts_ns, end_ts_ns, event_rows, host, kernel, architecture, tool_version, options);
