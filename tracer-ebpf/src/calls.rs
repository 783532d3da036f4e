//! Turning hits into events. Each thread has a small stack of the probed calls that it is inside, so that a chain
//! such as API, runtime, driver gives one event.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_ktime_get_ns};
use memscope_common::{Capture, EventRecord, FOR_EVERY_USER, Header, Operand, Site};

use crate::{
    maps::{self, SITES, Thread},
    memory, output,
    portable::masked,
    registers::{Arguments, Hit},
    tasks,
};

const MAX_DEPTH: usize = 8;

#[repr(C)]
#[derive(Clone, Copy)]
struct Call {
    /// The stack pointer that its return will have. Tail calls share it.
    sp: u64,
    /// Nonzero if the call around it will report it, or already has.
    is_link: u64,
    capture: Capture,
}

/// What a nested call gave, kept until the call around it returns.
#[repr(C)]
struct Outcome {
    state: u64,
    outer: Capture,
    inner: Capture,
}

impl Outcome {
    const NONE: u64 = 0;
    const SUCCEEDED: u64 = 1;
    const FAILED: u64 = 2;
}

#[repr(C)]
pub struct Calls {
    depth: u64,
    open: [Call; MAX_DEPTH],
    nested: Outcome,
    arguments: Arguments,
    latest: Capture,
}

impl Calls {
    #[inline(always)]
    fn innermost(&self) -> Option<&Call> {
        // Read afresh each time, so that the verifier does not follow each depth separately.
        // SAFETY: it is a reference.
        let depth = unsafe { core::ptr::read_volatile(&self.depth) };
        (depth != 0).then(|| &self.open[masked::<{ MAX_DEPTH - 1 }>(depth - 1)])
    }

    /// Forgets calls that were left without returning, by `longjmp` for one.
    #[inline(always)]
    fn forget_below(&mut self, sp: u64) {
        repeat_while!(modern: MAX_DEPTH, legacy: [x x x x x x x x], {
            let abandoned = self.innermost().is_some_and(|call| call.sp < sp);
            if abandoned {
                self.depth -= 1;
            }
            abandoned
        });
    }
}

#[inline(always)]
fn capture(hit: Hit, id: u32, site: &Site, calls: &mut Calls) {
    hit.save_arguments(&mut calls.arguments);
    calls.latest.site = id;
    calls.latest.unreadable = 0;
    macro_rules! read {
        ($($n:literal)*) => {$(
            let operand = &site.operands[$n];
            if operand.source == Operand::UNUSED.source {
                calls.latest.values[$n] = 0;
            } else {
                let mut value = hit.argument(&calls.arguments, operand.argument.into());
                if operand.source == Operand::INDIRECT {
                    value = value.and_then(memory::user_word);
                }
                if operand.source != Operand::ARGUMENT {
                    value = value.and_then(|base| memory::user_word(base.wrapping_add(operand.offset.into())));
                }
                match value {
                    Some(value) => calls.latest.values[$n] = value,
                    None => {
                        calls.latest.values[$n] = 0;
                        calls.latest.unreadable |= 1 << $n;
                    }
                }
            }
        )*};
    }
    read!(0 1 2 3 4 5);
}

#[inline(always)]
fn stamp(event: &mut EventRecord, status: u32, flags: u32) {
    // SAFETY: the helper has no arguments.
    let time = unsafe { bpf_ktime_get_ns() };
    event.header = Header { kind: Header::EVENT, host_tid: bpf_get_current_pid_tgid() as u32, time };
    event.status = status;
    event.flags = flags;
}

/// Reports a nested success that turned out not to be the outer call's result: a buffer that the runtime took for
/// itself on the way. Its stack is gone by now.
#[inline(always)]
fn report_side_effect(hit: Hit, thread: &mut Thread) {
    if thread.calls.nested.state == Outcome::SUCCEEDED {
        stamp(&mut thread.event, 0, 0);
        thread.event.outer = thread.calls.nested.outer;
        thread.event.inner = thread.calls.nested.inner;
        output::send_event(hit, &thread.event);
    }
    thread.calls.nested.state = Outcome::NONE;
}

