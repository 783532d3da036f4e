//! Code objects, from the raw copies that the kernel side made.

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
    /// `lines` is the rest of the record. If the line table did not fit in it, `memory` is asked for the process's.
    pub fn parse<M: ReadAt>(
        description: &CodeDescription,
        lines: &[u8],
        memory: impl FnOnce() -> Option<M>,
    ) -> Option<Self> {
        let version = Version::of(description.minor)?;
        let layout = &version.layout;
        let int = |offset: u8| field(&description.head, offset.into()).map(i32::from_le_bytes);
        let copied = lines.get(..description.lines_bytes as usize).unwrap_or_default();
        let address = word(&description.head, layout.code_lines.into())?;
        Some(Self {
            name: string(layout, &description.name),
            file: string(layout, &description.file),
            version,
            first_line: int(layout.code_first_line)?,
            first_traceable: int(version.code_first_traceable).unwrap_or(0),
            line_table: line_table(copied, address, memory).unwrap_or_default(),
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

fn line_table<M: ReadAt>(object: &[u8], address: u64, memory: impl FnOnce() -> Option<M>) -> Option<Vec<u8>> {
    let length = word(object, PythonLayout::LENGTH)?.min(MAX_LINE_TABLE_BYTES) as usize;
    let start = object.get(PythonLayout::BYTES_DATA..)?;
    if start.len() < length
        && let Some(memory) = memory()
    {
        let mut whole = vec![0; length];
        let read = memory.fill_at(&mut whole, address.wrapping_add(PythonLayout::BYTES_DATA as u64));
        // If it starts otherwise, the object has been freed since.
        if read.is_ok() && whole.starts_with(start) {
            return Some(whole);
        }
    }
    Some(start.to_vec())
}

/// The text of a compact `str`. One that did not fit in the copy ends in an ellipsis.
fn string(layout: &PythonLayout, object: &[u8]) -> Option<String> {
    const COMPACT: u64 = 0x20;
    let length = word(object, PythonLayout::LENGTH)?;
    let state = word(object, PythonLayout::STRING_STATE).filter(|state| state & COMPACT != 0)?;
    let (start, width @ (1 | 2 | 4)) = layout.string_shape(state) else { return None };
    let units = object.get(start as usize..)?.chunks_exact(width as usize);
    let is_cut = length > units.len() as u64;
    let character = |unit: &[u8]| {
        let value = unit.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
        char::from_u32(value).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    Some(units.take(length as usize).map(character).chain(is_cut.then_some('…')).collect())
}
