//! The start-up self-test. The tracer probes a function of its own, checks that arguments and user memory can be read, and finds
//! the few kernel fields that it needs by looking in two of its threads' `task_struct`s for values that it knows.

use std::{fs::File, hint::black_box, process, thread};

use anyhow::{Context as _, Result, anyhow, ensure};
use bytemuck::Zeroable as _;
use memscope_common::{JOIN_STATE_AFTER_TID, KernelLayout, PEEK_BYTES, Peek};
use procfs::process::Process;

use super::{Control, Programs};

/// The fields wanted are all well before the processor state that ends a `task_struct`.
const TASK_BYTES: usize = 12 << 10;
const PID_BYTES: usize = 1024;
const UPID_BYTES: usize = 16;
const MAX_NAMESPACE_LEVEL: usize = 32;
/// In glibc's `struct pthread`, after the architecture's header and a list link.
const TID_IN_DESCRIPTOR: u32 = if cfg!(target_arch = "x86_64") { 0x2d0 } else { 0xd0 };

/// Enough that some are passed on the stack, on both architectures.
const ARGUMENTS: [u64; 10] = [101, 102, 103, 104, 105, 106, 107, 108, 109, 110];

type ProbePoint = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64);

/// The function that self-tests probe.
#[inline(never)]
extern "C" fn probe_point(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, g: u64, h: u64, i: u64, j: u64) {
    black_box([a, b, c, d, e, f, g, h, i, j]);
}

pub(super) fn hit_probe_point() {
    let [a, b, c, d, e, f, g, h, i, j] = ARGUMENTS;
    black_box(probe_point as ProbePoint)(a, b, c, d, e, f, g, h, i, j);
}

/// The tracer's own executable, and where [`probe_point`] is in it.
pub(super) fn own_probe_point() -> Result<(File, u64)> {
    let address = probe_point as ProbePoint as usize as u64;
    let maps = Process::myself()?.maps()?;
    let map =
        maps.iter().find(|map| (map.address.0..map.address.1).contains(&address)).context("own code is not mapped")?;
    Ok((File::open("/proc/self/exe")?, address - map.address.0 + map.offset))
}

fn peek(control: &mut Control, address: u64, is_user: bool) -> Result<Peek> {
    let answer = control.peek(Peek { address, is_user: is_user.into(), ..Peek::zeroed() }, hit_probe_point)?;
    ensure!(answer.task != 0, "a test probe did not fire");
    Ok(answer)
}

/// As much of `length` bytes as can be read.
fn read(control: &mut Control, address: u64, length: usize, is_user: bool) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < length {
        let answer = peek(control, address.wrapping_add(bytes.len() as u64), is_user)?;
        if answer.readable == 0 {
            break;
        }
        bytes.extend(answer.bytes);
    }
    Ok(bytes)
}

fn word(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes)
}

fn is_kernel_pointer(value: u64) -> bool {
    value >> 56 >= 0xf0 && value.is_multiple_of(8)
}

/// One of the tracer's threads.
struct Sample {
    task: u64,
    task_bytes: Vec<u8>,
    host_tid: u32,
    tid: u32,
    descriptor: u64,
}

impl Sample {
    fn of_this_thread(control: &mut Control) -> Result<Self> {
        let Peek { task, host_ids, .. } = peek(control, 0, false)?;
        let task_bytes = read(control, task, TASK_BYTES, false)?;
        ensure!(!task_bytes.is_empty(), "kernel memory cannot be read; is the kernel locked down?");
        let tid = rustix::thread::gettid().as_raw_nonzero().get() as u32;
        // SAFETY: it has no preconditions.
        let descriptor = unsafe { libc::pthread_self() } as u64;
        Ok(Self { task, task_bytes, host_tid: host_ids as u32, tid, descriptor })
    }

