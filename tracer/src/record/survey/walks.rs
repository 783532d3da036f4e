//! Walking the Python objects of each process that has pool blocks: at the attach, at the end, and at growing
//! intervals between, since a job that exits by itself gives no warning.

use std::{
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use memscope_allocators::pytorch::{Labels, Survey};
use memscope_symbols::python::Version;

use super::Batch;
use crate::{
    host::{clock, memory::PrivateMemory, process},
    record::{journal::Item, tracker::Tracker},
};

const FIRST_INTERVAL_NS: u64 = 1_000_000_000;
const LONGEST_INTERVAL_NS: u64 = 3_600_000_000_000;
/// The wait after a walk is at least this many times as long as the walk.
const REST: u64 = 4;
const MAX_THREADS: usize = 4;

struct Schedule {
    /// `None` after the last.
    due: Option<u64>,
    interval: u64,
}

struct Walk {
    pid: u32,
    process_id: u32,
    started: u64,
    /// It gives when it began to read tensors.
    thread: JoinHandle<Result<(u64, Labels)>>,
}

pub struct Walks {
    limit: Duration,
    threads: usize,
    /// By process.
    schedules: HashMap<u32, Schedule>,
    running: Vec<Walk>,
    is_winding_up: bool,
}

fn walk(pid: u32, version: &'static Version, runtime: u64, limit: Duration) -> Result<(u64, Labels)> {
    // It would inherit the collector's priority, and take the job's CPU.
    let _ = rustix::process::setpriority_process(None, 0);
    let memory = PrivateMemory::open(pid)?;
    let survey = Survey::take(&memory, version, runtime, limit)?;
    Ok((clock::now(), survey.labels()))
}

impl Walks {
    pub fn new(limit: Duration) -> Self {
        let threads = thread::available_parallelism().map_or(1, |cpus| (cpus.get() / 2).clamp(1, MAX_THREADS));
        Self { limit, threads, schedules: HashMap::default(), running: Vec::new(), is_winding_up: false }
    }

    pub fn walk_soon(&mut self, process_id: u32) {
        self.schedules.insert(process_id, Schedule { due: Some(0), interval: FIRST_INTERVAL_NS });
    }

    pub fn wind_up(&mut self) {
        self.is_winding_up = true;
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn tick(&mut self, tracker: &mut Tracker) {
        let finished: Vec<Walk> = self.running.extract_if(.., |walk| walk.thread.is_finished()).collect();
        finished.into_iter().for_each(|walk| self.finish(walk, tracker));

        let (now, mut known) = (clock::now(), std::mem::take(&mut self.schedules));
        for pid in tracker.running_pids() {
            let Some(subject) = tracker.current(pid).filter(|subject| subject.has_pool_blocks) else { continue };
            let process_id = subject.row.process_id;
            let first = Schedule { due: Some(now + FIRST_INTERVAL_NS), interval: FIRST_INTERVAL_NS };
            let schedule = self.schedules.entry(process_id).or_insert(known.remove(&process_id).unwrap_or(first));
            let is_free = self.running.len() < self.threads && self.running.iter().all(|walk| walk.pid != pid);
            if !is_free || schedule.due.is_none_or(|due| due > now && !self.is_winding_up) {
                continue;
            }
            let runtime = subject.image.locate(|library| library.interpreter.as_ref()?.runtime);
            let python = subject.image.python().zip(runtime);
            schedule.due = schedule.due.filter(|_| python.is_some() && !self.is_winding_up);
            if let (Some((version, (_, runtime))), limit) = (python, self.limit) {
                let thread = thread::spawn(move || walk(pid, version, runtime, limit));
                self.running.push(Walk { pid, process_id, started: now, thread });
            }
        }
    }

    fn finish(&mut self, Walk { pid, process_id, started, thread }: Walk, tracker: &mut Tracker) {
        let (result, now) = (thread.join().unwrap_or_else(|_| Err(anyhow!("the reader failed"))), clock::now());
        if let Some(Schedule { due: Some(due), interval }) = self.schedules.get_mut(&process_id) {
            *interval = (*interval * 2).max((now - started) * REST).min(LONGEST_INTERVAL_NS);
            *due = now + *interval;
        }
        let is_same = tracker.current(pid).is_some_and(|subject| subject.row.process_id == process_id);
        // A process that is exiting has no address space.
        if !is_same || process::status(pid).is_none_or(|status| status.stack_start == 0) {
            return;
        }
        let (since, labels) = match result {
            Ok(found) => found,
            Err(error) => {
                let message =
                    format!("the tensors of pid {pid} have no names: {error}; please report this Python build");
                return tracker.warn_once(pid, "names_failed", message);
            }
        };
        log::debug!("found {} tensors in pid {pid} in {} ms", labels.found.len(), (now - started) / 1_000_000);
        let causes = [
            (labels.is_cut_short, "a walk of its objects ran out of time or room; a longer --walk-limit may help"),
            (labels.has_met_change, "some of its objects changed while they were read, as they do in a busy job"),
        ];
        for (_, cause) in causes.into_iter().filter(|(applies, _)| *applies) {
            tracker.note_once(
                pid,
                "names_partial",
                format!("the names of the tensors of pid {pid} are partial: {cause}"),
            );
        }
        let (since_ns, ts_ns) = (tracker.journal.clock.at(since), tracker.journal.clock.at(now));
        tracker.journal.add(now, Item::Labels(Batch { process_id, pid, since_ns, ts_ns, labels: labels.found }));
    }
}
