//! What probes cannot see: the blocks that were there before them, and what the tensors in those blocks are. Both are
//! read from the process on other threads, while the collector goes on emptying the kernel's buffer.

mod census;
mod gate;
mod walks;

use std::{path::PathBuf, time::Duration};

pub use self::gate::{Batch, Gate};
use self::{census::Censuses, walks::Walks};
use super::tracker::Tracker;

pub struct Surveyor {
    censuses: Censuses,
    walks: Walks,
}

impl Surveyor {
    /// Call it once the targets' events are flowing, which they began to do after `attached`.
    pub fn start(tracker: &mut Tracker, attached: u64, walk_limit: Duration, driver_proc: PathBuf) -> Self {
        Self { censuses: Censuses::start(tracker, attached, driver_proc), walks: Walks::new(walk_limit) }
    }

    /// All events up to `settled` are in the journal.
    pub fn tick(&mut self, tracker: &mut Tracker, settled: u64) {
        for process_id in self.censuses.tick(tracker, settled) {
            self.walks.walk_soon(process_id);
        }
        self.tick_walks(tracker);
    }

    fn tick_walks(&mut self, tracker: &mut Tracker) {
        if self.censuses.is_done() {
            self.walks.tick(tracker);
        }
    }

    /// Whether the journal must keep its events, since rows may yet have to go before them.
    pub fn needs_events(&self) -> bool {
        !self.censuses.is_done()
    }

    /// Asks for one last walk of each process.
    pub fn wind_up(&mut self, tracker: &mut Tracker) {
        self.walks.wind_up();
        self.tick_walks(tracker);
    }

    pub fn is_walking(&self) -> bool {
        !self.walks.is_idle()
    }

    pub fn has_written_census(&self) -> bool {
        self.censuses.has_written
    }
}
