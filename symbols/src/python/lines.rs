//! CPython's three encodings of line numbers.

/// Up to 3.9: pairs of steps, in bytes of code and in lines.
pub(super) fn from_lnotab(table: &[u8], mut line: i64, offset: i64) -> i64 {
    let mut position = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        position += i64::from(bytes);
        if position > offset {
            break;
        }
        line += i64::from(lines as i8);
    }
    line
}

/// 3.10: pairs of a range's length and its step in lines.
pub(super) fn from_ranges(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let mut end = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        let step = Some(lines as i8).filter(|&step| step != NO_LINE);
        line += i64::from(step.unwrap_or(0));
        end += i64::from(bytes);
        if end > offset {
            return step.and(Some(line));
        }
    }
    None
}

/// From 3.11: entries that each start with a byte whose top bit is set, and cover up to eight instructions.
pub(super) fn from_locations(table: &[u8], mut line: i64, index: i64) -> Option<i64> {
    const NO_LOCATION: u8 = 15;
    let mut end = 0;
    for (position, &first) in table.iter().enumerate().filter(|(_, byte)| **byte & 0x80 != 0) {
        let form = first >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&table[position + 1..])?,
            _ => 0,
        };
        end += i64::from(first & 7) + 1;
        if end > index {
            return (form != NO_LOCATION).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, with the sign in the lowest bit.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            return Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) });
        }
    }
    None
}
