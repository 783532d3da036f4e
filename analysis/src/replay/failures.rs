//! Telling the failures that reached the application from those that a pool retried.

use std::collections::BTreeMap;

use memscope_ledger::{Event, Kind, Layer, Space};

use super::{Context, Replay, place_of};
use crate::Oom;

/// A job that searches for its batch size may fail without end. Only so many are kept, and fewer with details.
const MAX_KEPT: usize = 10_000;
const MAX_DETAILED: usize = 100;

#[derive(Default)]
pub(crate) struct Failures {
    pub confirmed: Vec<Oom>,
    pub left_out: u64,
    /// How many of `confirmed` the user has been told of.
    pub announced: usize,
    /// By thread: a driver failure under a pool, which may yet be retried, and the index of its line.
    suspected: BTreeMap<u32, (u32, Oom)>,
}

impl Failures {
    fn confirm(&mut self, oom: Oom) {
        if self.confirmed.len() < MAX_KEPT {
            self.confirmed.push(oom);
        } else {
            self.left_out += 1;
        }
    }
}

impl Replay {
    pub(super) fn follow_failures(&mut self, event: &Event, context: Context<'_>) {
        let is_failure = event.kind == Kind::AllocFailed;
        if !is_failure && (self.failures.suspected.is_empty() || !matches!(event.kind, Kind::Alloc | Kind::Map)) {
            return;
        }
        let stack = &context.stacks[context.stacks.index_of(event.stack_id)];
        let mut has_driver_failed = false;
        if let Some((line, oom)) = self.failures.suspected.remove(&event.tid) {
            // A line that is unknown on either side may be the same.
            has_driver_failed = line == stack.line || line == 0 || stack.line == 0;
            if !has_driver_failed {
                self.failures.confirm(oom);
            } else if event.kind == Kind::Alloc && event.handle.is_some() {
                // A retry takes its pages one by one, and may still fail.
                self.failures.suspected.insert(event.tid, (line, oom));
            }
        }
        let codes = &context.options.rules.out_of_memory_codes;
        if !is_failure || event.status.is_some_and(|status| !codes.contains(&status)) {
            return;
        }
        self.refresh_roles(context);
        self.note_free_bytes(event);
        let is_detailed = self.failures.confirmed.len() < MAX_DETAILED;
        let oom = Oom::of(self, event, place_of(event), [has_driver_failed, is_detailed], context);
        let may_be_pools = stack.is_through_pool.unwrap_or_else(|| self.devices.values().any(|d| !d.pools.is_empty()));
        if event.layer == Some(Layer::Driver) && may_be_pools && event.space != Some(Space::Host) {
            self.failures.suspected.insert(event.tid, (stack.line, oom));
        } else {
            self.failures.confirm(oom);
        }
    }

    /// No retry followed the failures that are still in doubt.
    pub(super) fn confirm_failures(&mut self) {
        for (_, oom) in std::mem::take(&mut self.failures.suspected).into_values() {
            self.failures.confirm(oom);
        }
    }
}
