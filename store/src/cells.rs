//! Moving one field of many rows to and from a Parquet column. Only types that DuckDB, pandas and Spark all read
//! are used, so unsigned numbers are stored as the signed ones with the same bits.

use foldhash::HashMap;
use memscope_ledger::{Cut, Kind, Language, Layer, Named, Space, Text};
use parquet::{
    basic::{LogicalType, Repetition},
    column::{reader::ColumnReader, writer::ColumnWriter},
    data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int32Type, Int64Type},
    errors::{ParquetError, Result},
    schema::types::Type,
};

type Raw<V> = <<V as Value>::Physical as DataType>::T;

/// Strings repeat, so each is converted once.
#[derive(Default)]
pub struct Strings {
    encoded: HashMap<Box<str>, ByteArray>,
    decoded: HashMap<Box<[u8]>, Text>,
}

impl Strings {
    fn encode(&mut self, text: &str) -> ByteArray {
        match self.encoded.get(text) {
            Some(known) => known.clone(),
            None => self.encoded.entry(text.into()).or_insert(text.into()).clone(),
        }
    }

    fn decode(&mut self, bytes: &[u8]) -> Text {
        match self.decoded.get(bytes) {
            Some(known) => known.clone(),
            None => self.decoded.entry(bytes.into()).or_insert(String::from_utf8_lossy(bytes).into()).clone(),
        }
    }
}

/// A type that a column can hold.
pub trait Value: Sized {
    type Physical: DataType;
    const LOGICAL: Option<LogicalType> = None;
    fn encode(&self, strings: &mut Strings) -> Raw<Self>;
    fn decode(raw: &Raw<Self>, strings: &mut Strings) -> Option<Self>;
}

macro_rules! numbers {
    ($($type:ty => $physical:ty),*) => {$(
        impl Value for $type {
            type Physical = $physical;
            fn encode(&self, _: &mut Strings) -> Raw<Self> {
                *self as _
            }
            fn decode(raw: &Raw<Self>, _: &mut Strings) -> Option<Self> {
                Some(*raw as _)
            }
        }
    )*};
}
numbers!(i64 => Int64Type, u64 => Int64Type, u32 => Int32Type, f64 => DoubleType, bool => BoolType);

impl Value for Text {
    type Physical = ByteArrayType;
    const LOGICAL: Option<LogicalType> = Some(LogicalType::String);
    fn encode(&self, strings: &mut Strings) -> ByteArray {
        strings.encode(self)
    }
    fn decode(raw: &ByteArray, strings: &mut Strings) -> Option<Self> {
        Some(strings.decode(raw.data()))
    }
}

macro_rules! names {
    ($($type:ty),*) => {$(
        impl Value for $type {
            type Physical = ByteArrayType;
            const LOGICAL: Option<LogicalType> = Some(LogicalType::String);
            fn encode(&self, strings: &mut Strings) -> ByteArray {
                strings.encode(self.name())
            }
            fn decode(raw: &ByteArray, _: &mut Strings) -> Option<Self> {
                Self::from_name(raw.as_utf8().ok()?)
            }
        }
    )*};
}
names!(Kind, Layer, Space, Language, Cut);

/// A field: a [`Value`], or an optional one.
pub trait Cell {
    type Value: Value;
    const REPETITION: Repetition;
    fn get(&self) -> Option<&Self::Value>;
    fn set(&mut self, value: Self::Value);
}

impl<V: Value> Cell for V {
    type Value = V;
    const REPETITION: Repetition = Repetition::REQUIRED;
    fn get(&self) -> Option<&V> {
        Some(self)
    }
    fn set(&mut self, value: V) {
        *self = value;
    }
}

impl<V: Value> Cell for Option<V> {
    type Value = V;
    const REPETITION: Repetition = Repetition::OPTIONAL;
    fn get(&self) -> Option<&V> {
        self.as_ref()
    }
    fn set(&mut self, value: V) {
        *self = Some(value);
    }
}

pub fn column_type<R, C: Cell>(name: &str, _field: impl Fn(&R) -> &C) -> Result<Type> {
    Type::primitive_type_builder(name, <C::Value as Value>::Physical::get_physical_type())
        .with_repetition(C::REPETITION)
        .with_logical_type(C::Value::LOGICAL)
        .build()
}

fn wrong_type() -> ParquetError {
    ParquetError::General("a column has the wrong type".into())
}

pub fn write<'a, C: Cell + 'a>(column: &mut ColumnWriter<'_>, cells: impl Iterator<Item = &'a C>) -> Result<()> {
    let (mut strings, mut values, mut present) = (Strings::default(), Vec::new(), Vec::new());
    for cell in cells {
        present.push(cell.get().is_some().into());
        values.extend(cell.get().map(|value| value.encode(&mut strings)));
    }
    let column = <C::Value as Value>::Physical::get_column_writer_mut(column).ok_or_else(wrong_type)?;
    column.write_batch(&values, (C::REPETITION == Repetition::OPTIONAL).then_some(&present), None).map(drop)
}

/// Reads a column's next cells into rows.
pub type Fill<R> = Box<dyn FnMut(&mut [R]) -> Result<()>>;

pub fn reader<R, C: Cell + 'static>(
    column: ColumnReader,
    field: impl Fn(&mut R) -> &mut C + 'static,
) -> Result<Fill<R>> {
    let mut column = <C::Value as Value>::Physical::get_column_reader(column).ok_or_else(wrong_type)?;
    let (mut values, mut present) = (Vec::new(), Vec::new());
    Ok(Box::new(move |rows| {
        values.clear();
        present.clear();
        if column.read_records(rows.len(), Some(&mut present), None, &mut values)?.0 != rows.len() {
            return Err(ParquetError::General("a column ends early".into()));
        }
        let (mut strings, mut values) = (Strings::default(), values.iter());
        for (index, row) in rows.iter_mut().enumerate() {
            // A required column has no levels.
            if present.get(index) != Some(&0) {
                let value = values.next().and_then(|raw| Value::decode(raw, &mut strings));
                field(row).set(value.ok_or_else(|| ParquetError::General("a column has an unknown value".into()))?);
            }
        }
        Ok(())
    }))
}
