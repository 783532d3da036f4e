//! Rows in, a report out. Recording and `report` both use this, so they agree.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use memscope_ledger::{Event, Frame, Ledger, Named as _, Notice, Process, Recording, Totals};

use crate::{
    Analysis, Options, Printable, Progress, ReadError, Report,
    findings::*,
    replay::{Context, Replay},
    stacks::Stacks,
    summary::Summarizer,
};

/// Those that `owners` always has.
const USUAL_OWNERS: [&str; 10] = [
    "weight",
    "gradient",
    "optimizer_state",
    "activation",
    "workspace",
    "kv_cache",
    "graph_pool",
    "communication",
    "before_attach",
    "other",
];

/// How many failures of a process are announced while recording.
const MAX_ANNOUNCED: usize = 5;

/// Takes a trace's rows once, in order, in memory that follows live blocks and distinct stacks.
pub struct Analyzer {
    pub(crate) options: Options,
    pub(crate) stacks: Stacks,
    summarizer: Summarizer,
    /// Both by process id.
    pub(crate) replays: BTreeMap<u32, Replay>,
    host: BTreeMap<u32, HostSamples>,
    has_reached_from: bool,
}

impl Analyzer {
    /// One that has seen nothing.
    pub fn new(options: Options) -> Self {
        let (summarizer, replays, host) = Default::default();
        Self {
            has_reached_from: options.filter.from.is_none(),
            options,
            stacks: Stacks::new(),
            summarizer,
            replays,
            host,
        }
    }

    fn time_of(&self, offset: Duration) -> i64 {
        self.summarizer.span().0.saturating_add(i64::try_from(offset.as_nanos()).unwrap_or(i64::MAX))
    }

    fn is_wanted(&self, pid: u32, ts_ns: i64) -> bool {
        self.options.filter.has_pid(pid) && self.options.filter.to.is_none_or(|to| ts_ns <= self.time_of(to))
    }

    /// Takes a row of `recordings`. The first comes before all other rows.
    pub fn add_recording(&mut self, recording: Recording) {
        self.summarizer.add_recording(recording);
    }

    /// Takes a row of `processes`.
    pub fn add_process(&mut self, process: Process) {
        if self.is_wanted(process.pid, process.ts_ns) {
            self.replays.entry(process.process_id).or_default().is_attached_late = process.attached_late;
            self.summarizer.add_process(process);
        }
    }

    /// Takes a row of `notices`.
    pub fn add_notice(&mut self, notice: Notice) {
        if notice.pid.is_none_or(|pid| self.options.filter.has_pid(pid)) {
            self.summarizer.add_notice(notice);
        }
    }

    /// Takes a row of `totals`.
    pub fn add_totals(&mut self, totals: &Totals) {
        let is_early = self.options.filter.from.is_some_and(|from| totals.ts_ns < self.time_of(from));
        if self.is_wanted(totals.pid, totals.ts_ns) && !is_early {
            self.host.entry(totals.process_id).or_default().offer(|| totals.clone());
        }
    }

    /// Whether [`Analyzer::add_stack`] has been given this stack.
    pub fn has_stack(&self, stack_id: u64) -> bool {
        self.stacks.index_of(Some(stack_id)) != 0
    }

    /// Takes all frames of one stack, before any event that has it.
    pub fn add_stack(&mut self, frames: &[Frame]) {
        self.stacks.add(frames, &self.options);
    }

    /// Takes the next event, which the ledger completes.
    pub fn apply(&mut self, event: &mut Event) {
        if self.summarizer.count_row(event.seq) {
            self.replays.values_mut().for_each(|replay| replay.last_gap = event.seq);
        }
        if self.is_wanted(event.pid, event.ts_ns) {
            self.reach(event.ts_ns);
            let change = self.summarizer.apply(event, &self.stacks);
            let context = Context { stacks: &self.stacks, options: &self.options, started: self.summarizer.span().0 };
            self.replays.entry(event.process_id).or_default().apply(event, &change, context);
        }
    }

