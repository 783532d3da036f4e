//! Live bytes, grouped so finely that every finding is a sum of groups and costs nothing per event.

use foldhash::HashMap;
use memscope_ledger::{Layer, Text};

use super::{Context, Place};
use crate::adjust;

/// What a block counts as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    InUse,
    /// A pool block whose pages have been released.
    Asleep,
    /// A driver block that a pool divides up.
    Segment,
}

/// What the blocks of a cell have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub place: Place,
    pub layer: Layer,
    pub stack: u32,
    pub api: Option<Text>,
    pub module: Option<Text>,
    pub role: Role,
    /// They were found at the attach.
    pub is_existing: bool,
    /// The owner that the process's own objects show.
    pub named_owner: Option<Text>,
}

pub(crate) struct Cell {
    pub key: Key,
    pub bytes: u64,
    pub blocks: u64,
    /// How many blocks it has ever had.
    pub made: u64,
    /// When its first block was made.
    pub since: u64,
    /// What the rules say: see [`crate::Rules::owners`].
    owners: Option<[Text; 2]>,
    /// In how many backward passes or optimizer steps it gained blocks, and how many of those it outlived.
    phases: u64,
    outlived: u64,
    is_touched: bool,
    /// What it held at peak number `peak_seen`. It is noted just before the next change, so a peak costs nothing.
    at_peak: u64,
    peak_seen: u64,
}

impl Cell {
    pub fn owner(&self) -> &str {
        let is_kept = self.outlived > 0 && self.outlived >= self.phases / 2;
        let inferred = self.owners.as_ref().map(|owners| &owners[usize::from(is_kept)]);
        let unexplained = if self.key.is_existing { "before_attach" } else { "other" };
        self.key.named_owner.as_ref().or(inferred).map_or(unexplained, |owner| owner)
    }

    pub fn bytes_at_peak(&self, peaks: u64) -> u64 {
        if self.peak_seen == peaks { self.at_peak } else { self.bytes }
    }

    /// `peaks` is how many peaks its layer has had.
    pub fn count(&mut self, size: u64, is_added: bool, peaks: u64) {
        (self.at_peak, self.peak_seen) = (self.bytes_at_peak(peaks), peaks);
        adjust(&mut self.bytes, size, is_added);
        adjust(&mut self.blocks, 1, is_added);
        self.made += u64::from(is_added);
    }

    /// Corrects what it held at the latest peak. Call it straight after [`Cell::count`].
    pub fn amend_peak(&mut self, size: u64, is_added: bool) {
        adjust(&mut self.at_peak, size, is_added);
    }
}

#[derive(Default)]
pub(crate) struct Cells {
    pub all: Vec<Cell>,
    by_key: HashMap<Key, u32>,
    /// Those that have gained blocks in the phase that is under way.
    touched: Vec<u32>,
    has_begun_work: bool,
}

impl Cells {
    pub fn index_of(&mut self, key: Key, clock: u64, context: Context<'_>) -> u32 {
        *self.by_key.entry(key).or_insert_with_key(|key| {
            self.has_begun_work |= context.stacks[key.stack].phase.is_some_and(|phase| !phase.is_start_up());
            let satisfied = &context.stacks[key.stack].rules;
            let owners = context.options.rules.owners(
                satisfied,
                [key.api.as_deref(), key.module.as_deref()],
                !self.has_begun_work,
            );
            let (bytes, blocks, phases, outlived, is_touched, at_peak, peak_seen) = Default::default();
            let key = key.clone();
            self.all.push(Cell {
                key,
                bytes,
                blocks,
                made: 0,
                since: clock,
                owners,
                phases,
                outlived,
                is_touched,
                at_peak,
                peak_seen,
            });
            self.all.len() as u32 - 1
        })
    }

    pub fn touch(&mut self, index: u32) {
        if !std::mem::replace(&mut self.all[index as usize].is_touched, true) {
            self.touched.push(index);
        }
    }

    /// Learns which cells outlive their phase. If it `may_be_unfinished`, only cells with no history learn from it.
    pub fn end_phase(&mut self, may_be_unfinished: bool) {
        for index in self.touched.drain(..) {
            let cell = &mut self.all[index as usize];
            cell.is_touched = false;
            if !may_be_unfinished || cell.phases == 0 {
                cell.phases += 1;
                cell.outlived += u64::from(cell.blocks > 0);
            }
        }
    }
}
