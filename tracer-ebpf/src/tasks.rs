//! Who is calling, and whether they are followed.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated::bpf_get_current_task};
use memscope_common::{Followed, KernelLayout};

use crate::{
    maps::{self, FOLLOWED, PEEK, THREADS},
    memory::{self, kernel_field},
    registers::Hit,
};

#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: the helper has no arguments, and its result is only given to checked reads.
    unsafe { bpf_get_current_task() }
}

/// A task's id in the tracer's pid namespace, or 0 if it has none there.
#[inline(always)]
fn id_of(task: u64, kernel: &KernelLayout) -> u32 {
    let pid = kernel_field(task, kernel.thread_pid);
    let level = (kernel_field(pid, 0) >> 32) as u32;
    let mut upid = [0u64; 2];
    memory::kernel_into(&mut upid, pid.wrapping_add(kernel.upid.into()));
    if level >= kernel.namespace_level && upid[1] == kernel.namespace { upid[0] as u32 } else { 0 }
}

/// The caller's pid and tid in the tracer's pid namespace.
#[inline(always)]
pub fn ids(kernel: &KernelLayout) -> (u32, u32) {
    if kernel.namespace_level == 0 {
        let ids = bpf_get_current_pid_tgid();
        return ((ids >> 32) as u32, ids as u32);
    }
    let task = current();
    (id_of(kernel_field(task, kernel.group_leader), kernel), id_of(task, kernel))
}

#[inline(always)]
pub fn followed(pid: u32) -> Option<Followed> {
    // SAFETY: the entry is plain data, and preallocated entries stay readable after removal.
    FOLLOWED.get_ptr(pid).map(|process| unsafe { *process })
}

/// Follows the child of a followed process before it runs. Any other child may be reusing a followed pid.
#[inline(always)]
pub fn forked(child: u64) -> Option<()> {
    let settings = maps::settings()?;
    let kernel = &settings.kernel;
    if kernel_field(child, kernel.group_leader) != child {
        return None;
    }
    let pid = id_of(child, kernel);
    match followed(ids(kernel).0) {
        Some(parent) if settings.follow != 0 && pid != 0 => {
            FOLLOWED.insert(pid, Followed { has_own_probes: 0, ..parent }, 0).ok()
        }
        _ => FOLLOWED.remove(pid).ok(),
    }
}

#[inline(always)]
pub fn exited() {
    let _ = THREADS.remove(bpf_get_current_pid_tgid());
}

/// Answers the tracer's question about itself.
#[inline(always)]
pub fn peek(hit: Hit) -> Option<()> {
    // SAFETY: the tracer asks from one thread at a time, and waits for the answer.
    let peek = unsafe { &mut *PEEK.get_ptr_mut(0)? };
    peek.task = current();
    peek.host_ids = bpf_get_current_pid_tgid();
    hit.save_arguments(&mut peek.registers);
    peek.argument = hit.argument(&peek.registers, peek.argument).unwrap_or(0);
    if peek.is_user == 0 {
        peek.readable = memory::kernel_into(&mut peek.bytes, peek.address).into();
    } else {
        peek.readable = memory::user_into(&mut peek.bytes, peek.address).into();
        log!(hit, "self-test: reading user memory gave {}", peek.readable);
    }
    Some(())
}
