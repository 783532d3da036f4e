//! Code objects, from the raw copies that the kernel side made.

use std::cell::LazyCell;

use memscope_common::{CodeDescription, PythonFrame, PythonLayout};

use super::{Version, lines};
use crate::ReadAt;

const MAX_LINE_TABLE_BYTES: u64 = 4 << 20;

/// A function, class body or module.
#[derive(Clone, Debug)]
pub struct Code {
    /// `co_name`, unless the object was corrupt.
    pub name: Option<String>,
    /// `co_filename`, likewise.
    pub file: Option<String>,
    version: &'static Version,
    first_line: i32,
    first_traceable: i32,
    line_table: Vec<u8>,
}

fn field<const N: usize>(object: &[u8], offset: usize) -> Option<[u8; N]> {
    object.get(offset..)?.first_chunk().copied()
}

fn word(object: &[u8], offset: usize) -> Option<u64> {
    field(object, offset).map(u64::from_le_bytes)
}

impl Code {
    /// `lines` is the rest of the record. A probe cannot wait for a page that is swapped out or being moved, and a
    /// line table may not fit; what is missing is read from the process's `memory`, if that can still be had.
    pub fn parse<M: ReadAt>(
        description: &CodeDescription,
        lines: &[u8],
        memory: impl FnOnce() -> Option<M>,
    ) -> Option<Self> {
        let version = Version::of(description.minor)?;
        let (layout, memory) = (&version.layout, LazyCell::new(memory));
        let int = |offset: u8| field(&description.head, offset.into()).map(i32::from_le_bytes);
        let read = |field: u8, length: usize| {
            let mut object = vec![0; length];
            memory.as_ref()?.fill_at(&mut object, word(&description.head, field.into())?).ok()?;
            Some(object)
        };
        let text = |copy: &[u8], field: u8| {
            string(layout, copy).or_else(|| {
                let (start, width, length) = string_shape(layout, &read(field, PythonLayout::STRING_STATE + 8)?)?;
                string(layout, &read(field, length.saturating_mul(width).saturating_add(start).min(copy.len()))?)
            })
        };
        let copied = lines.get(..description.lines_bytes as usize).unwrap_or_default();
        Some(Self {
            name: text(&description.name, layout.code_name),
            file: text(&description.file, layout.code_file),
            version,
            first_line: int(layout.code_first_line)?,
            first_traceable: int(version.code_first_traceable).unwrap_or(0),
            line_table: line_table(copied, |length| read(layout.code_lines, length)).unwrap_or_default(),
        })
    }

    /// The index of `frame`'s instruction, in two-byte units. It is negative before the first.
    fn instruction_index(&self, frame: &PythonFrame) -> i64 {
        let instruction = i64::from(frame.instruction as i32);
        match self.version.layout.minor {
            ..=9 => instruction.div_euclid(2),
            10 => instruction,
            _ => (instruction - i64::from(self.version.code_instructions)).div_euclid(2),
        }
    }

    /// Whether `frame` has begun to run. Tracebacks show no other, such as the one that 3.13 puts under `__init__`.
    pub fn has_started(&self, frame: &PythonFrame) -> bool {
        self.version.layout.minor < 11 || self.instruction_index(frame) >= self.first_traceable.into()
    }

    /// The line that `frame` is executing.
    pub fn line(&self, frame: &PythonFrame) -> Option<u32> {
        let (table, first) = (self.line_table.as_slice(), i64::from(self.first_line));
        let line = match (self.version.layout.minor, self.instruction_index(frame)) {
            (_, ..0) => Some(first),
            (..=9, index) => Some(lines::from_lnotab(table, first, index * 2)),
            (10, index) => lines::from_ranges(table, first, index * 2),
            (_, index) => lines::from_locations(table, first, index),
        };
        line?.try_into().ok()
    }

    /// Roughly how much memory this holds.
    pub fn bytes(&self) -> usize {
        let text = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        size_of::<Self>() + text(&self.name) + text(&self.file) + self.line_table.len()
    }
}

/// The content of the `bytes` object that begins with `copied`. `read` gives so many of its first bytes.
fn line_table(copied: &[u8], read: impl Fn(usize) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    const DATA: usize = PythonLayout::BYTES_DATA;
    let length = word(copied, PythonLayout::LENGTH).or_else(|| word(&read(DATA)?, PythonLayout::LENGTH))?;
    let (length, start) = (length.min(MAX_LINE_TABLE_BYTES) as usize, copied.get(DATA..).unwrap_or_default());
    let whole = (start.len() < length).then(|| read(DATA + length)).flatten().map(|mut object| object.split_off(DATA));
    // If it starts otherwise, the object has been freed since.
    Some(whole.filter(|whole| whole.starts_with(start)).unwrap_or_else(|| start.to_vec()))
}

/// Where a compact `str`'s characters start, the width of each, and how many there are.
pub(super) fn string_shape(layout: &PythonLayout, object: &[u8]) -> Option<(usize, usize, usize)> {
    const COMPACT: u64 = 0x20;
    let state = word(object, PythonLayout::STRING_STATE).filter(|state| state & COMPACT != 0)?;
    let (start, width @ (1 | 2 | 4)) = layout.string_shape(state) else { return None };
    Some((start as usize, width as usize, word(object, PythonLayout::LENGTH)? as usize))
}

/// The text of a compact `str`. One that did not fit in the copy ends in an ellipsis.
pub(super) fn string(layout: &PythonLayout, object: &[u8]) -> Option<String> {
    let (start, width, length) = string_shape(layout, object)?;
    let units = object.get(start..)?.chunks_exact(width);
    let is_cut = length > units.len();
    let character = |unit: &[u8]| {
        let value = unit.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
        char::from_u32(value).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    Some(units.take(length).map(character).chain(is_cut.then_some('…')).collect())
}
