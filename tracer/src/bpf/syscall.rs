//! The two `bpf` commands that aya 0.14 cannot make for us: loading a program for a batch of uprobes, or with
//! patched instructions, and attaching a batch.

use std::{
    ffi::CStr,
    io, mem,
    os::fd::{AsRawFd as _, BorrowedFd, FromRawFd as _, OwnedFd},
};

use aya::util::KernelVersion;
use aya_obj::generated::{
    BPF_F_UPROBE_MULTI_RETURN, bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_attr, bpf_cmd, bpf_insn,
    bpf_prog_type::BPF_PROG_TYPE_KPROBE,
};

fn blank() -> bpf_attr {
    // SAFETY: it is a union of integers, and the kernel wants unused fields to be zero.
    unsafe { mem::zeroed() }
}

/// # Safety
/// `command` must return a descriptor, and the pointers in `attributes` must be valid for it.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    loop {
        // SAFETY: the caller vouches for the pointers.
        let result =
            unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attributes, size_of::<bpf_attr>()) };
        if result >= 0 {
            // SAFETY: the descriptor is new.
            return Ok(unsafe { OwnedFd::from_raw_fd(result as i32) });
        }
        // The verifier gives up when a signal is pending.
        let error = io::Error::last_os_error();
        if !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) {
            return Err(error);
        }
    }
}

/// Loads a uprobe program. If `log` is not empty, the verifier explains itself there.
pub fn load_probe(
    name: &str,
    code: &[bpf_insn],
    license: &CStr,
    is_batched: bool,
    log: &mut [u8],
) -> io::Result<OwnedFd> {
    let mut attributes = blank();
    // SAFETY: every variant of the union is valid when zeroed.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    load.prog_type = BPF_PROG_TYPE_KPROBE as u32;
    load.expected_attach_type = if is_batched { BPF_TRACE_UPROBE_MULTI as u32 } else { 0 };
    (load.insns, load.insn_cnt) = (code.as_ptr() as u64, code.len() as u32);
    load.license = license.as_ptr() as u64;
    // Kernels before 5.0 insist on being told their own version.
    load.kern_version = KernelVersion::current().map_or(0, KernelVersion::code);
    for (to, byte) in load.prog_name.iter_mut().zip(name.bytes().take(15)) {
        *to = byte as _;
    }
    if !log.is_empty() {
        (load.log_level, load.log_buf, load.log_size) = (1, log.as_mut_ptr() as u64, log.len() as u32);
    }
    // SAFETY: `code`, `license` and `log` outlive the call, and their lengths are given.
    unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
}

/// Loads `return 0`, which needs all the permission that the real programs do.
pub fn load_trivial_probe() -> io::Result<OwnedFd> {
    const SET_R0: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let instruction = |code| bpf_insn { code, _bitfield_align_1: [], _bitfield_1: Default::default(), off: 0, imm: 0 };
    load_probe("", &[SET_R0, EXIT].map(instruction), c"GPL", false, &mut [])
}

/// Attaches `program` at each `(offset, cookie)` of a file, in one process or, with `pid` 0, in all.
pub fn attach_batch(
    program: BorrowedFd<'_>,
    path: &CStr,
    points: &[(u64, u64)],
    at_return: bool,
    pid: u32,
) -> io::Result<OwnedFd> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = points.iter().copied().unzip();
    let mut attributes = blank();
    // SAFETY: every variant of the union is valid when zeroed.
    let link = unsafe { &mut attributes.link_create };
    link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    link.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
    // SAFETY: as above.
    let batch = unsafe { &mut link.__bindgen_anon_3.uprobe_multi };
    batch.path = path.as_ptr() as u64;
    (batch.offsets, batch.cookies, batch.cnt) = (offsets.as_ptr() as u64, cookies.as_ptr() as u64, points.len() as u32);
    batch.flags = if at_return { BPF_F_UPROBE_MULTI_RETURN } else { 0 };
    batch.pid = pid;
    // SAFETY: `path`, `offsets` and `cookies` outlive the call, and the arrays have `cnt` elements.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}
