//! Which labels become rows. Each must be about a block that the ledger knows, so that a wrong layout or a reused
//! address cannot put a name on the wrong memory.

use std::{collections::BTreeMap, hash::BuildHasher as _};

use foldhash::{HashMap, fast::RandomState};
use memscope_allocators::pytorch::Label;
use memscope_ledger::{Event, Ledger};

/// The result of one walk.
pub struct Batch {
    pub process_id: u32,
    pub pid: u32,
    /// Its tensors were read between these times.
    pub since_ns: i64,
    pub ts_ns: i64,
    pub labels: Vec<Label>,
}

#[derive(Default)]
pub struct Gate {
    /// By process and address: a hash of the block's id and of what was last said about it.
    said: HashMap<u32, HashMap<u64, u64>>,
    hasher: RandomState,
}

impl Gate {
    /// `ledger` is as of the batch's end. A block gets all of its rows again if any has changed.
    pub fn admit(&mut self, Batch { process_id, pid, since_ns, ts_ns, labels }: Batch, ledger: &Ledger) -> Vec<Event> {
        let mut by_block = BTreeMap::<u64, Vec<Label>>::new();
        labels.into_iter().for_each(|label| by_block.entry(label.extent.block).or_default().push(label));
        let said = self.said.entry(process_id).or_default();
        said.retain(|&address, _| ledger.pool_block(process_id, address).is_some());
        let mut rows = Vec::new();
        for (address, mut labels) in by_block {
            let Some(block) = ledger.pool_block(process_id, address).filter(|block| block.ts_ns < since_ns) else {
                continue;
            };
            labels.retain(|label| {
                label.extent.offset.checked_add(label.extent.bytes).is_some_and(|end| Some(end) <= block.size)
            });
            let hash = self.hasher.hash_one((block.id, &labels));
            if said.insert(address, hash) != Some(hash) {
                rows.extend(labels.into_iter().map(|label| Event { ts_ns, process_id, pid, ..label.into_event() }));
            }
        }
        rows
    }

    pub fn forget(&mut self, process_id: u32) {
        self.said.remove(&process_id);
    }
}

#[cfg(test)]
mod tests {
    use memscope_allocators::pytorch::Extent;
    use memscope_ledger::{Kind, Layer};

    use super::*;

    fn apply(ledger: &mut Ledger, kind: Kind, address: u64, ts_ns: i64) {
        let (layer, address, seq) = (Some(Layer::Pool), Some(address), ts_ns as u64);
        ledger.apply(&mut Event { ts_ns, seq, layer, address, size: Some(512), ..Event::new(kind) });
    }

    fn admitted(gate: &mut Gate, ledger: &Ledger, since_ns: i64, labels: &[(u64, u64, &str)]) -> Vec<u64> {
        let label = |&(block, bytes, name): &(u64, u64, &str)| Label {
            extent: Extent { block, offset: 0, bytes },
            name: Some(name.into()),
            owner: None,
            holder: None,
        };
        let batch =
            Batch { process_id: 0, pid: 1, since_ns, ts_ns: since_ns + 9, labels: labels.iter().map(label).collect() };
        gate.admit(batch, ledger).into_iter().filter_map(|row| row.address).collect()
    }

    #[test]
    fn a_label_needs_a_block_that_holds_it_throughout_and_something_new_to_say() {
        let (mut gate, mut ledger) = (Gate::default(), Ledger::default());
        (1..=4).for_each(|address| apply(&mut ledger, Kind::Existing, address, address as i64));
        apply(&mut ledger, Kind::Free, 2, 11);
        apply(&mut ledger, Kind::Free, 3, 12);
        apply(&mut ledger, Kind::Alloc, 3, 13);
        let labels = [(1, 8, "kept"), (2, 8, "freed"), (3, 8, "reused"), (4, 513, "too large"), (5, 8, "unknown")];
        assert_eq!(admitted(&mut gate, &ledger, 10, &labels), [1]);
        assert_eq!(admitted(&mut gate, &ledger, 20, &labels), [3]);
        assert_eq!(admitted(&mut gate, &ledger, 30, &[(1, 8, "renamed"), (3, 8, "reused")]), [1]);
        apply(&mut ledger, Kind::Alloc, 3, 39);
        assert_eq!(admitted(&mut gate, &ledger, 40, &[(1, 8, "renamed"), (3, 8, "reused")]), [3]);
    }
}
