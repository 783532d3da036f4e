//! Where a walk starts: the modules, and the functions that are running.
//!
//! The interpreter's own state changes its layout even within a minor version, so it is recognised by its content.

use foldhash::HashSet;
use memscope_common::PythonLayout;

use super::{Heap, Link, Reference, Referrer, Shape, layout::fixed::*};

/// How far into `_PyRuntime` its list of interpreters may be, and into an interpreter its threads and modules.
const RUNTIME_WORDS: usize = 256;
const INTERPRETER_WORDS: usize = 2048;

const MAX_THREADS: usize = 4096;
const MAX_FRAMES_IN_THREAD: usize = 1024;
const MAX_LOCALS: usize = 4096;

impl Heap<'_> {
    /// `__main__`, the running functions from the outermost inwards, and the other modules: the order in which a
    /// user would look for a name. `runtime` is the address of `_PyRuntime`.
    pub(super) fn roots(&mut self, runtime: u64) -> Option<Vec<Referrer>> {
        let candidates = self.memory.words_up_to(runtime, RUNTIME_WORDS);
        let (threads, modules) = candidates.into_iter().find_map(|candidate| self.interpreter(candidate))?;
        let mut roots: Vec<_> = self.find(&modules, "__main__").map(Referrer::Object).into_iter().collect();
        threads.into_iter().for_each(|thread| roots.extend(self.frames(thread).into_iter().rev()));
        roots.extend(modules.into_iter().map(|(_, module)| Referrer::Object(module)));
        Some(roots)
    }

    /// Its threads and `sys.modules`, if there is an interpreter at `address`.
    fn interpreter(&mut self, address: u64) -> Option<(Vec<u64>, Vec<Reference>)> {
        let mut pointers = self.memory.words_up_to(address, INTERPRETER_WORDS);
        pointers.retain(|&word| word > 0xffff && word.is_multiple_of(8));
        let (mut threads, mut seen) = (Vec::new(), HashSet::default());
        for mut thread in pointers.iter().copied() {
            while threads.len() < MAX_THREADS
                && self.memory.word(thread, THREAD_INTERP) == Some(address)
                && seen.insert(thread)
            {
                threads.push(thread);
                thread = self.memory.word(thread, THREAD_NEXT)?;
            }
        }
        threads.first()?;
        Some((threads, pointers.into_iter().find_map(|pointer| self.module_table(pointer))?))
    }

    fn module_table(&mut self, address: u64) -> Option<Vec<Reference>> {
        self.class_of(address).filter(|class| class.shape == Shape::Dict)?;
        let entries = self.entries(address)?;
        let table: Vec<_> = entries.into_iter().map(|(name, module)| (Link::Value(name), module)).collect();
        let sys = self.find(&table, "sys")?;
        (self.class_of(sys)?.shape == Shape::Module).then_some(table)
    }

    /// Innermost first.
    fn frames(&mut self, thread: u64) -> Vec<Referrer> {
        let layout = self.version.layout;
        let mut next = self.memory.word(thread, layout.thread_frame.into());
        if layout.cframe_frame != PythonLayout::NONE {
            next = next.and_then(|cframe| self.memory.word(cframe, layout.cframe_frame.into()));
        }
        let mut frames = Vec::new();
        for _ in 0..MAX_FRAMES_IN_THREAD {
            let Some(address) = next.filter(|&address| address != 0) else { break };
            let marker = self.memory.word(address, layout.frame_marker.into());
            if marker.is_some_and(|marker| (marker as u8) < layout.shim_marker) {
                frames.extend(self.code_of(address).map(|code| Referrer::Frame { address, code }));
            }
            next = self.memory.word(address, layout.frame_previous.into());
        }
        frames
    }

    fn code_of(&mut self, frame: u64) -> Option<u64> {
        let code = untagged(self.memory.word(frame, self.version.layout.frame_code.into())?);
        self.class_of(code)?.derives_from("code").then_some(code)
    }

    /// `None` if the function has returned.
    pub(super) fn locals(&mut self, frame: u64, code: u64) -> Option<Vec<Reference>> {
        self.code_of(frame).filter(|&running| running == code)?;
        let mut names = Vec::new();
        for &offset in self.layout.code_local_names {
            let tuple = self.memory.word(code, offset)?;
            names.extend(self.tuple_items(tuple, MAX_LOCALS)?);
        }
        let values = self.memory.words(frame + self.layout.frame_locals, names.len())?;
        let bound = names.into_iter().zip(values).filter(|&(_, value)| value & 3 != 3 && untagged(value) != 0);
        Some(bound.map(|(name, value)| (Link::Named(name), untagged(value))).collect())
    }

    /// The file and the name of a code object.
    pub fn code_names(&mut self, code: u64) -> Option<(String, String)> {
        let layout = self.version.layout;
        let mut text = |offset: u8| self.memory.word(code, offset.into()).and_then(|text| self.text(text));
        text(layout.code_file).zip(text(layout.code_name))
    }
}

/// From 3.14 the lowest bit of a frame's reference says that it is borrowed, and the lowest two that it is a number.
fn untagged(reference: u64) -> u64 {
    reference & !1
}
