//! What to do at a probed instruction. This is all that the kernel side knows about any API.

use bytemuck::{Pod, Zeroable};

/// How many values a site can capture.
pub const VALUES: usize = 6;

/// How many sites one tracer can describe.
pub const MAX_SITES: u32 = 4096;

/// Added to a site's id in a probe that is attached for every user of a library.
pub const FOR_EVERY_USER: u32 = 1 << 16;

/// Stands for the site's id in `enter_numbered`, which is loaded once per site where the kernel has no cookies.
pub const SITE_ID_PLACEHOLDER: i32 = 0x5173_1d00;

/// The values captured at a site. Value 0 is the subject: the address or handle that the call is about.
pub type Values = [u64; VALUES];

/// Where one captured value comes from.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Operand {
    /// One of the `Operand::` constants.
    pub source: u8,
    /// The C argument, counting from 0. It may be one that is passed on the stack.
    pub argument: u8,
    /// The distance from where the last pointer points.
    pub offset: u16,
}

impl Operand {
    /// Captures nothing.
    pub const UNUSED: Self = Self { source: 0, argument: 0, offset: 0 };
    /// The argument itself.
    pub const ARGUMENT: u8 = 1;
    /// Eight bytes that the argument points to.
    pub const FIELD: u8 = 2;
    /// Eight bytes that are pointed to by what the argument points to.
    pub const INDIRECT: u8 = 3;

    /// Captures an argument.
    pub const fn argument(argument: u8) -> Self {
        Self { source: Self::ARGUMENT, argument, offset: 0 }
    }

    /// Captures the eight bytes at `offset` from where an argument points.
    pub const fn field(argument: u8, offset: u16) -> Self {
        Self { source: Self::FIELD, argument, offset }
    }

    /// Like [`Operand::field`], through one more pointer.
    pub const fn indirect(argument: u8, offset: u16) -> Self {
        Self { source: Self::INDIRECT, argument, offset }
    }
}

/// One probed instruction.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Site {
    /// One of `Site::AT_HIT`, `Site::AT_RETURN` and `Site::AT_ENTRY`.
    pub timing: u8,
    /// Nested calls of one family with one subject are one event.
    pub family: u8,
    /// So many values, up to the first two, are out-pointers, to be replaced by what they point to at the return.
    pub out_pointers: u8,
    /// Nonzero if the event gets a stack.
    pub wants_stack: u8,
    /// `EventRecord::` bits that each of its events has.
    pub event_flags: u32,
    /// What to capture.
    pub operands: [Operand; VALUES],
}

impl Site {
    /// Report each hit. There is no return probe, so the code around it may throw.
    pub const AT_HIT: u8 = 1;
    /// Report when the outermost call returns, before its caller can use the result.
    pub const AT_RETURN: u8 = 2;
    /// Report when the outermost call begins, before another thread can be given the same address.
    /// Report again if it then fails.
    pub const AT_ENTRY: u8 = 3;
}
