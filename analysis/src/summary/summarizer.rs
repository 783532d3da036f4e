//! Summing up events as they come, in memory that follows live blocks and distinct stacks.

use std::{cmp::Reverse, collections::BTreeMap};

use memscope_ledger::{Block, Change, Event, Kind, Layer, Ledger, Named as _, Notice, Process, Recording, Space, Text};

use super::{gauge::LayerGauges, *};
use crate::{stacks::Stacks, sum};

/// A long recording of a job that forks all the time could otherwise fill memory with these.
const MAX_NOTICES: usize = 10_000;

/// The figures of a status line.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Stored so far.
    pub events: u64,
    /// Lost so far.
    pub lost_events: u64,
    /// Live in the pools of running processes.
    pub pool_bytes: u64,
    /// Live at the driver layer of running processes.
    pub driver_bytes: u64,
}

#[derive(Default)]
struct Account {
    process: Process,
    exited: bool,
    unmatched_frees: u64,
    /// Pages from the census that have been counted out, and whose handles have yet to be freed.
    unmapped_pages: u64,
    gauges: BTreeMap<(Space, Option<u32>, Layer), LayerGauges>,
    /// Count and largest size, by layer, device and location.
    failures: BTreeMap<(Layer, Option<u32>, u32), (u64, u64)>,
}

/// Builds a [`Summary`].
#[derive(Default)]
pub(crate) struct Summarizer {
    summary: Summary,
    ledger: Ledger,
    accounts: BTreeMap<u32, Account>,
    started: Option<i64>,
    latest: i64,
    next_seq: u64,
    missing_rows: u64,
    written_rows: u64,
}

fn part_of(layer: Layer, api: &Option<Text>, module: &Option<Text>) -> Option<Text> {
    if layer == Layer::Pool { api.clone() } else { module.clone() }
}

impl Summarizer {
    /// Takes a row of `recordings`.
    pub fn add_recording(&mut self, recording: Recording) {
        self.started = self.started.or(Some(recording.ts_ns));
        self.latest = self.latest.max(recording.end_ts_ns.unwrap_or(recording.ts_ns));
        self.written_rows = self.written_rows.max(recording.event_rows.unwrap_or(0));
        self.summary.finished |= recording.end_ts_ns.is_some();
    }

    /// Takes a row of `processes`.
    pub fn add_process(&mut self, process: Process) {
        let account = self.accounts.entry(process.process_id).or_default();
        account.process = process;
    }

