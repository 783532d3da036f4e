//! CPython: recognising an interpreter, and making sense of what the kernel side copied from it.

mod code;
pub mod heap;
mod interpreter;
mod lines;
mod versions;

pub use code::Code;
pub use interpreter::{Interpreter, UnsupportedPython};
pub use versions::{VERSIONS, Version};
