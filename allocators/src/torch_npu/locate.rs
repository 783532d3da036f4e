//! Finding the pool's probe sites in a stripped library, from two exported functions and the shape of the code.
//! Each step must have exactly one answer; otherwise nothing is probed.

use std::collections::{BTreeMap, BTreeSet};

use memscope_symbols::{
    ElfError, ElfFile, FrameTable,
    disassemble::{Call, Flow, Function, possible_calls},
};

use super::{ANCHOR, DEVICE_TYPE, Pool, PoolSite};
use crate::{Probe, Role};

/// `c10_npu::NPUCachingAllocator::FreeBlock`.
const FREE_ANCHOR: &str = "_ZN7c10_npu19NPUCachingAllocator9FreeBlockEPv";

/// `TraceEntry::OOM`.
pub(super) const OUT_OF_MEMORY_ACTION: u64 = 8;

/// The caching pool reports an allocation, a free, and that a block can be used again.
const CACHING_CALLS: usize = 3;

/// A crafted file could otherwise have every function decoded.
const MAX_CALLEES: usize = 256;

/// Why the pool, or a part of it, cannot be probed.
#[derive(Debug, thiserror::Error)]
pub enum LocateError {
    /// The file cannot be read.
    #[error("torch_npu's pool is not traced: {0}")]
    File(#[from] ElfError),
    /// The caching pool's code is not as expected.
    #[error("torch_npu's pool is not traced: found {found} candidates for {what}")]
    Pool {
        /// What was looked for.
        what: &'static str,
        /// How many matched.
        found: usize,
    },
    /// The workspace pool's code is not as expected.
    #[error("torch_npu's workspace pool is not traced: its {0} reports are not laid out as in known versions")]
    Workspace(usize),
    /// The out-of-memory path is not as expected.
    #[error("torch_npu's out-of-memory errors are not traced: found {0} candidates for where it records them")]
    OutOfMemory(usize),
}

/// The sites that were found.
#[derive(Debug)]
pub struct Located {
    /// `DeviceCachingAllocator::malloc`.
    pub malloc: u64,
    /// `DeviceCachingAllocator::free`.
    pub free: u64,
    /// `reportMemoryDataToNpuProfiler`.
    pub reporter: u64,
    /// Where to probe.
    pub probes: Vec<Probe>,
    /// The parts that were not found.
    pub problems: Vec<LocateError>,
}

/// A function that calls the reporter, and where.
struct Caller {
    start: u64,
    code: Function,
    calls: Vec<u64>,
}

impl Caller {
    fn probe(&self, address: u64, site: PoolSite) -> Probe {
        Probe { address, function: self.start, role: Role::TorchNpu(site) }
    }
}

struct Library<'a> {
    file: &'a ElfFile,
    table: FrameTable,
}

fn only<T>(candidates: impl IntoIterator<Item = T>, what: &'static str) -> Result<T, LocateError> {
    let candidates: Vec<T> = candidates.into_iter().collect();
    let found = candidates.len();
    <[T; 1]>::try_from(candidates).map(|[one]| one).map_err(|_| LocateError::Pool { what, found })
}

fn sets(call: &Call<'_>, value: u64, argument: Option<u8>) -> bool {
    let mut constants = call.setup.iter().filter_map(|instruction| instruction.constant);
    constants.any(|constant| constant.value == value && (argument.is_none() || constant.argument == argument))
}

fn callees(code: &Function) -> BTreeSet<u64> {
    code.calls().map(|call| call.target).collect()
}

impl Library<'_> {
    /// The function that starts at `address`. Stubs that lead to other libraries are not in `.text`.
    fn function(&self, address: u64) -> Option<Function> {
        self.file.section_range(".text").filter(|text| text.contains(&address))?;
        Function::decode(self.file, self.table.function_at(address).filter(|range| range.start == address)?).ok()
    }

    fn called_by(&self, code: &Function) -> Vec<(u64, Function)> {
        let jumps = code.instructions().iter().filter_map(|instruction| match instruction.flow {
            Flow::Jump(target) => Some(target),
            _ => None,
        });
        // A jump to the start of a function is a tail call.
        let targets: BTreeSet<u64> = jumps.chain(callees(code)).collect();
        targets.into_iter().take(MAX_CALLEES).filter_map(|start| Some((start, self.function(start)?))).collect()
    }

    fn callers_of(&self, target: u64) -> Result<BTreeMap<u64, Caller>, ElfError> {
        let functions = possible_calls(self.file, target)?.into_iter().filter_map(|at| self.table.function_at(at));
        let starts: BTreeSet<u64> = functions.map(|range| range.start).collect();
        let decode = |start| {
            let code = self.function(start)?;
            let calls: Vec<u64> = code.calls().filter(|call| call.target == target).map(|call| call.address).collect();
            (!calls.is_empty()).then_some((start, Caller { start, code, calls }))
        };
        Ok(starts.into_iter().take(MAX_CALLEES).filter_map(decode).collect())
    }
}

