//! Identifying code objects, and describing each one once.

use memscope_common::{CODE_FILE_BYTES, CODE_HEAD_BYTES, CODE_NAME_BYTES, CodeDescription, Header, PythonLayout};

use crate::{
    maps::{DESCRIBED, Thread},
    memory::{user_into, user_prefix},
    output,
    python::Object,
    registers::Hit,
};

/// How much of a line table is copied. The tracer reads the rest from the process.
const LINES_BYTES: usize = if cfg!(feature = "legacy") { 2048 } else { 16384 };

/// How much of a line table goes into a fingerprint.
const HASHED_LINES_BYTES: usize = if cfg!(feature = "legacy") { 64 } else { 256 };

/// Enough of a code object to reach its line table, and no more than the smallest version has.
const HEAD_BYTES: u64 = 144;
const WORD: usize = 256 - 8;

#[repr(C)]
pub struct CodeRecord {
    description: CodeDescription,
    lines: [u8; LINES_BYTES],
}

#[repr(C)]
pub struct Scratch {
    pub salt: u64,
    head: Object<256>,
    /// Length, hash and state of each string.
    name: [u64; 3],
    file: [u64; 3],
    file_tail: [u64; 4],
    lines_length: [u64; 1],
    lines: Object<HASHED_LINES_BYTES>,
}

#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

/// The size of the `str` object whose length, hash and state these are.
#[inline(always)]
fn string_bytes(layout: &PythonLayout, [length, _, state]: &[u64; 3]) -> u64 {
    let (start, width) = layout.string_shape(*state);
    length.wrapping_mul(width).wrapping_add(start)
}

/// The fingerprint of the code object at `code`, or 0 if it cannot be described.
///
/// Code made by `exec` is freed and the next takes the very same addresses, strings included, so the fingerprint
/// covers content too: the name's hash, the end of the file name and the start of the line table.
#[inline(always)]
pub fn identify(hit: Hit, thread: &mut Thread, code: u64) -> u64 {
    const LENGTH: u64 = PythonLayout::LENGTH as u64;
    let (layout, scratch) = (&thread.process.python, &mut thread.walk.code);
    if user_prefix::<_, 255>(&mut scratch.head.0, HEAD_BYTES, code) == 0 {
        return 0;
    }
    user_into(&mut scratch.name, scratch.head.word::<WORD>(layout.code_name).wrapping_add(LENGTH));
    let lines = scratch.head.word::<WORD>(layout.code_lines);
    user_into(&mut scratch.lines_length, lines.wrapping_add(LENGTH));
    scratch.lines = Object([0; _]);
    let table = lines.wrapping_add(PythonLayout::BYTES_DATA as u64);
    // With its terminator, so that an empty table has a length.
    user_prefix::<_, { HASHED_LINES_BYTES - 1 }>(&mut scratch.lines.0, scratch.lines_length[0].wrapping_add(1), table);
    let file = scratch.head.word::<WORD>(layout.code_file);
    user_into(&mut scratch.file, file.wrapping_add(LENGTH));
    let file_end = file.wrapping_add(string_bytes(layout, &scratch.file));
    user_into(&mut scratch.file_tail, file_end.wrapping_sub(32));

    let mut hash = mix(scratch.salt, code);
    hash = mix(hash, scratch.head.word::<WORD>(layout.code_first_line));
    hash = mix(mix(hash, scratch.name[1]), scratch.file[0]);
    hash = mix(mix(hash, scratch.file_tail[0]), scratch.file_tail[1]);
    hash = mix(mix(hash, scratch.file_tail[2]), scratch.file_tail[3]);
    hash = scratch.lines.words().iter().copied().fold(mix(hash, scratch.lines_length[0]), mix) | 1;

    if DESCRIBED.get_ptr(hash).is_some() {
        return hash;
    }
    if !describe(hit, thread, code, hash) {
        return 0;
    }
    let _ = DESCRIBED.insert(hash, 0, 0);
    hash
}

#[inline(always)]
fn describe(hit: Hit, thread: &mut Thread, code: u64, fingerprint: u64) -> bool {
    let Thread { event, process, walk, outbox, .. } = thread;
    let (layout, scratch) = (&process.python, &walk.code);
    outbox.send(hit, |CodeRecord { description, lines }: &mut CodeRecord| {
        description.header = output::piece_of(event, Header::CODE);
        description.fingerprint = fingerprint;
        description.pid = event.pid;
        description.minor = layout.minor.into();
        if layout.minor >= 11 {
            user_into::<u8, CODE_HEAD_BYTES>(&mut description.head, code);
        } else if let Some(head) = description.head.first_chunk_mut::<{ HEAD_BYTES as usize }>() {
            user_into(head, code);
        }
        description.lines_bytes = user_prefix::<_, { LINES_BYTES - 1 }>(
            lines,
            scratch.lines_length[0].wrapping_add(PythonLayout::BYTES_DATA as u64),
            scratch.head.word::<WORD>(layout.code_lines),
        );
        user_prefix::<_, { CODE_NAME_BYTES - 1 }>(
            &mut description.name,
            string_bytes(layout, &scratch.name),
            scratch.head.word::<WORD>(layout.code_name),
        );
        user_prefix::<_, { CODE_FILE_BYTES - 1 }>(
            &mut description.file,
            string_bytes(layout, &scratch.file),
            scratch.head.word::<WORD>(layout.code_file),
        );
        true
    })
}