    /// Starts afresh when `ts_ns` is the first time within the filter.
    fn reach(&mut self, ts_ns: i64) {
        let from = self.options.filter.from.filter(|_| !self.has_reached_from).map(|from| self.time_of(from));
        if let Some(from) = from.filter(|&from| ts_ns >= from) {
            self.has_reached_from = true;
            self.summarizer.restart();
            let context = Context { stacks: &self.stacks, options: &self.options, started: self.summarizer.span().0 };
            self.replays.values_mut().for_each(|replay| replay.restart(from, context));
        }
    }

    /// A filter that matches nothing must not pass for a clean result.
    pub(crate) fn check_filter(&self) -> Result<(), ReadError> {
        let (filter, (started, latest)) = (&self.options.filter, self.summarizer.span());
        if let Some(from) = filter.from.filter(|&from| self.time_of(from) > latest) {
            return Err(ReadError::NoSuchTime(from.as_secs_f64(), crate::seconds(started, latest)));
        }
        let mut places = self.replays.values().flat_map(|replay| replay.devices.keys());
        if filter.to.is_some() {
            Ok(())
        } else if self.replays.is_empty() && !filter.pids.is_empty() {
            Err(ReadError::NoSuchProcess)
        } else if filter.devices.is_empty() || places.any(|(space, device)| filter.has_device(space.name(), *device)) {
            Ok(())
        } else {
            Err(ReadError::NoSuchDevice)
        }
    }

    /// Which blocks are live after the events so far.
    pub fn ledger(&self) -> &Ledger {
        self.summarizer.ledger()
    }

    /// The figures so far.
    pub fn progress(&self) -> Progress {
        self.summarizer.progress()
    }

    /// The failures since the last call, up to a few for each process.
    pub fn fresh_failures(&mut self) -> Vec<Oom> {
        let mut fresh = Vec::new();
        for failures in self.replays.values_mut().map(|replay| &mut replay.failures) {
            let known = failures.confirmed.len().min(MAX_ANNOUNCED);
            fresh.extend_from_slice(&failures.confirmed[std::mem::replace(&mut failures.announced, known)..known]);
        }
        fresh.retain(|_| self.options.wants(Analysis::Oom));
        fresh
    }

    /// Ends the replay, and gives what the findings need with the time at which the trace ends.
    pub(crate) fn settle(&mut self) -> (Context<'_>, &BTreeMap<u32, Replay>, i64) {
        self.reach(i64::MAX);
        let (started, latest) = self.summarizer.span();
        let end = self.options.filter.to.map_or(latest, |to| self.time_of(to).min(latest));
        let context = Context { stacks: &self.stacks, options: &self.options, started };
        self.replays.values_mut().for_each(|replay| replay.settle(context));
        (context, &self.replays, end)
    }

    /// The result.
    pub fn finish(mut self) -> Report {
        let host = std::mem::take(&mut self.host);
        let (context, replays, end) = self.settle();
        let mut report = find(replays, end, context);
        report.host_growth = context.options.wants(Analysis::Leaks).then(|| {
            let mut all: Vec<_> =
                host.iter().filter_map(|(id, samples)| HostGrowth::of(samples, replays.get(id))).collect();
            all.sort_by_key(|growth| Reverse(growth.bytes_per_hour));
            all
        });
        report.summary = self.summarizer.finish(&self.stacks.locations);
        let filter = &self.options.filter;
        for process in &mut report.summary.processes {
            process.devices.retain(|device| filter.has_device(device.space, device.device));
            process.failures.retain(|failure| filter.has_device("device", failure.device));
        }
        report.caveats = caveats(&report, &self.replays, &self.options);
        report.verdict = report.judge();
        report
    }
}

