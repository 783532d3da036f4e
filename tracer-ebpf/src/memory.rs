//! Reading user and kernel memory. A read that fails leaves zeroes.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated as helpers;

use crate::portable::masked;

/// # Safety
/// `to` must have room for `length` bytes.
#[cfg(not(feature = "legacy"))]
#[inline(always)]
unsafe fn read_user(to: *mut u8, length: usize, address: u64) -> bool {
    // SAFETY: the caller vouches for `to`, and the helper checks `address`.
    unsafe { helpers::bpf_probe_read_user(to.cast(), length as u32, address as *const _) == 0 }
}

/// # Safety
/// `to` must have room for `length` bytes.
#[cfg(feature = "legacy")]
#[inline(always)]
unsafe fn read_user(to: *mut u8, length: usize, address: u64) -> bool {
    let result: i64;
    // SAFETY: helper 4 is `bpf_probe_read`, with the contract above; the registers that it clobbers are listed.
    unsafe {
        core::arch::asm!(
            "r4 = {mark}",
            "call 4",
            mark = const memscope_common::USER_READ_MARK,
            lateout("r0") result,
            inout("r1") to => _,
            inout("r2") length => _,
            inout("r3") address => _,
            out("r4") _,
            out("r5") _,
            options(nostack),
        );
    }
    // The helper returns an `int` on old kernels.
    result as i32 == 0
}

/// Fills `to` from user memory.
#[inline(always)]
pub fn user_into<T: Copy, const N: usize>(to: &mut [T; N], address: u64) -> bool {
    // SAFETY: the length is that of `to`, and every `T` used here is an integer.
    unsafe { read_user(to.as_mut_ptr().cast(), size_of_val(to), address) }
}

/// Copies `length` bytes of user memory, or as many as fit, and says how many. `MASK` is `N - 1`.
#[inline(always)]
pub fn user_prefix<const N: usize, const MASK: usize>(to: &mut [u8; N], length: u64, address: u64) -> u64 {
    const { assert!(N.is_power_of_two() && MASK == N - 1) };
    let length = masked::<MASK>(length.wrapping_sub(1).min(MASK as u64)) + 1;
    // SAFETY: `length` is at most `N`.
    if unsafe { read_user(to.as_mut_ptr(), length, address) } { length as u64 } else { 0 }
}

#[inline(always)]
pub fn user_word(address: u64) -> Option<u64> {
    let mut word = MaybeUninit::<u64>::uninit();
    // SAFETY: `word` has eight bytes, and a read that succeeds has set them.
    unsafe { read_user(word.as_mut_ptr().cast(), 8, address).then(|| word.assume_init()) }
}

/// Fills `to` from kernel memory.
#[inline(always)]
pub fn kernel_into<T: Copy, const N: usize>(to: &mut [T; N], address: u64) -> bool {
    #[cfg(feature = "legacy")]
    use helpers::bpf_probe_read as read;
    #[cfg(not(feature = "legacy"))]
    use helpers::bpf_probe_read_kernel as read;
    // SAFETY: the length is that of `to`, every `T` used here is an integer, and the helper checks `address`.
    unsafe { read(to.as_mut_ptr().cast(), size_of_val(to) as u32, address as *const _) as i32 == 0 }
}

/// The kernel's word at `offset` in `object`, or 0.
#[inline(always)]
pub fn kernel_field(object: u64, offset: u32) -> u64 {
    let mut word = [0u64];
    kernel_into(&mut word, object.wrapping_add(offset.into()));
    word[0]
}
