//! The probed thread's registers, and the C calling convention of each architecture.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use memscope_common::Registers;

use crate::memory;

/// Positions in `struct pt_regs`, in words.
#[cfg(bpf_target_arch = "x86_64")]
mod abi {
    pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 11, 9, 8];
    pub const RESULT: usize = 10;
    pub const FP: usize = 4;
    pub const PC: usize = 16;
    pub const SP: usize = 19;
    pub const LR: Option<usize> = None;
    pub const RETURN_ADDRESS_BYTES: u64 = 8;
}

#[cfg(bpf_target_arch = "aarch64")]
mod abi {
    pub const ARGUMENTS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    pub const RESULT: usize = 0;
    pub const FP: usize = 29;
    pub const PC: usize = 32;
    pub const SP: usize = 31;
    pub const LR: Option<usize> = Some(30);
    pub const RETURN_ADDRESS_BYTES: u64 = 0;
}

/// How many arguments are passed in registers.
const IN_REGISTERS: usize = abi::ARGUMENTS.len();

/// The argument registers, kept in a map: old verifiers allow a variable index there and nowhere else.
pub type Arguments = [u64; 8];

/// One hit of a probe.
#[derive(Clone, Copy)]
pub struct Hit(*mut c_void);

impl Hit {
    #[inline(always)]
    pub fn new(context: &impl EbpfContext) -> Self {
        Self(context.as_ptr())
    }

    #[inline(always)]
    pub fn context(self) -> *mut c_void {
        self.0
    }

    #[inline(always)]
    fn word(self, index: usize) -> u64 {
        // SAFETY: a uprobe's context is a `struct pt_regs`, and every index comes from `abi`.
        unsafe { self.0.cast::<u64>().add(index).read_volatile() }
    }

    /// At a function's entry: the stack pointer that its return will have.
    #[inline(always)]
    pub fn sp_after_return(self) -> u64 {
        self.sp().wrapping_add(abi::RETURN_ADDRESS_BYTES)
    }

    #[inline(always)]
    pub fn sp(self) -> u64 {
        self.word(abi::SP)
    }

    /// The C `int` that a function returned.
    #[inline(always)]
    pub fn result(self) -> u32 {
        self.word(abi::RESULT) as u32
    }

    #[inline(always)]
    pub fn registers(self) -> Registers {
        let lr = abi::LR.map_or(0, |index| self.word(index));
        Registers { pc: self.word(abi::PC), sp: self.sp(), fp: self.word(abi::FP), lr }
    }

    #[inline(always)]
    pub fn save_arguments(self, arguments: &mut Arguments) {
        macro_rules! save {
            ($($n:literal)*) => {$(
                if let Some(&index) = abi::ARGUMENTS.get($n) {
                    arguments[$n] = self.word(index);
                }
            )*};
        }
        save!(0 1 2 3 4 5 6 7);
    }

    /// Argument `index` of the function that is being entered.
    #[inline(always)]
    pub fn argument(self, saved: &Arguments, index: u64) -> Option<u64> {
        match index.checked_sub(IN_REGISTERS as u64) {
            None => Some(saved[crate::portable::masked::<7>(index)]),
            Some(slot) => memory::user_word(self.sp_after_return().wrapping_add(slot * 8)),
        }
    }
}

impl EbpfContext for Hit {
    #[inline(always)]
    fn as_ptr(&self) -> *mut c_void {
        self.0
    }
}
