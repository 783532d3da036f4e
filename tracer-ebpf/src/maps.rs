//! The maps, and the state that is kept for each thread.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    helpers::bpf_get_current_pid_tgid,
    macros::map,
    maps::{Array, HashMap, LruHashMap, ProgramArray},
};
use memscope_common::{
    EventRecord, Followed, MAX_DESCRIBED_CODE, MAX_PROCESSES, MAX_SITES, MAX_THREADS, Peek, Settings, Site,
};

use crate::{calls::Calls, python::Walk};

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map]
pub static SITES: Array<Site> = Array::with_max_entries(MAX_SITES, 0);
/// By pid in the tracer's namespace.
#[map]
pub static FOLLOWED: HashMap<u32, Followed> = HashMap::with_max_entries(MAX_PROCESSES, 0);
/// Events that could not be sent, by pid.
#[map]
pub static LOST: HashMap<u32, u64> = HashMap::with_max_entries(MAX_PROCESSES, 0);
/// Fingerprints of the code objects that have been described.
#[map]
pub static DESCRIBED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(MAX_DESCRIBED_CODE, 0);
#[map]
pub static STAGES: ProgramArray = ProgramArray::with_max_entries(2, 0);
#[map]
pub static PEEK: Array<Peek> = Array::with_max_entries(1, 0);
/// By the host's pid and tid.
#[map]
pub static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(MAX_THREADS, 0);
/// Zeroes to start a thread from, which would not fit on the BPF stack.
#[map]
static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);

#[repr(C)]
pub struct Thread {
    /// The event being put together; it is sent after its stack.
    pub event: EventRecord,
    pub process: Followed,
    pub calls: Calls,
    pub native: crate::native::Remaining,
    pub walk: Walk,
    pub outbox: crate::output::Outbox,
}

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

/// The calling thread's state, if it has hit a probe before. Call this once in a program.
#[inline(always)]
pub fn thread() -> Option<&'static mut Thread> {
    // SAFETY: only this thread uses or removes its entry, and probes do not nest.
    THREADS.get_ptr_mut(bpf_get_current_pid_tgid()).map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
pub fn thread_or_new() -> Option<&'static mut Thread> {
    if let Some(known) = thread() {
        return Some(known);
    }
    THREADS.insert(bpf_get_current_pid_tgid(), BLANK_THREAD.get(0)?, BPF_NOEXIST.into()).ok()?;
    thread()
}
