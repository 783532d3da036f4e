//! Recognising CPython in a file by its exports, so that the file's name does not matter.

use std::ops::Range;

use super::Version;
use crate::{
    ElfFile, FrameTable,
    disassemble::{Flow, Function},
};

/// Why an interpreter's frames cannot be walked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnsupportedPython {
    /// Its objects have other layouts.
    #[error("this is a free-threaded build of Python {0}")]
    FreeThreaded(String),
    /// There is no table for it.
    #[error("this is Python {0}, and only 3.7 to 3.14 are known")]
    Unknown(String),
}

/// A file that holds the CPython interpreter.
#[derive(Clone, Debug)]
pub struct Interpreter {
    /// Its layouts.
    pub version: Result<&'static Version, UnsupportedPython>,
    /// The address of `_PyRuntime`, from which its objects are found.
    pub runtime: Option<u64>,
    /// The code of `_PyEval_EvalFrameDefault`.
    eval_loop: Vec<Range<u64>>,
}

impl Interpreter {
    /// `None` if `file` is no interpreter.
    pub fn detect(file: &ElfFile) -> Option<Self> {
        let [anchor, runtime, eval, hex_version, free_threaded, since_10, since_9, since_8, since_7] = file
            .exports([
                "PyEval_EvalCode",
                "_PyRuntime",
                "_PyEval_EvalFrameDefault",
                "Py_Version",
                "_Py_MergeZeroLocalRefcount",
                "PyAIter_Check",
                "PyCMethod_New",
                "PyCode_NewWithPosOnlyArgs",
                "PyContext_New",
            ])
            .ok()?;
        anchor?;
        let minor = match hex_version {
            Some(address) => file.read(address..address.saturating_add(4)).ok().map(|bytes| u32::from(bytes[2])),
            None => [(since_10, 10), (since_9, 9), (since_8, 8), (since_7, 7)]
                .into_iter()
                .find_map(|(export, minor)| export.and(Some(minor))),
        };
        let name = minor.map_or_else(|| "3.6 or older".to_owned(), |minor| format!("3.{minor}"));
        let version = match (free_threaded, minor.and_then(Version::of)) {
            (Some(_), _) => Err(UnsupportedPython::FreeThreaded(name)),
            (None, version) => version.ok_or(UnsupportedPython::Unknown(name)),
        };
        Some(Self { version, runtime, eval_loop: eval.and_then(|eval| eval_loop(file, eval)).unwrap_or_default() })
    }

    /// Whether a native frame at `address` is a call of the interpreter loop, and so runs Python frames.
    pub fn is_eval_loop(&self, address: u64) -> bool {
        self.eval_loop.iter().any(|part| part.contains(&address))
    }
}

/// Optimised builds move the loop's rare paths elsewhere, under no name once stripped. Such a part is known by
/// jumps into its middle, which a tail call of another function never makes.
fn eval_loop(file: &ElfFile, entry: u64) -> Option<Vec<Range<u64>>> {
    const MAX_PARTS: usize = 16;
    let table = FrameTable::load(file).ok()?;
    let main = table.function_at(entry)?;
    let mut parts = vec![main.clone()];
    for instruction in Function::decode(file, main).ok()?.instructions() {
        if let Flow::Jump(target) | Flow::Branch(target) = instruction.flow
            && parts.len() < MAX_PARTS
            && !parts.iter().any(|part| part.contains(&target))
        {
            parts.extend(table.function_at(target).filter(|part| part.start != target));
        }
    }
    Some(parts)
}
