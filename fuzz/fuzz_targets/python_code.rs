//! Code objects, strings and line tables of every version.
#![no_main]

use bytemuck::Zeroable as _;
use memscope_common::{CodeDescription, PythonFrame};
use memscope_symbols::python::Code;

libfuzzer_sys::fuzz_target!(|input: (u8, u32, &[u8], &[u8], &[u8], &[u8])| {
    let (minor, instruction, head, text, lines, memory) = input;
    let mut description = CodeDescription { minor: u32::from(minor % 16), ..CodeDescription::zeroed() };
    description.lines_bytes = lines.len() as u64;
    description.head.iter_mut().zip(head).for_each(|(to, from)| *to = *from);
    description.name.iter_mut().zip(text).for_each(|(to, from)| *to = *from);
    if let Some(code) = Code::parse(&description, lines, || Some(memory.to_vec())) {
        let frame = PythonFrame { code: 1, instruction, marker: 0 };
        let _ = (code.has_started(&frame), code.line(&frame));
        assert!(code.bytes() < 5 << 20);
    }
});