fn find(replays: &BTreeMap<u32, Replay>, end: i64, context: Context<'_>) -> Report {
    /// One analysis of every process, if it is wanted.
    macro_rules! gather {
        ($analysis:ident, $of:expr, $rank:expr) => {
            gather!(if context.options.wants(Analysis::$analysis), $of, $rank)
        };
        (if $is_wanted:expr, $of:expr, $rank:expr) => {
            $is_wanted.then(|| {
                let mut all: Vec<_> = replays.values().flat_map($of).collect();
                all.retain(|one| context.options.filter.has_device(one.whose.space, one.whose.device));
                all.sort_by_key($rank);
                all
            })
        };
    }
    let decomposition = gather!(Decompose, |replay| Decomposition::all_of(replay, context), |one| one.whose.pid);
    let owners = decomposition.as_ref().map(|all| {
        let mut owners = Owners(USUAL_OWNERS.iter().map(|&owner| (owner.into(), 0)).collect());
        let parts = all.iter().flat_map(|one| &one.pool.0).filter(|(owner, _)| *owner != "cached");
        parts.for_each(|(owner, bytes)| owners.add(owner, *bytes));
        owners
    });
    Report {
        steps: replays
            .values()
            .filter(|replay| replay.clock > 0)
            .map(|replay| StepCount::of(replay, context))
            .collect(),
        leaks: gather!(Leaks, |replay| Leak::all_of(replay, end, context), |leak| Reverse(leak.growth_bytes)),
        sleep_cycles: gather!(Leaks, |replay| SleepCycle::all_of(replay, context), |cycle| (cycle.slept_s * 1e9)
            as i64),
        ooms: gather!(Oom, |replay| replay.failures.confirmed.clone(), |oom| (oom.when.time_s * 1e9) as i64),
        peaks: gather!(Peak, |replay| Peak::all_of(replay, context), |peak| Reverse(peak.bytes)),
        fragmentation: gather!(Fragmentation, |replay| Fragmentation::all_of(replay, context), |one| one.whose.pid),
        pinned_segments: gather!(Fragmentation, |replay| PinnedSegment::all_of(replay, context), PinnedSegment::rank),
        live_blocks: gather!(if context.options.lists_blocks, |replay| LiveBlock::all_of(replay, context), |block| (block.whose.pid, block.address)),
        decomposition,
        owners,
        ..Report::default()
    }
}

fn caveats(report: &Report, replays: &BTreeMap<u32, Replay>, options: &Options) -> Vec<String> {
    let summary = &report.summary;
    let any = |test: fn(&Replay) -> bool| replays.values().any(test);
    let is_late = summary.processes.iter().any(|process| process.attached_late && !process.devices.is_empty());
    let lacks_capacity = report.peaks.iter().flatten().any(|peak| peak.capacity_bytes.is_none());
    let mut caveats: Vec<String> = [
        (
            summary.lost_events > 0,
            "events were lost, so leaks are not certain, and owners, peaks and segments may be off.",
        ),
        (
            summary.lost_stacks > 0,
            "blocks whose stack was dropped have no line and no owner, so a leak may look smaller.",
        ),
        (
            is_late,
            "the job was already running. What it leaked before then has no line, an earlier peak is unknown, and its \
             older driver memory outside the pool is not counted.",
        ),
        (
            any(|replay| replay.has_torn_down),
            "a process that freed its memory only to exit is judged as it stood before that.",
        ),
        (
            lacks_capacity,
            "the device's size is not in the trace; --device-memory SIZE gives headroom and the time until it is full.",
        ),
        (any(|replay| replay.failures.left_out > 0), "only the first 10,000 failures of a process are listed."),
    ]
    .into_iter()
    .filter(|(applies, _)| *applies)
    .map(|(_, caveat)| caveat.into())
    .collect();
    let was_seen = |name: &&String| report.steps.iter().any(|steps| steps.function.as_ref() == Some(name));
    if let Some(name) = options.step_function.as_ref().filter(|name| !was_seen(name)) {
        caveats
            .push(format!("nothing was allocated inside a function named `{}`; give its bare name.", Printable(name)));
    }
    caveats
}
