//! Stacks as addresses. Unwinding is quick and is done as records are read; naming is slow and is left to the scribe.

use std::{
    hash::BuildHasher as _,
    sync::{Arc, OnceLock},
};

use foldhash::{HashMap, quality::RandomState};
use memscope_common::{EventRecord, PythonFrame};
use memscope_symbols::{CodeMap, NativeFrame, UnwindEnd, Unwinder, python::Version, unwind};

use super::decode::Pieces;

/// How many frames are remembered, in all stacks together, before all are forgotten.
const MAX_FRAMES: usize = 4 << 20;

pub struct RawStack {
    pub native: Vec<NativeFrame>,
    pub native_is_cut: bool,
    pub python: Vec<PythonFrame>,
    pub python_is_cut: bool,
    pub version: Option<&'static Version>,
    /// The scribe's result, so that it names each stack once.
    pub named: OnceLock<Named>,
}

#[derive(Clone, Copy)]
pub struct Named {
    pub stack_id: u64,
    /// It belongs to one of autograd's threads.
    pub is_backward: bool,
}

/// What is known about a hit besides its record.
pub struct Origin {
    /// The start of the probed function.
    pub function: NativeFrame,
    pub python: Option<&'static Version>,
    /// The kernel side had not yet been told which interpreter this is.
    pub is_before_python_was_known: bool,
}

pub struct RawStacks {
    unwinder: Unwinder,
    native_limit: usize,
    native: Vec<NativeFrame>,
    hasher: RandomState,
    known: HashMap<u64, Arc<RawStack>>,
    frames: usize,
}

impl RawStacks {
    pub fn new(native_limit: u32) -> Self {
        Self {
            unwinder: Unwinder::new(crate::host::address_bits()),
            native_limit: native_limit as usize,
            native: Vec::new(),
            hasher: RandomState::default(),
            known: HashMap::default(),
            frames: 0,
        }
    }

    /// `None` if no frame came with the event.
    pub fn of(
        &mut self,
        record: &EventRecord,
        pieces: &Pieces,
        code: &impl CodeMap,
        origin: Origin,
    ) -> Option<Arc<RawStack>> {
        let has = |flag| record.flags & flag != 0;
        self.native.clear();
        let mut native_is_cut = has(EventRecord::NATIVE_SHED);
        if has(EventRecord::NATIVE_COPIED) {
            // It has returned by now, so it is not on the stack.
            self.native.extend(has(EventRecord::RETURNED).then_some(origin.function));
            let start = (record.registers, has(EventRecord::RETURNED));
            let end = unwind(&mut self.unwinder, code, &pieces.native, start, self.native_limit, &mut self.native);
            native_is_cut = end == UnwindEnd::Cut;
        }
        // Just after `exec` the layout is a guess.
        let is_right_layout = origin.python.is_some_and(|version| u32::from(version.layout.minor) == pieces.minor);
        let python = if is_right_layout { pieces.python.as_slice() } else { &[] };
        let was_missed = !is_right_layout && origin.is_before_python_was_known;
        let python_is_cut = was_missed || (origin.python.is_some() && has(EventRecord::PYTHON_CUT));
        if self.native.is_empty() && python.is_empty() {
            return None;
        }

        if self.frames > MAX_FRAMES {
            (self.known, self.frames) = Default::default();
        }
        let key = self.hasher.hash_one((&self.native, native_is_cut, python, python_is_cut));
        let stack = self.known.entry(key).or_insert_with(|| {
            self.frames += self.native.len() + python.len();
            let (native, python, named) = (self.native.clone(), python.to_vec(), OnceLock::new());
            Arc::new(RawStack { native, native_is_cut, python, python_is_cut, version: origin.python, named })
        });
        Some(stack.clone())
    }
}
