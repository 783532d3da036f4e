//! Sending records: through one ring buffer, or in the legacy build through a perf buffer for each CPU.

use aya_ebpf::bindings::BPF_NOEXIST;
use memscope_common::{EventRecord, Header, STAGE_NATIVE, STAGE_PYTHON};

pub use self::transport::{Outbox, backlog};
use crate::{
    maps::{self, LOST, STAGES, Thread},
    registers::Hit,
};

#[cfg(not(feature = "legacy"))]
mod transport {
    use aya_ebpf::{
        bindings::{BPF_RB_AVAIL_DATA, BPF_RB_NO_WAKEUP},
        macros::map,
        maps::RingBuf,
    };

    use crate::registers::Hit;

    /// The tracer sets the size.
    #[map]
    static RECORDS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

    /// The tracer polls, so that the target does not pay for waking it.
    const FLAGS: u64 = BPF_RB_NO_WAKEUP as u64;

    #[repr(C)]
    pub struct Outbox;

    impl Outbox {
        /// Sends a record that `fill` writes in place, unless it gives `false`.
        #[inline(always)]
        pub fn send<T: 'static>(&mut self, _: Hit, fill: impl FnOnce(&mut T) -> bool) -> bool {
            let Some(mut entry) = RECORDS.reserve::<T>(0) else { return false };
            // SAFETY: records are integers only, and the buffer's memory is initialised.
            let filled = fill(unsafe { &mut *entry.as_mut_ptr() });
            if filled {
                entry.submit(FLAGS)
            } else {
                entry.discard(FLAGS)
            }
            filled
        }
    }

    #[inline(always)]
    pub fn send_copy<T>(_: Hit, record: &T) -> bool {
        RECORDS.output::<T>(record, FLAGS).is_ok()
    }

    /// Bytes that the tracer has yet to read.
    #[inline(always)]
    pub fn backlog() -> u64 {
        RECORDS.query(BPF_RB_AVAIL_DATA.into())
    }
}

#[cfg(feature = "legacy")]
mod transport {
    use aya_ebpf::{
        bindings::BPF_F_CURRENT_CPU,
        helpers::{bpf_get_smp_processor_id, generated::bpf_perf_event_output},
        macros::map,
        maps::{Array, PerfEventByteArray},
    };

    use crate::registers::Hit;

    #[map]
    static RECORDS: PerfEventByteArray = PerfEventByteArray::new(0);
    /// A perf buffer cannot be asked how full it is, so both sides count bytes, by CPU. The tracer sets the sizes.
    #[map]
    static SENT: Array<u64> = Array::with_max_entries(1, 0);
    #[map]
    static RECEIVED: Array<u64> = Array::with_max_entries(1, 0);

    #[inline(always)]
    fn cpu() -> u32 {
        // SAFETY: the helper has no arguments.
        unsafe { bpf_get_smp_processor_id() }
    }

    /// Room to put the largest record together.
    #[repr(C)]
    pub struct Outbox([u64; size_of::<crate::code::CodeRecord>() / 8]);

    impl Outbox {
        /// Sends a record that `fill` writes in place, unless it gives `false`.
        #[inline(always)]
        pub fn send<T: 'static>(&mut self, hit: Hit, fill: impl FnOnce(&mut T) -> bool) -> bool {
            const { assert!(size_of::<T>() <= size_of::<Self>()) };
            // SAFETY: the outbox is large enough and aligned, and records are integers only.
            let record = unsafe { &mut *self.0.as_mut_ptr().cast::<T>() };
            fill(record) && send_copy(hit, record)
        }
    }

    #[inline(always)]
    pub fn send_copy<T>(hit: Hit, record: &T) -> bool {
        let (map, data) = (core::ptr::from_ref(&RECORDS).cast_mut(), core::ptr::from_ref(record).cast_mut());
        let size = size_of::<T>() as u64;
        // SAFETY: the map is a transparent wrapper of its definition, and the helper only reads the record.
        let result = unsafe { bpf_perf_event_output(hit.context(), map.cast(), BPF_F_CURRENT_CPU, data.cast(), size) };
        if result as i32 != 0 {
            return false;
        }
        if let Some(sent) = SENT.get_ptr_mut(cpu()) {
            super::add(sent, size);
        }
        true
    }

    /// Bytes in this CPU's buffer that the tracer has yet to read.
    #[inline(always)]
    pub fn backlog() -> u64 {
        let cpu = cpu();
        match (SENT.get(cpu), RECEIVED.get(cpu)) {
            (Some(sent), Some(received)) => sent.saturating_sub(*received),
            _ => 0,
        }
    }
}

pub use transport::send_copy;

#[inline(always)]
fn add(counter: *mut u64, amount: u64) {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: callers pass a pointer to a map's value.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, amount) };
}

#[inline(always)]
pub fn count_lost(pid: u32) {
    let _ = LOST.insert(pid, 0, BPF_NOEXIST.into());
    if let Some(lost) = LOST.get_ptr_mut(pid) {
        add(lost, 1);
    }
}

/// The header for a piece of `event`'s stack.
#[inline(always)]
pub fn piece_of(event: &EventRecord, kind: u32) -> Header {
    Header { kind, ..event.header }
}

#[inline(always)]
pub fn send_event(hit: Hit, event: &EventRecord) {
    if !send_copy(hit, event) && event.flags & EventRecord::CONTEXT == 0 {
        count_lost(event.pid);
    }
}

/// Hands over to a stage of the stack's capture, the last of which sends the event. Returns only if it cannot.
#[inline(always)]
pub fn continue_with(hit: Hit, stage: u32) {
    // SAFETY: nothing that is live here needs dropping.
    unsafe { STAGES.tail_call(&hit, stage) }
}

/// Sends the thread's event, after as much of its stack as leaves room for other events: native stacks, which are
/// most of the bytes, go first, and Python frames only when the buffer is three quarters full.
#[inline(always)]
pub fn deliver(hit: Hit, thread: &mut Thread, wants_stack: bool) {
    if wants_stack && let Some(settings) = maps::settings() {
        let backlog = backlog();
        if backlog < settings.buffer_bytes / 4 * 3 {
            if backlog >= settings.buffer_bytes / 2 && settings.native_pages != 0 {
                thread.event.flags |= EventRecord::NATIVE_SHED;
            }
            thread.walk.restart();
            continue_with(hit, STAGE_NATIVE);
        }
        thread.event.flags |= EventRecord::STACK_SHED;
    }
    send_event(hit, &thread.event);
}

/// Walks the Python frames that remain, then sends the event.
#[inline(always)]
pub fn finish_stack(hit: Hit, thread: &mut Thread, frame_limit: u32) {
    if thread.walk.next_frame != 0 {
        if thread.walk.walked < frame_limit.into() {
            continue_with(hit, STAGE_PYTHON);
        }
        thread.event.flags |= EventRecord::PYTHON_CUT;
    }
    send_event(hit, &thread.event);
}