#[inline(always)]
pub fn enter(hit: Hit, id: u32) -> Option<()> {
    let (pid, tid) = tasks::ids(&maps::settings()?.kernel);
    let process = tasks::followed(pid)?;
    if id & FOR_EVERY_USER != 0 && process.has_own_probes != 0 {
        return None;
    }
    let id = id & !FOR_EVERY_USER;
    let site = SITES.get(id)?;
    let Some(thread) = maps::thread_or_new() else {
        log!(hit, "no room for the state of thread {}", tid);
        output::count_lost(pid);
        return None;
    };
    thread.process = process;
    (thread.event.pid, thread.event.tid) = (pid, tid);
    capture(hit, id, site, &mut thread.calls);

    if site.timing != Site::AT_HIT {
        let is_link = open_call(hit, site, &mut thread.calls)?;
        if is_link || site.timing == Site::AT_RETURN {
            return None;
        }
        // What is being given back may be what a nested call has just taken.
        report_side_effect(hit, thread);
    }
    stamp(&mut thread.event, 0, site.event_flags);
    thread.event.outer = thread.calls.latest;
    thread.event.inner = thread.calls.latest;
    output::deliver(hit, thread, site.wants_stack != 0);
    Some(())
}

/// Pushes the call just captured, and says whether it only continues the call around it.
#[inline(always)]
fn open_call(hit: Hit, site: &Site, calls: &mut Calls) -> Option<bool> {
    let sp = hit.sp_after_return();
    calls.forget_below(sp);
    if calls.innermost().is_some_and(|call| call.sp == sp && call.capture.site == calls.latest.site) {
        calls.depth -= 1;
    }
    let is_link = calls.innermost().is_some_and(|around| {
        SITES.get(around.capture.site).is_some_and(|outer| outer.family == site.family)
            && (site.timing == Site::AT_RETURN || around.capture.values[0] == calls.latest.values[0])
    });
    if calls.depth >= MAX_DEPTH as u64 {
        log!(hit, "calls nest too deeply at site {}", calls.latest.site);
        return None;
    }
    let call = &mut calls.open[masked::<{ MAX_DEPTH - 1 }>(calls.depth)];
    call.sp = sp;
    call.is_link = is_link.into();
    call.capture = calls.latest;
    calls.depth += 1;
    Some(is_link)
}

/// Old kernels run this once for every process that the function is probed in, so a return that matches no open
/// call must do nothing.
#[inline(always)]
pub fn leave(hit: Hit) -> Option<()> {
    let thread = maps::thread()?;
    thread.calls.forget_below(hit.sp());
    let call = thread.calls.innermost().filter(|call| call.sp == hit.sp())?;
    let is_link = call.is_link != 0;
    thread.calls.latest = call.capture;
    thread.calls.depth -= 1;
    let site = SITES.get(thread.calls.latest.site)?;
    let status = hit.result();

    if site.timing == Site::AT_ENTRY {
        if status == 0 || is_link {
            return None;
        }
        thread.event.inner = thread.calls.latest;
    } else {
        settle(hit, site, status, thread);
        if is_link {
            let nested = &mut thread.calls.nested;
            nested.state = if status == 0 { Outcome::SUCCEEDED } else { Outcome::FAILED };
            nested.outer = thread.calls.latest;
            nested.inner = thread.event.inner;
            return None;
        }
    }
    tasks::followed(thread.event.pid)?;
    stamp(&mut thread.event, status, site.event_flags | EventRecord::RETURNED);
    thread.event.outer = thread.calls.latest;
    // No return probe is pending now, so no trampoline's address is in the stack.
    output::deliver(hit, thread, site.wants_stack != 0);
    Some(())
}

/// Reads the result of the call that is returning, and leaves the innermost call behind it in `event.inner`.
#[inline(always)]
fn settle(hit: Hit, site: &Site, status: u32, thread: &mut Thread) {
    let latest = &mut thread.calls.latest;
    macro_rules! read_out {
        ($($n:literal)*) => {$(
            if site.out_pointers > $n && status == 0 {
                match memory::user_word(latest.values[$n]) {
                    Some(value) => latest.values[$n] = value,
                    None => latest.unreadable |= 1 << $n,
                }
            }
        )*};
    }
    read_out!(0 1);
    let nested = &mut thread.calls.nested;
    let continues = match nested.state {
        Outcome::SUCCEEDED => status == 0 && nested.outer.values[0] == latest.values[0],
        Outcome::FAILED => status != 0,
        _ => false,
    };
    if continues {
        nested.state = Outcome::NONE;
        thread.event.inner = nested.inner;
    } else {
        report_side_effect(hit, thread);
        thread.event.inner = thread.calls.latest;
    }
}
