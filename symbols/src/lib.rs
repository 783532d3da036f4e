//! Addresses to meaning: ELF files, disassembly, unwinding, names and lines, CPython frames and objects.
//!
//! Everything read here comes from the target and is untrusted. Files are read rather than mapped, so one that
//! shrinks cannot raise `SIGBUS`, and every size is checked against a limit before it is allocated.

mod budget;
mod debug_file;
pub mod disassemble;
mod elf;
mod frame_table;
mod memory;
mod names;
pub mod python;
mod unwind;

pub use debug_file::find_debug_file;
pub use elf::{Architecture, ElfError, ElfFile, ReadAt, Symbol, SymbolTable};
pub use frame_table::FrameTable;
pub use memory::Memory;
pub use names::{Names, SourceFrame, demangle};
pub use unwind::{CodeMap, NativeFrame, StackCopy, UnwindEnd, Unwinder, unwind};
