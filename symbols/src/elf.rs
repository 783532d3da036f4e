//! Reading 64-bit little-endian ELF files.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt as _};

use object::{
    CompressedData, CompressionFormat, LittleEndian as LE, elf,
    pod::{self, Pod},
    read::elf::NoteIterator,
};

use crate::budget::Claim;

const MAX_SECTION_NAMES: u64 = 1 << 20;

/// The most that is read, or decompressed, in one piece.
const MAX_READ: u64 = 512 << 20;

/// Bytes that can be read at any position: a file, or a process's memory.
pub trait ReadAt: Send + Sync {
    /// Fills `buffer` from `position`, or fails.
    fn fill_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
}

impl ReadAt for File {
    fn fill_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.read_exact_at(buffer, position)
    }
}

impl ReadAt for Vec<u8> {
    fn fill_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let bytes = self.get(position as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

/// Why a file could not be read as ELF.
#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    /// It is something else.
    #[error("it is not a 64-bit ELF file for x86-64 or aarch64")]
    Unsupported,
    /// It describes bytes that it does not have.
    #[error("it is cut short or corrupt: {length} bytes at {offset:#x} cannot be read")]
    OutOfBounds {
        /// Where.
        offset: u64,
        /// How many.
        length: u64,
    },
    /// An address is in none of its segments.
    #[error("it has nothing at address {0:#x}")]
    NoSuchAddress(u64),
    /// The limit on what is kept for all files has been reached.
    #[error("the targets' files have more tables than the tracer keeps in memory")]
    OverBudget,
    /// A part of it makes no sense.
    #[error("its {0} is missing or corrupt")]
    Corrupt(&'static str),
}

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// x86-64.
    X86_64,
    /// 64-bit Arm.
    Aarch64,
}

/// Which of a file's symbol tables.
#[derive(Clone, Copy, Debug)]
pub enum SymbolTable {
    /// `.dynsym`, which stripping leaves.
    Exported,
    /// `.symtab`.
    Full,
}

/// A symbol that a file defines.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    /// Its raw name.
    pub name: &'a [u8],
    /// Where in the file the name is.
    pub name_offset: u64,
    /// Its link-time address.
    pub address: u64,
    /// Its size, or 0.
    pub size: u64,
    /// Whether it is code.
    pub is_function: bool,
    /// Whether other files can bind to it.
    pub is_global: bool,
}

/// An ELF file whose headers have been read. Addresses are link-time virtual addresses.
pub struct ElfFile {
    source: Box<dyn ReadAt>,
    length: u64,
    architecture: Architecture,
    pub(crate) entry_point: u64,
    segments: Vec<elf::ProgramHeader64<LE>>,
    sections: Vec<elf::SectionHeader64<LE>>,
    section_names: Vec<u8>,
    claim: Claim,
}

pub(crate) fn c_string(table: &[u8], offset: u64) -> Option<&[u8]> {
    // The limit keeps a table without terminators from costing quadratic time.
    let rest = table.get(offset as usize..)?;
    let rest = &rest[..rest.len().min(16 << 10)];
    Some(&rest[..memchr::memchr(0, rest).unwrap_or(rest.len())])
}

impl ElfFile {
    /// Reads the headers of a file of `length` bytes.
    pub fn parse(source: impl ReadAt + 'static, length: u64) -> Result<Self, ElfError> {
        let mut file = Self {
            source: Box::new(source),
            length,
            architecture: Architecture::X86_64,
            entry_point: 0,
            segments: Vec::new(),
            sections: Vec::new(),
            section_names: Vec::new(),
            claim: Claim::default(),
        };
        let header = file.table::<elf::FileHeader64<LE>>(0, 1).ok().and_then(|mut one| one.pop());
        let header = header.ok_or(ElfError::Unsupported)?;
        let ident = &header.e_ident;
        if (ident.magic, ident.class, ident.data) != (elf::ELFMAG, elf::ELFCLASS64, elf::ELFDATA2LSB) {
            return Err(ElfError::Unsupported);
        }
        file.architecture = match header.e_machine.get(LE) {
            elf::EM_X86_64 => Architecture::X86_64,
            elf::EM_AARCH64 => Architecture::Aarch64,
            _ => return Err(ElfError::Unsupported),
        };
        file.entry_point = header.e_entry.get(LE);
        file.segments = file.table(header.e_phoff.get(LE), header.e_phnum.get(LE).into())?;
        file.sections = file.table(header.e_shoff.get(LE), header.e_shnum.get(LE).into())?;
        let names = file.sections.get(usize::from(header.e_shstrndx.get(LE)));
        let names = names.ok_or(ElfError::Corrupt("section table"))?;
        file.section_names = file.bytes(names.sh_offset.get(LE), names.sh_size.get(LE).min(MAX_SECTION_NAMES))?;
        let kept = size_of_val(&*file.segments) + size_of_val(&*file.sections) + file.section_names.len();
        if file.claim.grow(kept) { Ok(file) } else { Err(ElfError::OverBudget) }
    }

