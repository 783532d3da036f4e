//! The plain data that the BPF programs and the tracer exchange.
//!
//! Every type is `#[repr(C)]` with no padding, so both sides agree on it byte for byte.
#![no_std]

mod control;
mod records;
mod site;

pub use control::*;
pub use records::*;
pub use site::*;