    /// If the field at `offset` points to this thread's `struct pid`: its level, the offset of that level's
    /// `struct upid`, and the namespace there.
    fn as_thread_pid(&self, control: &mut Control, offset: usize) -> Option<(u32, u32, u64)> {
        let pointer = word(&self.task_bytes, offset).filter(|&value| is_kernel_pointer(value))?;
        let level = (word(&read(control, pointer, 8, false).ok()?, 0)? >> 32) as usize;
        if level > MAX_NAMESPACE_LEVEL {
            return None;
        }
        let pid = read(control, pointer, PID_BYTES, false).ok()?;
        let upid = |at: usize, number: u32| {
            word(&pid, at).filter(|&value| value as u32 == number)?;
            word(&pid, at + 8).filter(|&namespace| is_kernel_pointer(namespace))
        };
        (8..PID_BYTES / 2).step_by(8).find_map(|first| {
            upid(first, self.host_tid)?;
            let own = first + level * UPID_BYTES;
            Some((level as u32, own as u32, upid(own, self.tid)?))
        })
    }

    /// Whether the field at `offset` points to where glibc has the kernel signal this thread's exit.
    fn is_clear_child_tid(&self, offset: usize) -> bool {
        let tid_address = self.descriptor + u64::from(TID_IN_DESCRIPTOR);
        word(&self.task_bytes, offset)
            .is_some_and(|pointer| [tid_address, tid_address + JOIN_STATE_AFTER_TID].contains(&pointer))
    }
}

/// Call this on the main thread.
pub(super) fn measure(programs: &Programs, control: &mut Control) -> Result<KernelLayout> {
    let (executable, offset) = own_probe_point()?;
    let links = programs.attach_peek(&executable, offset, false, process::id())?;
    let layout = check_user_reads(control).and_then(|()| {
        let main = Sample::of_this_thread(control)?;
        // A second thread also shows up kernels whose batched uprobes fire in the main thread only.
        let compare = || compare(&main, &Sample::of_this_thread(control)?, control);
        thread::scope(|scope| scope.spawn(compare).join()).map_err(|_| anyhow!("the self-test failed"))?
    });
    links.remove_later();
    layout
}

fn check_user_reads(control: &mut Control) -> Result<()> {
    let pattern: Vec<u8> = (0..PEEK_BYTES).map(|index| !(index as u8)).collect();
    ensure!(
        read(control, black_box(pattern.as_ptr()) as u64, PEEK_BYTES, true)? == pattern,
        "user memory cannot be read"
    );
    for (argument, expected) in (0..).zip(ARGUMENTS) {
        let answer = control.peek(Peek { argument, ..Peek::zeroed() }, hit_probe_point)?;
        ensure!(answer.argument == expected, "argument {argument} of a function cannot be read");
    }
    Ok(())
}

fn compare(main: &Sample, other: &Sample, control: &mut Control) -> Result<KernelLayout> {
    let mut find = |name: &str, matches: &mut dyn FnMut(&mut Control, usize) -> bool| {
        let found = (0..TASK_BYTES).step_by(8).find(|&offset| matches(control, offset));
        found.map(|offset| offset as u32).with_context(|| format!("cannot find task_struct.{name}"))
    };
    let group_leader = find("group_leader", &mut |_, offset| {
        [main, other].iter().all(|sample| word(&sample.task_bytes, offset) == Some(main.task))
    })?;
    let mut pid = None;
    let thread_pid = find("thread_pid", &mut |control, offset| {
        pid = other.as_thread_pid(control, offset);
        pid.is_some() && pid == main.as_thread_pid(control, offset)
    })?;
    let clear_child_tid =
        find("clear_child_tid", &mut |_, offset| main.is_clear_child_tid(offset) && other.is_clear_child_tid(offset))?;
    let ((namespace_level, upid, namespace), tid_in_descriptor) = (pid.unwrap_or_default(), TID_IN_DESCRIPTOR);
    Ok(KernelLayout { namespace, namespace_level, upid, thread_pid, group_leader, clear_child_tid, tid_in_descriptor })
}
