//! All that is known about vendor APIs and framework pools: where to probe, what to capture, and what it means.

pub mod api;
pub mod autograd;
pub mod cann;
pub mod marker;
mod probe;
pub mod pytorch;
pub mod torch_npu;

use std::path::Path;

use memscope_symbols::{ElfError, ElfFile, SymbolTable, disassemble::entry_probe_address};
pub use probe::{DeviceId, Observation, Probe, Role};

/// Names of the libraries that usually hold something to probe, for finding them before they are loaded. Once a
/// process has loaded a file, only its symbols count.
pub fn is_usual_library(name: &str) -> bool {
    cann::LIBRARIES
        .iter()
        .chain([&torch_npu::LIBRARY, &autograd::LIBRARY, &marker::MSTX_LIBRARY])
        .any(|library| name.starts_with(library))
}

/// Where those libraries are under a Python `site-packages`.
pub const PACKAGE_DIRECTORIES: [&str; 2] = ["torch_npu/lib", "torch/lib"];

/// What stacks mean, for the analyses. `docs/rules.md` describes the format.
pub const RULES: &str = include_str!("../rules.toml");

/// What one file has to probe.
#[derive(Debug, Default)]
pub struct Findings {
    /// Sites that give memory back come first, so that attaching in this order misses the free of no block that it
    /// saw allocated.
    pub probes: Vec<Probe>,
    /// It defines the vendor's functions only for linkers to see, and they do nothing. It has no probes.
    pub is_link_stub: bool,
    /// It is somebody else's C++ behind the vendor's names. A return probe would turn an exception from it into an
    /// abort, so those functions have no probes.
    pub may_throw: bool,
    /// The address of [`torch_npu::census::ALLOCATOR`], from which a census starts.
    pub pool_allocator: Option<u64>,
    /// What was looked for in it and cannot be probed.
    pub problems: Vec<torch_npu::LocateError>,
}

/// Looks for every known API and pool in `file`, which a process knows as `path`.
pub fn inspect(file: &ElfFile, path: &Path) -> Result<Findings, ElfError> {
    let mut findings = Findings::default();
    let mut is_torch_npu = path.file_name().is_some_and(|name| name == torch_npu::LIBRARY);
    let mut visit = |symbol: memscope_symbols::Symbol<'_>| {
        if symbol.name == torch_npu::census::ALLOCATOR.as_bytes() {
            findings.pool_allocator = Some(symbol.address);
        }
        if !(symbol.is_function && symbol.is_global) {
            return;
        }
        is_torch_npu |= symbol.name == torch_npu::ANCHOR.as_bytes();
        let role = cann::api_named(symbol.name).map(Role::Api);
        let role = role.or_else(|| autograd::starts_backward(symbol.name).then_some(Role::Backward));
        let role = role.or_else(|| marker::named(symbol.name).map(Role::Marker));
        // Aliases share an address, which must be probed once.
        if let Some(role) = role.filter(|_| findings.probes.iter().all(|probe| probe.function != symbol.address)) {
            let address = entry_probe_address(file, symbol.address);
            findings.probes.push(Probe { address, function: symbol.address, role });
        }
    };
    file.for_each_symbol(SymbolTable::Exported, &mut visit)?;
    // A program that was linked with the static libascendcl.a exports nothing.
    if file.section_range(".interp").is_some() {
        file.for_each_symbol(SymbolTable::Full, &mut visit)?;
    }
    findings.probes.retain(|probe| file.offset_of(probe.address).is_ok_and(|at| file.code_address_of(at).is_some()));

    if findings.probes.iter().any(|probe| matches!(probe.role, Role::Api(_))) {
        findings.is_link_stub = cann::is_stub_path(path);
        findings.may_throw = !cann::is_own_file(path) && file.mentions_any(&["__cxa_throw", "__gxx_personality_v0"]);
        if findings.is_link_stub || findings.may_throw {
            findings.probes.retain(|probe| !matches!(probe.role, Role::Api(_)));
        }
    }
    if is_torch_npu {
        match torch_npu::locate(file) {
            Ok(pool) => {
                findings.probes.extend(pool.probes);
                findings.problems.extend(pool.problems);
            }
            Err(problem) => findings.problems.push(problem),
        }
    }
    findings.probes.sort_by_key(|probe| !probe.role.gives_back());
    Ok(findings)
}
