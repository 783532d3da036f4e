//! The kernel side: capture arguments, copy stacks, send records.
//!
//! Rules that the objects' tests enforce:
//! - Everything is inlined, since arm64 before Linux 6.0 cannot mix tail calls with subprograms.
//! - Every probe that a target hits contains a tail call. That keeps Linux 6.13 and later from giving it a
//!   per-CPU stack, which preemption would corrupt. For the same reason scratch space is per thread.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no other atomic add")]

#[macro_use]
mod portable;

mod calls;
mod code;
mod maps;
mod memory;
mod native;
mod output;
mod python;
mod registers;
mod tasks;

use aya_ebpf::{
    macros::{raw_tracepoint, uprobe, uretprobe},
    programs::{ProbeContext, RawTracePointContext, RetProbeContext},
};
use memscope_common::SITE_ID_PLACEHOLDER;

use crate::registers::Hit;

/// A site was hit; the kernel says which.
#[cfg(not(feature = "legacy"))]
#[uprobe]
fn enter(ctx: ProbeContext) {
    let hit = Hit::new(&ctx);
    // SAFETY: the helper takes the program's own context.
    let site = unsafe { aya_ebpf::helpers::generated::bpf_get_attach_cookie(hit.context()) };
    calls::enter(hit, site as u32);
}

/// A site was hit; the loader wrote its id into this copy of the program.
#[uprobe]
fn enter_numbered(ctx: ProbeContext) {
    calls::enter(Hit::new(&ctx), portable::patchable::<SITE_ID_PLACEHOLDER>());
}

#[uretprobe]
fn leave(ctx: RetProbeContext) {
    calls::leave(Hit::new(&ctx));
}

#[uprobe]
fn copy_native(ctx: ProbeContext) {
    native::copy(Hit::new(&ctx));
}

#[uprobe]
fn walk_python(ctx: ProbeContext) {
    python::walk(Hit::new(&ctx));
}

/// Attached to the tracer itself, at start-up only.
#[uprobe]
fn peek(ctx: ProbeContext) {
    tasks::peek(Hit::new(&ctx));
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn task_forked(ctx: RawTracePointContext) {
    tasks::forked(ctx.arg(1));
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn task_exited(_: RawTracePointContext) {
    tasks::exited();
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that could panic never loads.
    loop {}
}
