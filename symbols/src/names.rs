//! Function names from symbol tables; files, lines and inlined calls from DWARF.

use std::{fmt, sync::Arc};

use cpp_demangle::DemangleOptions;
use gimli::{EndianArcSlice, LittleEndian};

use crate::{ElfFile, SymbolTable, budget::Claim, elf::c_string};

/// Longer names, which templates produce, are cut.
const MAX_NAME_BYTES: usize = 1024;
const MAX_MANGLED_BYTES: u64 = 8192;
const UNSIZED_FUNCTION_BYTES: u64 = 256;
const MAX_INLINE_DEPTH: usize = 64;

/// One function that is executing at an address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceFrame {
    /// Demangled, without parameters.
    pub function: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line in it.
    pub line: Option<u32>,
}

/// Names stay in the file until they are needed: libtorch has hundreds of megabytes of them.
struct Function {
    address: u64,
    size: u32,
    is_local: bool,
    name_offset: u64,
}

/// Names the addresses of one file.
pub struct Names {
    file: Arc<ElfFile>,
    functions: Vec<Function>,
    dwarf: Option<addr2line::Context<EndianArcSlice<LittleEndian>>>,
    _claim: Claim,
}

impl Names {
    /// Uses whatever can be read of `file` and of its separate `debug` file.
    pub fn load(file: Arc<ElfFile>, debug: Option<ElfFile>) -> Self {
        let debug = debug.map(Arc::new);
        let mut claim = Claim::default();
        let dwarf = debug.iter().chain([&file]).find_map(|file| load_dwarf(file, &mut claim));
        let full = debug.iter().chain([&file]).map(|file| (file, SymbolTable::Full));
        let (file, functions) = full
            .chain([(&file, SymbolTable::Exported)])
            .map(|(file, table)| (Arc::clone(file), functions(file, table)))
            .find(|(_, functions)| !functions.is_empty() && claim.grow(size_of_val(&**functions)))
            .unwrap_or_else(|| (Arc::clone(&file), Vec::new()));
        Self { file, functions, dwarf, _claim: claim }
    }

    fn symbol(&self, address: u64) -> Option<String> {
        let function = self.functions[..self.functions.partition_point(|f| f.address <= address)].last()?;
        // The nearest export of a stripped library is usually some other function.
        if address - function.address >= function.size.into() {
            return None;
        }
        let length = self.file.length().saturating_sub(function.name_offset).min(MAX_MANGLED_BYTES);
        let bytes = self.file.bytes(function.name_offset, length).ok()?;
        Some(demangle(&String::from_utf8_lossy(c_string(&bytes, 0)?)))
    }

    /// The functions at `address`: inlined ones first, and last the one that holds them. Never empty.
    pub fn at(&self, address: u64) -> Vec<SourceFrame> {
        let mut frames = Vec::new();
        if let Some(Ok(mut found)) = self.dwarf.as_ref().map(|dwarf| dwarf.find_frames(address).skip_all_loads()) {
            while frames.len() < MAX_INLINE_DEPTH
                && let Ok(Some(frame)) = found.next()
            {
                let location = frame.location.as_ref();
                frames.push(SourceFrame {
                    function: frame.function.as_ref().and_then(|name| name.raw_name().ok()).map(|name| demangle(&name)),
                    file: location.and_then(|location| location.file).map(str::to_owned),
                    line: location.and_then(|location| location.line),
                });
            }
        }
        let mut outermost = frames.pop().unwrap_or_default();
        outermost.function = outermost.function.or_else(|| self.symbol(address));
        frames.push(outermost);
        frames
    }
}

fn functions(file: &ElfFile, table: SymbolTable) -> Vec<Function> {
    let mut functions = Vec::new();
    // A corrupt table gives frames without names.
    let _ = file.for_each_symbol(table, |symbol| {
        let size = match (table, symbol.size) {
            // Hand-written assembly often has no size. A full table shows where the next function begins.
            (SymbolTable::Full, 0) => UNSIZED_FUNCTION_BYTES,
            (_, size) => size,
        };
        if let (true, Ok(size @ 1..)) = (symbol.is_function, u32::try_from(size)) {
            let (address, name_offset) = (symbol.address, symbol.name_offset);
            functions.push(Function { address, size, is_local: !symbol.is_global, name_offset });
        }
    });
    functions.sort_unstable_by_key(|function| (function.address, function.is_local, function.name_offset));
    functions.dedup_by_key(|function| function.address);
    functions.shrink_to_fit();
    functions
}

fn load_dwarf(file: &ElfFile, claim: &mut Claim) -> Option<addr2line::Context<EndianArcSlice<LittleEndian>>> {
    use gimli::SectionId as Id;
    file.section_range(".debug_info")?;
    let load = |id: Id| {
        let is_unused = matches!(id, Id::DebugLoc | Id::DebugLocLists | Id::DebugMacro | Id::DebugMacinfo);
        let bytes = if is_unused { Vec::new() } else { file.section(id.name()).unwrap_or_default() };
        claim.grow(bytes.len()).then(|| EndianArcSlice::new(bytes.into(), LittleEndian)).ok_or(())
    };
    addr2line::Context::from_dwarf(gimli::Dwarf::load(load).ok()?).ok()
}

/// Stops a demangler whose output grows without bound, as a few bytes of crafted input can make it.
struct Capped(String);

impl fmt::Write for Capped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = MAX_NAME_BYTES.saturating_sub(self.0.len());
        self.0.push_str(&text[..text.floor_char_boundary(room)]);
        if text.len() > room { Err(fmt::Error) } else { Ok(()) }
    }
}

/// The readable form of a C++ or Rust symbol, without parameters. Any other name is kept.
pub fn demangle(name: &str) -> String {
    use fmt::Write as _;
    let mut text = Capped(String::new());
    let written = if let Ok(rust) = rustc_demangle::try_demangle(name) {
        write!(text, "{rust:#}")
    } else if let (true, Ok(cpp)) = (name.starts_with("_Z"), cpp_demangle::Symbol::new(name)) {
        cpp.structured_demangle(&mut text, &DemangleOptions::new().no_params().no_return_type())
    } else {
        Err(fmt::Error)
    };
    if written.is_err() && text.0.len() < MAX_NAME_BYTES - 4 {
        text.0.clear();
        let _ = text.write_str(name);
    }
    text.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_cpp_and_rust_and_keeps_the_rest() {
        assert_eq!(
            demangle("_ZN7c10_npu19NPUCachingAllocator9FreeBlockEPv"),
            "c10_npu::NPUCachingAllocator::FreeBlock"
        );
        assert_eq!(demangle("_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(["f", "_Zbroken"].map(demangle), ["f", "_Zbroken"]);
        assert_eq!(demangle(&"é".repeat(5000)).len(), MAX_NAME_BYTES);
    }
}
