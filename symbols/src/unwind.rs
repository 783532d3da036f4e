//! Walking a copied stack. Where the tables end, so does the walk: it never guesses a frame.

use foldhash::HashMap;
use gimli::UnwindContext;
use memscope_common::Registers;

use crate::frame_table::{Base, FrameTable, Place, Rule};

/// How many rules are remembered before all are forgotten.
const MAX_RULES: usize = 1 << 18;

/// Stack memory as it was at an event. It may have holes.
#[derive(Default)]
pub struct StackCopy {
    start: u64,
    bytes: Vec<u8>,
}

impl StackCopy {
    /// More than the kernel side ever copies.
    const MAX_BYTES: u64 = 1 << 20;

    /// Empties it, keeping its memory.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// Adds a piece above those added before.
    pub fn add(&mut self, address: u64, piece: &[u8]) {
        if self.bytes.is_empty() {
            self.start = address;
        }
        let position = address.wrapping_sub(self.start);
        if position < Self::MAX_BYTES {
            self.bytes.resize(position as usize, 0);
            self.bytes.extend_from_slice(piece);
        }
    }

    fn word(&self, address: u64) -> Option<u64> {
        let rest = self.bytes.get(address.checked_sub(self.start)? as usize..)?;
        rest.first_chunk().map(|bytes| u64::from_le_bytes(*bytes))
    }
}

/// A place in a file's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NativeFrame {
    /// The caller's number for the file.
    pub file: u32,
    /// The link-time address.
    pub address: u64,
    /// If so, the instruction that made the call is the one before.
    pub is_return_address: bool,
}

impl NativeFrame {
    /// An address inside the instruction that the frame is executing.
    pub fn instruction(&self) -> u64 {
        self.address.wrapping_sub(self.is_return_address.into())
    }
}

/// The code that a process has mapped.
pub trait CodeMap {
    /// The file, and the link-time address in it, that is mapped at `address`.
    fn locate(&self, address: u64) -> Option<(u32, u64)>;
    /// That file's unwind tables.
    fn frame_table(&self, file: u32) -> Option<&FrameTable>;
}

/// Why a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnwindEnd {
    /// It reached the thread's first frame.
    Whole,
    /// It reached the limit, the end of the copy, or code that it has no usable table for.
    Cut,
}

/// Remembers rules by file and link-time address, so processes that share a library share the work.
pub struct Unwinder {
    rules: HashMap<(u32, u64), Option<Rule>>,
    context: UnwindContext<usize>,
    address_mask: u64,
}

impl Unwinder {
    /// Bits of a return address above `address_bits` are a pointer-authentication code, and are dropped.
    pub fn new(address_bits: u32) -> Self {
        let address_mask = 1u64.checked_shl(address_bits).map_or(u64::MAX, |top| top - 1);
        Self { rules: HashMap::default(), context: UnwindContext::new(), address_mask }
    }

    fn rule(&mut self, frame: NativeFrame, code: &impl CodeMap) -> Option<Rule> {
        if self.rules.len() >= MAX_RULES {
            self.rules.clear();
        }
        let address = frame.instruction();
        let look_up = || code.frame_table(frame.file)?.rule(address, &mut self.context);
        *self.rules.entry((frame.file, address)).or_insert_with(look_up)
    }
}

/// Appends frames, innermost first, until there are `limit`. `returned` says that `pc` is a return address.
pub fn unwind(
    unwinder: &mut Unwinder,
    code: &impl CodeMap,
    stack: &StackCopy,
    (mut registers, returned): (Registers, bool),
    limit: usize,
    frames: &mut Vec<NativeFrame>,
) -> UnwindEnd {
    let mut is_return_address = returned;
    let mut link_is_live = !returned;
    while frames.len() < limit {
        let Some((file, address)) = code.locate(registers.pc) else { break };
        let frame = NativeFrame { file, address, is_return_address };
        frames.push(frame);
        let (cfa, fp, pc, is_signal_frame) = match unwinder.rule(frame, code) {
            Some(Rule::Outermost) => return UnwindEnd::Whole,
            Some(Rule::Caller { cfa, fp, pc, is_signal_frame }) => (cfa, fp, pc, is_signal_frame),
            None => break,
        };
        let value = |place: Place, cfa: u64| {
            let base = match place.base {
                Base::Cfa => cfa,
                Base::Sp => registers.sp,
                Base::Fp => registers.fp,
                Base::Lr => link_is_live.then_some(registers.lr)?,
            };
            let address = base.checked_add_signed(place.offset.into())?;
            if place.is_stored { stack.word(address) } else { Some(address) }
        };
        // Only a frame that has not yet called anything can have no size.
        let Some(sp) = value(cfa, 0).filter(|&sp| sp > registers.sp || (sp == registers.sp && link_is_live)) else {
            break;
        };
        let Some(pc) = value(pc, sp) else { break };
        registers = Registers { pc: pc & unwinder.address_mask, sp, fp: value(fp, sp).unwrap_or(0), lr: 0 };
        is_return_address = !is_signal_frame;
        link_is_live = false;
    }
    UnwindEnd::Cut
}