/// Finds the pool's sites in libtorch_npu.
pub fn locate(file: &ElfFile) -> Result<Located, LocateError> {
    let library = Library { file, table: FrameTable::load(file)? };
    let [malloc_block, free_block] = file.exports([ANCHOR, FREE_ANCHOR])?.map(|at| library.function(at?));
    let (malloc_block, free_block) = (only(malloc_block, "MallocBlock")?, only(free_block, "FreeBlock")?);

    // `free` is the callee of FreeBlock that fills in a report and passes it on.
    let mut reporting = BTreeSet::new();
    for (start, code) in library.called_by(&free_block) {
        let reports = code.calls().filter(|call| sets(call, DEVICE_TYPE.into(), None));
        reporting
            .extend(reports.filter(|call| library.function(call.target).is_some()).map(|call| (start, call.target)));
    }
    let (free, reporter) = only(reporting, "the allocator's free")?;
    let mut callers = library.callers_of(reporter)?;
    let freeing = only(callers.remove(&free), "the report of a free")?;
    let free_callees = callees(&freeing.code);
    let reusing = callers.extract_if(.., |start, _| free_callees.contains(start)).map(|(_, caller)| caller);
    let reusing = only(reusing, "the report of a reusable block")?;

    // `malloc` is the callee of MallocBlock that reaches the same reporter, itself or through one more function.
    let with_callees = |start: u64, code: &Function| callees(code).into_iter().chain([start]);
    let mut candidates = library.called_by(&malloc_block);
    candidates.retain(|(start, code)| with_callees(*start, code).any(|start| callers.contains_key(&start)));
    let (malloc, malloc_code) = only(candidates, "the allocator's malloc")?;
    let allocating = with_callees(malloc, &malloc_code).filter_map(|start| callers.remove(&start));
    let allocating = only(allocating, "the report of an allocation")?;

    let found = allocating.calls.len() + freeing.calls.len() + reusing.calls.len();
    if found != CACHING_CALLS {
        return Err(LocateError::Pool { what: "the caching pool's three reports", found });
    }
    let mut probes = vec![
        freeing.probe(freeing.calls[0], PoolSite::Free(Pool::Caching)),
        allocating.probe(allocating.calls[0], PoolSite::Alloc(Pool::Caching)),
    ];
    let mut problems = Vec::new();

    // `free` calls the history's function too, with another action.
    let is_out_of_memory =
        |call: &Call<'_>| free_callees.contains(&call.target) && sets(call, OUT_OF_MEMORY_ACTION, Some(1));
    let in_library = |call: &Call<'_>| library.function(call.target).is_some();
    match malloc_code.calls().filter(is_out_of_memory).filter(in_library).collect::<Vec<_>>().as_slice() {
        [call] => {
            probes.push(Probe { address: call.address, function: malloc, role: Role::TorchNpu(PoolSite::OutOfMemory) })
        }
        several => problems.push(LocateError::OutOfMemory(several.len())),
    }
    match workspace_probes(&callers) {
        Some(workspace) => probes.extend(workspace),
        None => problems.push(LocateError::Workspace(callers.values().map(|caller| caller.calls.len()).sum())),
    }
    Ok(Located { malloc, free, reporter, probes, problems })
}

/// The workspace pool reports its buffer three times: twice as it grows in `malloc`, and once in `empty_cache`.
/// Later versions also report the start and end of each use. The uses are probed where there are any, since the
/// driver layer shows the buffer, and otherwise the buffer is.
fn workspace_probes(callers: &BTreeMap<u64, Caller>) -> Option<Vec<Probe>> {
    let (alloc, free) = (PoolSite::Alloc(Pool::Workspace), PoolSite::Free(Pool::Workspace));
    let mut callers: Vec<&Caller> = callers.values().collect();
    callers.sort_by_key(|caller| caller.calls.len());
    let (malloc, others) = callers.split_last()?;
    // The block that `malloc` hands out is reported last, just before it returns.
    let to_return = |&call: &u64| malloc.code.distance(call, |next| next.flow == Flow::Return).unwrap_or(usize::MAX);
    let last = malloc.calls.iter().copied().min_by_key(to_return)?;
    // `empty_cache` reports in a loop over the streams.
    let loops =
        |caller: &Caller| caller.code.distance(caller.calls[0], |next| next.address == caller.calls[0]).is_some();
    let frees = match (malloc.calls.as_slice(), others) {
        ([_, _, _], [one, other]) if other.calls.len() == 1 && loops(one) != loops(other) => {
            let end_of_use = if loops(one) { other } else { one };
            vec![end_of_use.probe(end_of_use.calls[0], free)]
        }
        (&[one, other], [empty_cache]) if empty_cache.calls.len() == 1 && loops(empty_cache) => {
            let outgrown = if one == last { other } else { one };
            vec![malloc.probe(outgrown, free), empty_cache.probe(empty_cache.calls[0], free)]
        }
        _ => return None,
    };
    Some([frees, vec![malloc.probe(last, alloc)]].concat())
}