    /// Takes a row of `notices`.
    pub fn add_notice(&mut self, Notice { code, pid, message, .. }: Notice) {
        let notices = &mut self.summary.notices;
        if notices.len() < MAX_NOTICES || notices.iter().all(|notice| notice.code != code) {
            notices.push(NoticeSummary { code, pid, message });
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// When the recording began, and the latest time known.
    pub fn span(&self) -> (i64, i64) {
        (self.started.unwrap_or(0), self.latest)
    }

    /// Forgets the peaks and failures so far.
    pub fn restart(&mut self) {
        for account in self.accounts.values_mut() {
            account.failures.clear();
            account.gauges.values_mut().for_each(LayerGauges::restart);
        }
    }

    /// Notes the rows that should have come before `seq` and did not.
    fn skip_to(&mut self, seq: u64) {
        if seq > self.next_seq {
            self.missing_rows = self.missing_rows.saturating_add(seq - self.next_seq);
            self.accounts.values_mut().for_each(|account| account.doubt_all(seq));
        }
    }

    /// Notes that row `seq` is there, and says whether some before it are not.
    pub fn count_row(&mut self, seq: u64) -> bool {
        let follows_hole = seq > self.next_seq;
        self.skip_to(seq);
        self.next_seq = self.next_seq.max(seq.saturating_add(1));
        follows_hole
    }

    /// Takes the next event, which the ledger completes.
    pub fn apply(&mut self, event: &mut Event, stacks: &Stacks) -> Change {
        self.latest = self.latest.max(event.ts_ns);
        let change = self.ledger.apply(event);
        let stack_of = |id: Option<u64>| {
            let stack = &stacks[stacks.index_of(id)];
            (stack.location, stack.is_cut)
        };
        let account = self.accounts.entry(event.process_id).or_default();
        account.process.pid = event.pid;
        let (location, is_cut) = stack_of(event.stack_id);
        self.summary.events += u64::from(event.layer.is_some() && event.kind != Kind::Existing);
        self.summary.lost_stacks += u64::from(event.stack_lost);
        self.summary.cut_stacks += u64::from(is_cut);

        if let Some(block) = &change.removed {
            let (gauges, part) = account.gauges_of(block);
            gauges.count(block, part.clone(), stack_of(block.stack_id).0, false);
            gauges.settle(part, (event.kind == Kind::Free).then_some(event));
        }
        if let Some(block) = &change.added {
            let (gauges, part) = account.gauges_of(block);
            gauges.count(block, part.clone(), location, true);
            gauges.settle(part, Some(event));
        }
        match (event.kind, event.layer) {
            (Kind::Free, Some(Layer::Pool)) if change.removed.is_none() => {
                let key = (event.space.unwrap_or_default(), event.device, Layer::Pool);
                account.gauges.entry(key).or_default().settle(event.api.clone(), Some(event));
            }
            (Kind::Unmap, _) if change.removed.is_some() => account.unmapped_pages += 1,
            (Kind::Free, _) if change.removed.is_none() && event.handle.is_some() && account.unmapped_pages > 0 => {
                account.unmapped_pages -= 1;
            }
            (Kind::Free, _) if change.removed.is_none() => account.unmatched_frees += 1,
            (Kind::AllocFailed, Some(layer)) => {
                let (count, largest) = account.failures.entry((layer, event.device, location)).or_default();
                *count += 1;
                *largest = event.requested.or(event.size).unwrap_or(0).max(*largest);
            }
            (Kind::Gap, _) => {
                self.summary.lost_events = self.summary.lost_events.saturating_add(event.lost.unwrap_or(0));
                account.doubt_all(event.seq);
            }
            (Kind::Exit, _) => account.exited = true,
            _ => {}
        }
        change
    }

    /// The figures so far.
    pub fn progress(&self) -> Progress {
        let live = |wanted: Layer| {
            let gauges = self.accounts.values().filter(|account| !account.exited).flat_map(|account| &account.gauges);
            sum(gauges.filter(|((.., layer), _)| *layer == wanted).map(|(_, gauges)| gauges.total.live))
        };
        let Summary { events, lost_events, .. } = self.summary;
        Progress { events, lost_events, pool_bytes: live(Layer::Pool), driver_bytes: live(Layer::Driver) }
    }

    /// The result.
    pub fn finish(mut self, locations: &[Location]) -> Summary {
        self.skip_to(self.written_rows);
        if self.missing_rows > 0 {
            let message =
                format!("{} rows of `events` are missing: some of the trace's files are gone.", self.missing_rows);
            self.summary.notices.push(NoticeSummary {
                code: "missing_files".into(),
                pid: None,
                message: message.into(),
            });
        }
        Summary {
            lost_events: self.summary.lost_events.saturating_add(self.missing_rows),
            duration_ns: self.started.map_or(0, |started| self.latest.saturating_sub(started)),
            processes: self.accounts.into_values().map(|account| account.finish(locations)).collect(),
            ..self.summary
        }
    }
}

impl Account {
    fn gauges_of(&mut self, block: &Block) -> (&mut LayerGauges, Option<Text>) {
        let key = (block.space.unwrap_or_default(), block.device, block.layer);
        (self.gauges.entry(key).or_default(), part_of(block.layer, &block.api, &block.module))
    }

    fn doubt_all(&mut self, seq: u64) {
        self.gauges.values_mut().for_each(|gauges| gauges.doubt_all(seq));
    }

    fn finish(self, locations: &[Location]) -> ProcessSummary {
        let mut devices: Vec<DeviceSummary> = Vec::new();
        for ((space, device, layer), gauges) in self.gauges {
            let (space, layer) = (space.name(), layer_summary(layer, gauges, locations));
            match devices.last_mut() {
                Some(last) if (last.space, last.device) == (space, device) => last.layers.push(layer),
                _ => devices.push(DeviceSummary { space, device, layers: vec![layer] }),
            }
        }
        let failure = |((layer, device, location), (count, largest_bytes)): ((Layer, _, u32), _)| {
            let location = locations[location as usize].clone();
            FailureSummary { layer: layer.name(), location, device, count, largest_bytes }
        };
        let mut failures: Vec<FailureSummary> = self.failures.into_iter().map(failure).collect();
        failures.sort_by_cached_key(|f| (f.layer != Layer::Pool.name(), Reverse(f.count), f.location.clone()));
        let Process { pid, command, container_id, attached_late, .. } = self.process;
        let (exited, unmatched_frees) = (self.exited, self.unmatched_frees);
        ProcessSummary { pid, command, container_id, attached_late, exited, unmatched_frees, devices, failures }
    }
}

fn layer_summary(layer: Layer, gauges: LayerGauges, locations: &[Location]) -> LayerSummary {
    let parts = gauges.parts.into_iter().map(|(name, part)| PartSummary {
        name,
        live_bytes: part.bytes.live,
        peak_bytes: part.bytes.peak,
        untraced_bytes: part.bytes.live.saturating_sub(part.traced),
        blocks: part.blocks,
        reserved_bytes: part.reserved,
    });
    let lines = gauges.holders.into_iter().map(|(location, holder)| LineSummary {
        location: locations[location as usize].clone(),
        bytes: holder.bytes,
        blocks: holder.blocks,
        uncertain_bytes: holder.uncertain,
        bytes_at_peak: holder.bytes_at_peak(gauges.peaks),
        stack_id: holder.stack_id.map(|id| (id as i64).to_string()),
    });
    let mut lines: Vec<LineSummary> = lines.filter(|line| line.bytes > 0 || line.bytes_at_peak > 0).collect();
    lines.sort_by(|a, b| (b.bytes, b.bytes_at_peak, &a.location).cmp(&(a.bytes, a.bytes_at_peak, &b.location)));
    let (live_bytes, peak_bytes) = (gauges.total.live, gauges.total.peak);
    LayerSummary { layer: layer.name(), live_bytes, peak_bytes, parts: parts.collect(), lines }
}
