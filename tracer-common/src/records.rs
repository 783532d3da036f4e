//! What the kernel side sends. The pieces of a stack come first and its event last, all from one thread.

use bytemuck::{Pod, Zeroable};

use crate::Values;

/// Starts every record.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Header {
    /// One of the `Header::` constants.
    pub kind: u32,
    /// The thread's id in the host's pid namespace.
    pub host_tid: u32,
    /// Nanoseconds on the monotonic clock. An event and the pieces of its stack share one.
    pub time: u64,
}

impl Header {
    /// An [`EventRecord`].
    pub const EVENT: u32 = 1;
    /// A [`StackPage`].
    pub const STACK_PAGE: u32 = 2;
    /// A [`PythonFrames`].
    pub const PYTHON_FRAMES: u32 = 3;
    /// A [`CodeDescription`].
    pub const CODE: u32 = 4;
}

/// What was captured at one call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Capture {
    /// The site's id.
    pub site: u32,
    /// Bit `n` is set if value `n` could not be read.
    pub unreadable: u32,
    /// One for each of the site's operands.
    pub values: Values,
}

/// Where unwinding starts.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Registers {
    /// The program counter.
    pub pc: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer register, whatever it is used for.
    pub fp: u64,
    /// The link register; 0 on x86-64.
    pub lr: u64,
}

/// One hit, or one whole chain of nested calls.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct EventRecord {
    /// See [`Header`].
    pub header: Header,
    /// The process, as the tracer's pid namespace numbers it.
    pub pid: u32,
    /// The thread, likewise.
    pub tid: u32,
    /// What the outermost call returned; 0 is success.
    pub status: u32,
    /// `EventRecord::` bits.
    pub flags: u32,
    /// The outermost call.
    pub outer: Capture,
    /// The innermost call of the chain; the same as `outer` if there was only one.
    pub inner: Capture,
    /// Valid with [`EventRecord::NATIVE_COPIED`].
    pub registers: Registers,
}

impl EventRecord {
    /// The native stack was sent.
    pub const NATIVE_COPIED: u32 = 1;
    /// The native stack was left out to keep room for events.
    pub const NATIVE_SHED: u32 = 2;
    /// The whole stack was left out.
    pub const STACK_SHED: u32 = 4;
    /// The thread has more Python frames than were sent.
    pub const PYTHON_CUT: u32 = 8;
    /// The registers are those after the outermost call returned.
    pub const RETURNED: u32 = 16;
    /// It only helps to interpret other events and is no row of a trace, so it is not counted if lost.
    pub const CONTEXT: u32 = 32;
}

/// The unit in which stacks are copied. Every page size is a multiple, so a piece is readable whole or not at all.
pub const STACK_PAGE_BYTES: usize = 4096;

/// A piece of a native stack.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StackPage {
    /// See [`Header`].
    pub header: Header,
    /// Where `bytes` came from.
    pub address: u64,
    /// How many of them are valid.
    pub length: u64,
    /// The memory.
    pub bytes: [u8; STACK_PAGE_BYTES],
}

/// One interpreter frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct PythonFrame {
    /// The fingerprint of a [`CodeDescription`] that was sent earlier; 0 if there is none.
    pub code: u64,
    /// `f_lasti`, or from 3.11 the instruction's distance from the start of the code object.
    pub instruction: u32,
    /// The byte at `PythonLayout::frame_marker`.
    pub marker: u32,
}

/// The capacity of a [`PythonFrames`].
pub const FRAMES_PER_RECORD: usize = 24;

/// A run of interpreter frames, innermost first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonFrames {
    /// See [`Header`].
    pub header: Header,
    /// The layout that they were read with.
    pub minor: u32,
    /// How many are valid.
    pub count: u32,
    /// The frames.
    pub frames: [PythonFrame; FRAMES_PER_RECORD],
}

/// How much of a code object is copied: up to `_co_firsttraceable` in the largest layout.
pub const CODE_HEAD_BYTES: usize = 200;
/// How much of the name's `str` object is copied.
pub const CODE_NAME_BYTES: usize = 512;
/// How much of the file's `str` object is copied.
pub const CODE_FILE_BYTES: usize = 2048;

/// Raw copies of a code object and what it points to, sent the first time that it is seen. They are taken at the
/// event because the object, or the process, may be gone a moment later. The line table's `bytes` object fills the
/// rest of the record.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CodeDescription {
    /// See [`Header`].
    pub header: Header,
    /// What frames call it.
    pub fingerprint: u64,
    /// The process.
    pub pid: u32,
    /// The layout that it was read with.
    pub minor: u32,
    /// How much of the line table was copied.
    pub lines_bytes: u64,
    /// The start of the code object.
    pub head: [u8; CODE_HEAD_BYTES],
    /// The start of `co_name`.
    pub name: [u8; CODE_NAME_BYTES],
    /// The start of `co_filename`.
    pub file: [u8; CODE_FILE_BYTES],
}
