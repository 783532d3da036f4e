//! The kernel stamps records with the monotonic clock; traces have wall-clock times.

use rustix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Nanoseconds on the monotonic clock.
pub fn now() -> u64 {
    read(ClockId::Monotonic) as u64
}

/// The distance between the clocks is taken once, so times never run backwards if the wall clock is set.
#[derive(Clone, Copy)]
pub struct WallClock {
    offset: i64,
}

impl WallClock {
    pub fn new() -> Self {
        Self { offset: read(ClockId::Realtime) - read(ClockId::Monotonic) }
    }

    pub fn at(self, monotonic: u64) -> i64 {
        self.offset.wrapping_add_unsigned(monotonic)
    }
}
