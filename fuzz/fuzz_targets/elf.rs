//! All that is read from a target's files: headers, symbols, unwind tables, DWARF and code.
#![no_main]

use std::{path::Path, sync::Arc};

use memscope_common::Registers;
use memscope_symbols::{CodeMap, ElfFile, FrameTable, Names, StackCopy, SymbolTable, Unwinder, python::Interpreter};

struct OneFile(Option<FrameTable>);

impl CodeMap for OneFile {
    fn locate(&self, address: u64) -> Option<(u32, u64)> {
        Some((0, address))
    }

    fn frame_table(&self, _: u32) -> Option<&FrameTable> {
        self.0.as_ref()
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(file) = ElfFile::parse(bytes.to_vec(), bytes.len() as u64) else { return };
    let path = Path::new("/lib/libtorch_npu.so");
    let _ = (memscope_allocators::inspect(&file, path), Interpreter::detect(&file), file.run_paths());
    let _ = (file.load_bias(0x1000, 0x1000), memscope_symbols::find_debug_file(&file, path, |_| None));
    let mut addresses = Vec::new();
    let _ = file.for_each_symbol(SymbolTable::Exported, |symbol| addresses.push(symbol.address.wrapping_add(9)));

    let code = OneFile(FrameTable::load(&file).ok());
    let names = Names::load(Arc::new(file), None);
    let (mut unwinder, mut stack) = (Unwinder::new(48), StackCopy::default());
    stack.add(0x1000, bytes);
    for pc in addresses.into_iter().take(32) {
        assert!(!names.at(pc).is_empty());
        let (start, mut frames) = ((Registers { pc, sp: 0x1000, fp: 0x1040, lr: pc }, false), Vec::new());
        memscope_symbols::unwind(&mut unwinder, &code, &stack, start, 16, &mut frames);
        assert!((1..=16).contains(&frames.len()));
    }
});
