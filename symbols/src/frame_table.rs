//! `.eh_frame`: where functions begin and end, and how to find each one's caller.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian, Operation, Register,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection as _, Vendor,
};

use crate::{Architecture, ElfError, ElfFile, budget::Claim};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

const START_UP_BYTES: u64 = 64;

/// What a [`Place`] is measured from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Base {
    Cfa,
    Sp,
    Fp,
    Lr,
}

/// `base + offset`, or the word stored there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub base: Base,
    pub offset: i32,
    pub is_stored: bool,
}

impl Place {
    fn new(base: Base, offset: i64, is_stored: bool) -> Option<Self> {
        Some(Self { base, offset: offset.try_into().ok()?, is_stored })
    }
}

/// How to get from one instruction to its caller's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// The thread began here.
    Outermost,
    Caller {
        cfa: Place,
        fp: Place,
        pc: Place,
        is_signal_frame: bool,
    },
}

/// A file's unwind tables.
pub struct FrameTable {
    architecture: Architecture,
    /// `_start`, which has no entry in programs built with an old C library.
    start_up: Range<u64>,
    bases: BaseAddresses,
    entries: Vec<u8>,
    index: Vec<u8>,
    _claim: Claim,
}

impl FrameTable {
    /// Reads `.eh_frame` and its index.
    pub fn load(file: &ElfFile) -> Result<Self, ElfError> {
        let start = |name| file.section_range(name).map_or(0, |range| range.start);
        let bases = BaseAddresses::default().set_eh_frame(start(".eh_frame")).set_eh_frame_hdr(start(".eh_frame_hdr"));
        let (entries, index) = (file.section(".eh_frame")?, file.section(".eh_frame_hdr")?);
        let mut claim = Claim::default();
        if !claim.grow(entries.len() + index.len()) {
            return Err(ElfError::OverBudget);
        }
        let start_up = file.entry_point..file.entry_point.saturating_add(START_UP_BYTES);
        Ok(Self { architecture: file.architecture(), start_up, bases, entries, index, _claim: claim })
    }

    fn section(&self) -> EhFrame<Bytes<'_>> {
        let mut section = EhFrame::new(&self.entries, LittleEndian);
        section.set_address_size(8);
        if self.architecture == Architecture::Aarch64 {
            section.set_vendor(Vendor::AArch64);
        }
        section
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Bytes<'_>>> {
        let index = EhFrameHdr::new(&self.index, LittleEndian).parse(&self.bases, 8).ok()?;
        index.table()?.fde_for_address(&self.section(), &self.bases, address, EhFrame::cie_from_offset).ok()
    }

    /// The bounds of the function that holds `address`. Stripping does not remove these.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        self.entry(address).map(|entry| entry.initial_address()..entry.end_address())
    }

    /// `None` if there is no entry, or it needs more registers than the stack, frame and link registers.
    pub(crate) fn rule(&self, address: u64, context: &mut UnwindContext<usize>) -> Option<Rule> {
        let Some(entry) = self.entry(address) else {
            return self.start_up.contains(&address).then_some(Rule::Outermost);
        };
        let row = entry.unwind_info_for_address(&self.section(), &self.bases, context, address).ok()?;
        let saved = |rule: Option<RegisterRule<usize>>, register: Base| match rule {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => Place::new(register, 0, false),
            Some(RegisterRule::Offset(offset)) => Place::new(Base::Cfa, offset, true),
            Some(RegisterRule::Expression(expression)) => {
                let address = self.evaluate(expression, &entry).filter(|place| !place.is_stored)?;
                Some(Place { is_stored: true, ..address })
            }
            Some(_) => None,
        };
        let return_address = row.register(entry.cie().return_address_register());
        if return_address == Some(RegisterRule::Undefined) {
            return Some(Rule::Outermost);
        }
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Place::new(self.base(register)?, offset, false)?,
            CfaRule::Expression(expression) => self.evaluate(expression, &entry)?,
        };
        Some(Rule::Caller {
            cfa,
            fp: saved(row.register(self.frame_pointer()), Base::Fp)?,
            pc: saved(return_address, Base::Lr)?,
            is_signal_frame: entry.is_signal_trampoline(),
        })
    }

    fn frame_pointer(&self) -> Register {
        match self.architecture {
            Architecture::X86_64 => gimli::X86_64::RBP,
            Architecture::Aarch64 => gimli::AArch64::X29,
        }
    }

    fn base(&self, register: Register) -> Option<Base> {
        match (self.architecture, register) {
            (Architecture::X86_64, gimli::X86_64::RSP) | (Architecture::Aarch64, gimli::AArch64::SP) => Some(Base::Sp),
            _ => (register == self.frame_pointer()).then_some(Base::Fp),
        }
    }

    /// Understands the two forms that realigned stacks and signal frames use: `breg`, and `breg` then `deref`.
    fn evaluate(&self, expression: UnwindExpression<usize>, entry: &FrameDescriptionEntry<Bytes<'_>>) -> Option<Place> {
        let mut operations = expression.get(&self.section()).ok()?.operations(entry.cie().encoding());
        let Operation::RegisterOffset { register, offset, .. } = operations.next().ok()?? else { return None };
        let is_stored = match (operations.next().ok()?, operations.next().ok()?) {
            (None, _) => false,
            (Some(Operation::Deref { .. }), None) => true,
            _ => return None,
        };
        Place::new(self.base(register)?, offset, is_stored)
    }
}
