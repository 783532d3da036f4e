//! Walking the calling thread's CPython frames, whether or not it holds the GIL.

use memscope_common::{EventRecord, Header, JOIN_STATE_AFTER_TID, PythonFrame, PythonFrames, PythonLayout};

use crate::{
    code,
    maps::{self, Thread},
    memory::{self, user_word},
    output,
    portable::masked,
    registers::Hit,
};

/// In glibc's thread descriptor, the first values of `pthread_getspecific` lie this far after the tid, as pairs
/// of a sequence number and a value. A pointer to their start follows them.
const SPECIFIC_AFTER_TID: u64 = 0x40;
const SPECIFIC_KEYS: usize = 32;

#[repr(C)]
pub struct Walk {
    pub next_frame: u64,
    pub walked: u64,
    key: u64,
    specific: [u64; 2 * SPECIFIC_KEYS + 1],
    frame: Object<128>,
    pub code: code::Scratch,
    frames: PythonFrames,
}

/// The start of an object in the target, copied so that fields can be picked by an offset known only at run time.
#[repr(C, align(8))]
pub struct Object<const N: usize>(pub [u8; N]);

impl<const N: usize> Object<N> {
    #[inline(always)]
    pub fn words(&self) -> &[u64] {
        // SAFETY: the bytes are aligned, and any eight of them are a word.
        unsafe { core::slice::from_raw_parts(self.0.as_ptr().cast(), N / 8) }
    }

    /// The aligned word that holds the byte at `offset`. `MASK` is `N - 8`.
    #[inline(always)]
    pub fn word<const MASK: usize>(&self, offset: u8) -> u64 {
        const { assert!(N.is_power_of_two() && MASK == N - 8) };
        // SAFETY: the mask keeps the word inside the array, and aligned.
        unsafe { self.0.as_ptr().add(masked::<MASK>(offset.into())).cast::<u64>().read() }
    }
}

impl Walk {
    #[inline(always)]
    pub fn restart(&mut self) {
        self.next_frame = 0;
        self.walked = 0;
    }
}

/// CPython keeps each thread's state under a pthread key. Which key varies, so take the value that names this
/// thread as its own. No address in the interpreter is needed, and so this works from a process's first instant.
#[inline(always)]
pub fn find_current_frame(thread: &mut Thread, clear_child_tid: u64, tid_in_descriptor: u64) {
    let (walk, layout) = (&mut thread.walk, &thread.process.python);
    let mut read_specific = |tid_address: u64| {
        let start = tid_address.wrapping_add(SPECIFIC_AFTER_TID);
        (memory::user_into(&mut walk.specific, start) && walk.specific[2 * SPECIFIC_KEYS] == start)
            .then_some(tid_address)
    };
    let found =
        read_specific(clear_child_tid).or_else(|| read_specific(clear_child_tid.wrapping_sub(JOIN_STATE_AFTER_TID)));
    let Some(descriptor) = found.map(|tid_address| tid_address.wrapping_sub(tid_in_descriptor)) else {
        thread.event.flags |= EventRecord::PYTHON_CUT;
        return;
    };
    walk.key = 0;
    repeat_while!(
        modern: SPECIFIC_KEYS,
        legacy: [x x x x x x x x x x x x x x x x x x x x x x x x x x x x x x x x],
        !try_next_key(walk, layout, descriptor)
    );
    if walk.next_frame != 0 {
        let mut frame = user_word(walk.next_frame.wrapping_add(layout.thread_frame.into()));
        if layout.cframe_frame != PythonLayout::NONE {
            frame = frame.and_then(|cframe| user_word(cframe.wrapping_add(layout.cframe_frame.into())));
        }
        walk.next_frame = frame.unwrap_or(0);
        if frame.is_none() {
            thread.event.flags |= EventRecord::PYTHON_CUT;
        }
    }
}

/// Leaves the thread state in `next_frame` if the next key holds it.
#[inline(always)]
fn try_next_key(walk: &mut Walk, layout: &PythonLayout, descriptor: u64) -> bool {
    let state = walk.specific[masked::<{ SPECIFIC_KEYS - 1 }>(walk.key) * 2 + 1];
    walk.key += 1;
    let found = state != 0 && user_word(state.wrapping_add(layout.thread_id.into())) == Some(descriptor);
    if found {
        walk.next_frame = state;
    }
    found
}

/// Sends one record of frames, then calls itself for the next, as often as the kernel allows.
#[inline(always)]
pub fn walk(hit: Hit) -> Option<()> {
    let thread = maps::thread()?;
    let settings = maps::settings()?;
    thread.walk.frames.header = output::piece_of(&thread.event, Header::PYTHON_FRAMES);
    thread.walk.frames.minor = thread.process.python.minor.into();
    thread.walk.frames.count = 0;
    thread.walk.code.salt = settings.code_salt;
    repeat_while!(modern: memscope_common::FRAMES_PER_RECORD, legacy: [x x x x x x x x], step(hit, thread));
    thread.walk.walked += u64::from(thread.walk.frames.count);
    if !output::send_copy(hit, &thread.walk.frames) {
        thread.event.flags |= EventRecord::PYTHON_CUT;
        thread.walk.next_frame = 0;
    }
    output::finish_stack(hit, thread, settings.python_frames);
    Some(())
}

#[inline(always)]
fn step(hit: Hit, thread: &mut Thread) -> bool {
    const WORD: usize = 128 - 8;
    let layout = &thread.process.python;
    let walk = &mut thread.walk;
    if memory::user_prefix::<_, 127>(&mut walk.frame.0, layout.frame_bytes.into(), walk.next_frame) == 0 {
        thread.event.flags |= EventRecord::PYTHON_CUT;
        walk.next_frame = 0;
        return false;
    }
    // From 3.14 the low bits are tags.
    let code = walk.frame.word::<WORD>(layout.frame_code) & !7;
    let is_shim = walk.frame.0[masked::<127>(layout.frame_marker.into())] >= layout.shim_marker;
    let fingerprint = if is_shim { 0 } else { code::identify(hit, thread, code) };

    let layout = &thread.process.python;
    let walk = &mut thread.walk;
    let base = if layout.minor >= 11 { code } else { 0 };
    let instruction = walk.frame.word::<WORD>(layout.frame_instruction).wrapping_sub(base) as u32;
    let marker = walk.frame.0[masked::<127>(layout.frame_marker.into())].into();
    let Some(slot) = walk.frames.frames.get_mut(masked::<31>(walk.frames.count.into())) else { return false };
    *slot = PythonFrame { code: fingerprint, instruction, marker };
    walk.frames.count += 1;
    walk.next_frame = walk.frame.word::<WORD>(layout.frame_previous);
    walk.next_frame != 0
}
