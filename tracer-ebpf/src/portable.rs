//! What lets one source pass both the old verifier and the new.

use core::arch::asm;

/// Runs `$body` up to `$count` times, while it gives `true`. Linux 4.19 allows no loops, so the legacy build
/// writes the body out once for each `x` instead.
macro_rules! repeat_while {
    (modern: $count:expr, legacy: [$($times:tt)*], $body:expr) => {
        #[cfg(not(feature = "legacy"))]
        for round in 0..$count {
            // Hidden from LLVM, which would otherwise unroll the loop.
            if crate::portable::opaque(round as u64) >= $count as u64 || !$body {
                break;
            }
        }
        #[cfg(feature = "legacy")]
        let _ = true $(&& { stringify!($times); $body })*;
    };
}

/// An aya-log message, shown by `--verbose`. It needs a ring buffer, so the legacy build has none.
macro_rules! log {
    ($hit:expr, $($message:tt)*) => {
        #[cfg(not(feature = "legacy"))]
        aya_log_ebpf::debug!(&$hit, $($message)*);
        let _ = $hit;
    };
}

/// `value`, with all that LLVM knew about it forgotten.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nomem, nostack)) };
    value
}

/// `value & MASK`, done just where it is needed: the verifier must see the bound, even if LLVM can prove it.
#[inline(always)]
pub fn masked<const MASK: usize>(value: u64) -> usize {
    opaque(value) as usize & MASK
}

/// A constant that stays one `mov` instruction, for the loader to find and replace.
#[inline(always)]
pub fn patchable<const PLACEHOLDER: i32>() -> u32 {
    let value: u64;
    // SAFETY: it only sets the output register.
    unsafe { asm!("{0} = {1}", out(reg) value, const PLACEHOLDER, options(nomem, nostack)) };
    value as u32
}
