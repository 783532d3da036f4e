//! What the tracer tells the kernel side.

use bytemuck::{Pod, Zeroable};

/// How many processes can be followed at once.
pub const MAX_PROCESSES: u32 = 16384;

/// How many threads that have hit a probe can be alive at once.
pub const MAX_THREADS: u32 = 8192;

/// How many code objects the kernel side remembers having described.
pub const MAX_DESCRIBED_CODE: u32 = 65536;

/// The slot of `copy_native` in the tail-call table.
pub const STAGE_NATIVE: u32 = 0;
/// The slot of `walk_python` in the tail-call table.
pub const STAGE_PYTHON: u32 = 1;

/// Put in `r4` just before each read of user memory in the legacy object, so that the loader can find those
/// calls and switch them to `bpf_probe_read_user` on kernels that have it.
pub const USER_READ_MARK: i32 = 0x7573_6572;

/// Where things are in this kernel's structures. Measured at start-up, so that no BTF is needed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct KernelLayout {
    /// The tracer's own `struct pid_namespace`.
    pub namespace: u64,
    /// Its depth: 0 is the host's.
    pub namespace_level: u32,
    /// The offset of that namespace's `struct upid` in `struct pid`.
    pub upid: u32,
    /// `task_struct.thread_pid`.
    pub thread_pid: u32,
    /// `task_struct.group_leader`.
    pub group_leader: u32,
    /// `task_struct.clear_child_tid`, which points into glibc's descriptor of the thread.
    pub clear_child_tid: u32,
    /// Where the thread's id is in that descriptor.
    pub tid_in_descriptor: u32,
}

/// `clear_child_tid` points to the thread's id, and from glibc 2.43 to its join state, which is this much further.
pub const JOIN_STATE_AFTER_TID: u64 = 0x358;

/// Settings for the whole recording.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Settings {
    /// See [`KernelLayout`].
    pub kernel: KernelLayout,
    /// The size of the buffer: of each CPU's, where there are several.
    pub buffer_bytes: u64,
    /// Mixed into code fingerprints. Changing it makes the kernel side describe every code object again.
    pub code_salt: u64,
    /// The most pages of native stack to copy.
    pub native_pages: u32,
    /// The most Python frames to walk.
    pub python_frames: u32,
    /// Nonzero if children of followed processes are followed.
    pub follow: u64,
}

/// Offsets in one CPython version's structures.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct PythonLayout {
    /// The version is 3.`minor`; 0 means that there is no interpreter to walk.
    pub minor: u8,
    /// `PyThreadState.thread_id`.
    pub thread_id: u8,
    /// The thread state's pointer to the current frame, or to the `_PyCFrame` that has it.
    pub thread_frame: u8,
    /// `_PyCFrame.current_frame`, or [`PythonLayout::NONE`].
    pub cframe_frame: u8,
    /// How much of a frame to read.
    pub frame_bytes: u8,
    /// The frame's caller.
    pub frame_previous: u8,
    /// The frame's code object.
    pub frame_code: u8,
    /// The frame's current instruction: an index, or a pointer into the code object from 3.11.
    pub frame_instruction: u8,
    /// The byte that says where a call of the C interpreter loop begins.
    pub frame_marker: u8,
    /// Frames whose marker is at least this belong to the interpreter and have no code worth reading.
    pub shim_marker: u8,
    /// `co_firstlineno`.
    pub code_first_line: u8,
    /// `co_filename`.
    pub code_file: u8,
    /// `co_name`.
    pub code_name: u8,
    /// `co_linetable`, or `co_lnotab` before 3.10.
    pub code_lines: u8,
    /// Where an ASCII string's characters begin.
    pub ascii_data: u8,
    /// Where any other string's characters begin.
    pub unicode_data: u8,
}

impl PythonLayout {
    /// This version has no such field.
    pub const NONE: u8 = u8::MAX;
    /// The length of a `str` or `bytes`, in every version.
    pub const LENGTH: usize = 16;
    /// The cached hash of a `str`.
    pub const STRING_HASH: usize = 24;
    /// The state bits of a `str`.
    pub const STRING_STATE: usize = 32;
    /// Where the content of a `bytes` begins.
    pub const BYTES_DATA: usize = 32;

    /// Where a string's characters begin, and the width of each, given its state bits.
    #[inline(always)]
    pub const fn string_shape(&self, state: u64) -> (u64, u64) {
        let is_ascii = state & 0x40 != 0;
        (if is_ascii { self.ascii_data } else { self.unicode_data } as u64, (state >> 2) & 7)
    }
}

/// A followed process. A child starts with a copy of its parent's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Followed {
    /// Where the main thread's stack ends, or 0.
    pub main_stack_end: u64,
    /// Nonzero if it has probes of its own, so that those for every user of a library must pass it by. A child
    /// does not inherit this.
    pub has_own_probes: u64,
    /// How to walk its Python frames.
    pub python: PythonLayout,
}

/// How many bytes of memory one [`Peek`] returns.
pub const PEEK_BYTES: usize = 256;

/// A question that the tracer asks about itself at start-up, and the answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Peek {
    /// Asked: the address to read.
    pub address: u64,
    /// Asked: nonzero if that is a user address.
    pub is_user: u64,
    /// Asked: which argument of the probed function to read. Answered: its value.
    pub argument: u64,
    /// Scratch space for that.
    pub registers: [u64; 8],
    /// Answered: the calling thread's `task_struct`.
    pub task: u64,
    /// Answered: its ids in the host's pid namespace, the process in the upper half.
    pub host_ids: u64,
    /// Answered: nonzero if `bytes` was read.
    pub readable: u64,
    /// Answered: the memory.
    pub bytes: [u8; PEEK_BYTES],
}
