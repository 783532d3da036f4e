//! Copying the native stack, to be unwound in user space.

use memscope_common::{EventRecord, Header, STACK_PAGE_BYTES, StackPage};

use crate::{
    maps::{self, Thread},
    memory::{self, kernel_field},
    output, python,
    registers::Hit,
    tasks,
};

const PAGE: u64 = STACK_PAGE_BYTES as u64;

/// A supposed end that is further above the stack pointer than this belongs to another stack.
const LARGEST_STACK: u64 = 64 << 20;

#[inline(always)]
pub fn copy(hit: Hit) -> Option<()> {
    let thread = maps::thread()?;
    let settings = maps::settings()?;
    let in_descriptor = kernel_field(tasks::current(), settings.kernel.clear_child_tid);

    if settings.native_pages != 0 && thread.event.flags & EventRecord::NATIVE_SHED == 0 {
        thread.event.registers = hit.registers();
        thread.event.flags |= EventRecord::NATIVE_COPIED;
        plan(thread, in_descriptor, settings.native_pages.into());
        repeat_while!(
            modern: 32,
            legacy: [x x x x x x x x x x x x x x x x],
            copy_page(hit, thread)
        );
    }
    if settings.python_frames != 0 && thread.process.python.minor != 0 {
        python::find_current_frame(thread, in_descriptor, settings.kernel.tid_in_descriptor.into());
    }
    output::finish_stack(hit, thread, settings.python_frames);
    Some(())
}

/// The part of the stack that is still to be copied.
#[repr(C)]
pub struct Remaining {
    start: u64,
    end: u64,
    end_is_known: u64,
}

/// glibc puts a thread's descriptor at the top of its stack; the main thread's end comes from the tracer.
#[inline(always)]
fn plan(thread: &mut Thread, descriptor: u64, pages: u64) {
    let sp = thread.event.registers.sp;
    let is_main = thread.event.pid == thread.event.tid;
    let main_room = if is_main { thread.process.main_stack_end.wrapping_sub(sp) } else { u64::MAX };
    let room = main_room.min(descriptor.wrapping_sub(sp));
    let end = sp.wrapping_add(room.min(pages * PAGE));
    thread.native = Remaining { start: sp, end, end_is_known: (room < LARGEST_STACK).into() };
}

#[inline(always)]
fn copy_page(hit: Hit, thread: &mut Thread) -> bool {
    let Thread { event, native, outbox, .. } = thread;
    // SAFETY: it is a reference. Reading afresh keeps the verifier from tracking the value round the loop.
    let address = unsafe { core::ptr::read_volatile(&native.start) };
    if address >= native.end {
        return false;
    }
    native.start = (address | (PAGE - 1)).wrapping_add(1).min(native.end);
    let sent = outbox.send(hit, |page: &mut StackPage| {
        page.header = output::piece_of(event, Header::STACK_PAGE);
        page.address = address;
        let length = native.start.wrapping_sub(address);
        page.length = memory::user_prefix::<_, { STACK_PAGE_BYTES - 1 }>(&mut page.bytes, length, address);
        page.length != 0
    });
    // Inside a stack, a page that cannot be read was never touched, and the frames go on above it.
    sent || native.end_is_known != 0
}