    /// Reads the headers of an open file.
    pub fn open(file: File) -> Result<Self, ElfError> {
        let metadata = file.metadata().ok().filter(|metadata| metadata.is_file()).ok_or(ElfError::Unsupported)?;
        Self::parse(file, metadata.len())
    }

    /// What its code runs on.
    pub fn architecture(&self) -> Architecture {
        self.architecture
    }

    pub(crate) fn length(&self) -> u64 {
        self.length
    }

    pub(crate) fn bytes(&self, offset: u64, length: u64) -> Result<Vec<u8>, ElfError> {
        let error = ElfError::OutOfBounds { offset, length };
        if length > MAX_READ || offset.checked_add(length).is_none_or(|end| end > self.length) {
            return Err(error);
        }
        let mut bytes = vec![0; length as usize];
        self.source.fill_at(&mut bytes, offset).map_err(|_| error)?;
        Ok(bytes)
    }

    fn table<T: Pod>(&self, offset: u64, count: u64) -> Result<Vec<T>, ElfError> {
        let bytes = self.bytes(offset, count.saturating_mul(size_of::<T>() as u64))?;
        Ok(entries(&bytes).to_vec())
    }

    fn contents(&self, section: &elf::SectionHeader64<LE>) -> Result<Vec<u8>, ElfError> {
        let bytes = self.bytes(section.sh_offset.get(LE), section.sh_size.get(LE))?;
        if section.sh_flags.get(LE) & u64::from(elf::SHF_COMPRESSED) == 0 {
            return Ok(bytes);
        }
        let corrupt = || ElfError::Corrupt("compressed section");
        let (header, data) = pod::from_bytes::<elf::CompressionHeader64<LE>>(&bytes).map_err(|()| corrupt())?;
        let format = match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
            elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
            _ => return Err(corrupt()),
        };
        let uncompressed_size = Some(header.ch_size.get(LE)).filter(|&size| size <= MAX_READ).ok_or_else(corrupt)?;
        Ok(CompressedData { format, data, uncompressed_size }.decompress().map_err(|_| corrupt())?.into_owned())
    }

    fn section_header(&self, name: &str) -> Option<&elf::SectionHeader64<LE>> {
        self.sections.iter().find(|section| {
            section.sh_type.get(LE) != elf::SHT_NOBITS
                && c_string(&self.section_names, section.sh_name.get(LE).into()) == Some(name.as_bytes())
        })
    }

    /// The addresses of a section.
    pub fn section_range(&self, name: &str) -> Option<Range<u64>> {
        let section = self.section_header(name)?;
        let start = section.sh_addr.get(LE);
        Some(start..start.checked_add(section.sh_size.get(LE))?)
    }

    /// The contents of a section, decompressed.
    pub fn section(&self, name: &'static str) -> Result<Vec<u8>, ElfError> {
        self.contents(self.section_header(name).ok_or(ElfError::Corrupt(name))?)
    }

    fn loaded(&self) -> impl Iterator<Item = &elf::ProgramHeader64<LE>> {
        self.segments.iter().filter(|segment| segment.p_type.get(LE) == elf::PT_LOAD)
    }

    /// The position in the file of `address`. Uprobes take this, and in some libraries the two differ.
    pub fn offset_of(&self, address: u64) -> Result<u64, ElfError> {
        let within = |segment: &elf::ProgramHeader64<LE>| {
            let distance = address.checked_sub(segment.p_vaddr.get(LE))?;
            segment.p_offset.get(LE).checked_add(distance).filter(|_| distance < segment.p_filesz.get(LE))
        };
        self.loaded().find_map(within).ok_or(ElfError::NoSuchAddress(address))
    }

    /// The address of the code at `offset` in the file.
    pub fn code_address_of(&self, offset: u64) -> Option<u64> {
        self.loaded().filter(|segment| segment.p_flags.get(LE) & elf::PF_X != 0).find_map(|segment| {
            let distance = offset.checked_sub(segment.p_offset.get(LE))?;
            segment.p_vaddr.get(LE).checked_add(distance).filter(|_| distance < segment.p_filesz.get(LE))
        })
    }

    /// How far a process has moved the file's addresses, given that it maps the code at `offset` to `start`.
    pub fn load_bias(&self, start: u64, offset: u64) -> Option<u64> {
        // A mapping begins on a page boundary, which may be before its segment does.
        let segment = self.loaded().find(|segment| {
            segment.p_flags.get(LE) & elf::PF_X != 0
                && offset < segment.p_offset.get(LE).saturating_add(segment.p_filesz.get(LE))
        })?;
        let address = segment.p_vaddr.get(LE).wrapping_sub(segment.p_offset.get(LE)).wrapping_add(offset);
        Some(start.wrapping_sub(address))
    }

    /// The bytes that are loaded at `addresses`.
    pub fn read(&self, addresses: Range<u64>) -> Result<Vec<u8>, ElfError> {
        self.bytes(self.offset_of(addresses.start)?, addresses.end.saturating_sub(addresses.start))
    }

    /// The GNU build id, in hexadecimal.
    pub fn build_id(&self) -> Option<String> {
        let notes = self.section(".note.gnu.build-id").ok()?;
        let note = NoteIterator::<elf::FileHeader64<LE>>::new(LE, 4, &notes).ok()?.next().ok()??;
        let id = Some(note.desc()).filter(|id| (2..=64).contains(&id.len()))?;
        Some(id.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Calls `visit` for each symbol that `table` defines. A file without that table has none.
    pub fn for_each_symbol(&self, table: SymbolTable, mut visit: impl FnMut(Symbol<'_>)) -> Result<(), ElfError> {
        let kind = match table {
            SymbolTable::Exported => elf::SHT_DYNSYM,
            SymbolTable::Full => elf::SHT_SYMTAB,
        };
        let Some(section) = self.sections.iter().find(|section| section.sh_type.get(LE) == kind) else {
            return Ok(());
        };
        let strings = self.sections.get(section.sh_link.get(LE) as usize).ok_or(ElfError::Corrupt("symbol table"))?;
        let names = self.contents(strings)?;
        for symbol in entries::<elf::Sym64<LE>>(&self.contents(section)?) {
            let position = u64::from(symbol.st_name.get(LE));
            if symbol.st_shndx.get(LE) != elf::SHN_UNDEF
                && let Some(name) = c_string(&names, position)
            {
                visit(Symbol {
                    name,
                    name_offset: strings.sh_offset.get(LE).saturating_add(position),
                    address: symbol.st_value.get(LE),
                    size: symbol.st_size.get(LE),
                    is_function: symbol.st_type() == elf::STT_FUNC,
                    is_global: symbol.st_bind() != elf::STB_LOCAL,
                });
            }
        }
        Ok(())
    }

    /// The addresses of the exported symbols with these names.
    pub fn exports<const N: usize>(&self, names: [&str; N]) -> Result<[Option<u64>; N], ElfError> {
        let mut found = [None; N];
        self.for_each_symbol(SymbolTable::Exported, |symbol| {
            if let Some(index) = names.iter().position(|name| name.as_bytes() == symbol.name) {
                found[index] = Some(symbol.address);
            }
        })?;
        Ok(found)
    }

    /// Whether the file uses or exports a symbol with one of these names.
    pub fn mentions_any(&self, names: &[&str]) -> bool {
        let strings = self.section(".dynstr").unwrap_or_default();
        // Linkers store a name that ends another only once.
        names.iter().any(|name| memchr::memmem::find(&strings, format!("{name}\0").as_bytes()).is_some())
    }

    /// The directories that the file tells the loader to search, with `$ORIGIN` left as it is.
    pub fn run_paths(&self) -> Vec<String> {
        let (Ok(dynamic), Ok(strings)) = (self.section(".dynamic"), self.section(".dynstr")) else { return Vec::new() };
        let is_path = |tag| [elf::DT_RPATH, elf::DT_RUNPATH].contains(&tag);
        entries::<elf::Dyn64<LE>>(&dynamic)
            .iter()
            .filter(|entry| is_path(entry.d_tag.get(LE)))
            .take(2)
            .filter_map(|entry| c_string(&strings, entry.d_val.get(LE)))
            .flat_map(|list| list.split(|&byte| byte == b':'))
            .map(|directory| String::from_utf8_lossy(directory).into_owned())
            .collect()
    }
}

fn entries<T: Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
}
