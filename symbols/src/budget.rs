//! One limit on the tables that are kept for all files together, however many a target maps.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static REMAINING: AtomicUsize = AtomicUsize::new(2 << 30);

/// Bytes taken from the limit, until this is dropped.
#[derive(Default)]
pub(crate) struct Claim(usize);

impl Claim {
    /// Says whether there was room for `bytes` more.
    pub(crate) fn grow(&mut self, bytes: usize) -> bool {
        let has_room = REMAINING.fetch_update(Relaxed, Relaxed, |remaining| remaining.checked_sub(bytes)).is_ok();
        self.0 += if has_room { bytes } else { 0 };
        has_room
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        REMAINING.fetch_add(self.0, Relaxed);
    }
}
