//! What the collector has found, put in order for the scribe.

use std::{collections::VecDeque, sync::Arc};

use memscope_ledger::{Event, Kind, Notice, Process, Totals};
use memscope_symbols::python::Code;

use super::{raw_stack::RawStack, survey::Batch};
use crate::{host::clock::WallClock, target::Library, terminal};

#[expect(clippy::large_enum_variant, reason = "nearly all are events")]
pub enum Item {
    Library(Arc<Library>),
    Code(u64, Code),
    /// Code that has not been described again since the last of these is no longer referred to.
    ForgetOldCode,
    Process(Process),
    Notice(Notice),
    Totals(Totals),
    Event(Event, Option<Arc<RawStack>>),
    Labels(Batch),
    /// A thread of this process began a backward pass.
    Backward(u32, Arc<RawStack>),
}

pub struct Journal {
    pub clock: WallClock,
    /// Not yet sorted: each CPU's buffer is read in turn.
    fresh: Vec<(u64, Item)>,
    /// In order of time.
    held: VecDeque<(u64, Item)>,
    ready: Vec<Item>,
}

impl Journal {
    pub fn new(clock: WallClock) -> Self {
        Self { clock, fresh: Vec::new(), held: VecDeque::new(), ready: Vec::new() }
    }

    /// Adds something that only has to come before what refers to it.
    pub fn declare(&mut self, item: Item) {
        self.ready.push(item);
    }

    /// Adds something whose order matters.
    pub fn add(&mut self, time: u64, item: Item) {
        self.fresh.push((time, item));
    }

    /// Stores a notice about the time from `start` to `end`.
    pub fn note(&mut self, (start, end): (u64, Option<u64>), pid: Option<u32>, code: &str, message: &str) {
        log::debug!("{message}");
        let (ts_ns, end_ts_ns) = (self.clock.at(start), end.map(|end| self.clock.at(end)));
        self.declare(Item::Notice(Notice { ts_ns, end_ts_ns, pid, code: code.into(), message: message.into() }));
    }

    /// Stores a notice that the user should see at once.
    pub fn warn(&mut self, pid: Option<u32>, code: &str, message: &str) {
        terminal::line(format_args!("warning: {message}"));
        self.note((crate::host::clock::now(), None), pid, code, message);
    }

    /// Makes ready all that happened up to `time`.
    pub fn release(&mut self, time: u64) {
        let mut fresh = std::mem::take(&mut self.fresh);
        fresh.sort_by_key(|(time, _)| *time);
        for (time, mut item) in fresh.drain(..) {
            let position = self.held.partition_point(|(held, _)| *held <= time);
            match &mut item {
                Item::Event(failure, _) if failure.kind == Kind::CallFailed && self.cancel(failure, position) => {
                    self.held.insert(position - 1, (time, item));
                }
                _ => self.held.insert(position, (time, item)),
            }
        }
        self.fresh = fresh;
        let count = self.held.partition_point(|(held, _)| *held <= time);
        self.ready.extend(self.held.drain(..count).map(|(_, item)| item));
    }

    /// A free is reported as it begins. If it then failed, it freed nothing, and only the failure is kept.
    fn cancel(&mut self, failure: &Event, before: usize) -> bool {
        let is_same_call = |item: &Item| matches!(item, Item::Event(event, _) if (event.tid, &event.api) == (failure.tid, &failure.api));
        let Some(position) = self.held.range(..before).rposition(|(_, item)| is_same_call(item)) else { return false };
        let is_its_start = matches!(&self.held[position].1, Item::Event(event, _)
            if event.address == failure.address && matches!(event.kind, Kind::Free | Kind::Unmap | Kind::Unreserve));
        is_its_start && self.held.remove(position).is_some()
    }

    pub fn held_count(&self) -> usize {
        self.held.len()
    }

    /// The events of a process that [`Journal::release`] has put in order and not yet made ready.
    pub fn held_events(&self, process_id: u32) -> Vec<&Event> {
        let events =
            self.held.iter().filter_map(|(_, item)| if let Item::Event(event, _) = item { Some(event) } else { None });
        events.filter(|event| event.process_id == process_id).collect()
    }

    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub fn take_ready(&mut self) -> Vec<Item> {
        std::mem::take(&mut self.ready)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(journal: &mut Journal, time: u64, tid: u32, kind: Kind) {
        let event = Event { ts_ns: time as i64, tid, address: Some(64), ..Event::new(kind) };
        journal.add(time, Item::Event(event, None));
    }

    fn release(journal: &mut Journal, time: u64) -> Vec<i64> {
        journal.release(time);
        let time_of = |item| if let Item::Event(event, _) = item { event.ts_ns } else { -1 };
        journal.take_ready().into_iter().map(time_of).collect()
    }

    #[test]
    fn events_of_several_buffers_and_rounds_come_out_in_order() {
        let mut journal = Journal::new(WallClock::new());
        [1, 5, 9, 2, 7].into_iter().for_each(|time| add(&mut journal, time, 1, Kind::Alloc));
        assert_eq!(release(&mut journal, 5), [1, 2, 5]);
        [8, 6].into_iter().for_each(|time| add(&mut journal, time, 1, Kind::Alloc));
        assert_eq!(release(&mut journal, 9), [6, 7, 8, 9]);
    }

    #[test]
    fn a_failure_cancels_its_own_threads_free_and_no_other() {
        let mut journal = Journal::new(WallClock::new());
        add(&mut journal, 1, 1, Kind::Free);
        add(&mut journal, 2, 1, Kind::Free);
        add(&mut journal, 3, 2, Kind::Free);
        add(&mut journal, 4, 1, Kind::CallFailed);
        add(&mut journal, 5, 1, Kind::CallFailed);
        assert_eq!(release(&mut journal, 9), [1, 3, 4, 5]);
    }
}
