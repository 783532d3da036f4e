//! Taking the census of each process that was running at the attach.

use std::{
    path::PathBuf,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use memscope_allocators::{
    DeviceId,
    torch_npu::census::{self, CensusError, Reading, Seen},
};
use memscope_ledger::Layer;
use memscope_symbols::Architecture;

use crate::{
    host::{clock, memory::PrivateMemory, process},
    record::{journal::Item, tracker::Tracker},
};

const TRIES: u32 = 5;
/// Within one try, for a job that is changing its segments.
const READINGS: u32 = 20;
const BETWEEN_READINGS: Duration = Duration::from_millis(3);
const READING_LIMIT: Duration = Duration::from_secs(4);
/// The events that wait for the census take about 300 bytes each.
const MAX_WAITING_EVENTS: usize = 1 << 21;

#[derive(Clone, Copy)]
struct Target {
    pid: u32,
    process_id: u32,
    /// The address of [`census::ALLOCATOR`].
    allocator: u64,
    architecture: Architecture,
}

enum Stage {
    /// It gives `None` if the process has no pool of its own, and when it finished.
    Reading(JoinHandle<(Result<Option<Reading>>, u64)>),
    /// Waiting for the events up to this time.
    Settling(Reading, u64),
}

struct Pending {
    target: Target,
    layers: Vec<Layer>,
    tries: u32,
    stage: Stage,
}

pub struct Censuses {
    pub has_written: bool,
    pending: Vec<Pending>,
    attached: u64,
    driver_proc: PathBuf,
}

impl Target {
    fn start_reading(self) -> Stage {
        Stage::Reading(thread::spawn(move || (self.read(), clock::now())))
    }

    fn read(self) -> Result<Option<Reading>> {
        let (memory, deadline) = (PrivateMemory::open(self.pid)?, Instant::now() + READING_LIMIT);
        let allocators = census::device_allocators(&memory, self.allocator, deadline);
        // A data loader's worker has a copy of its parent's tables, and none of the memory.
        let parent = process::status(self.pid).filter(|status| status.is_forked_copy).map(|status| status.parent);
        let parent = parent.filter(|_| !allocators.is_empty()).and_then(|parent| PrivateMemory::open(parent).ok());
        if allocators.is_empty()
            || parent.is_some_and(|parent| census::device_allocators(&parent, self.allocator, deadline) == allocators)
        {
            return Ok(None);
        }
        let read = || Reading::take(&memory, self.architecture, &allocators, deadline);
        for _ in 1..READINGS {
            match read() {
                Err(CensusError::Segments { .. }) => thread::sleep(BETWEEN_READINGS),
                result => return Ok(Some(result?)),
            }
        }
        Ok(Some(read()?))
    }
}

impl Censuses {
    pub fn start(tracker: &mut Tracker, attached: u64, driver_proc: PathBuf) -> Self {
        let pids = tracker.running_pids();
        let begin = |pid| {
            let subject = tracker.current(pid).filter(|subject| subject.row.attached_late)?;
            let (image, process_id) = (subject.image.clone(), subject.row.process_id);
            let (library, allocator) = image.locate(|library| library.findings.pool_allocator)?;
            let target = Target { pid, process_id, allocator, architecture: library.elf.architecture() };
            Some(Pending {
                target,
                layers: tracker.prober.probed_layers(&image),
                tries: 1,
                stage: target.start_reading(),
            })
        };
        Self { has_written: false, pending: pids.into_iter().filter_map(begin).collect(), attached, driver_proc }
    }

    pub fn is_done(&self) -> bool {
        self.pending.is_empty()
    }

    /// Gives the processes that have turned out to hold blocks.
    pub fn tick(&mut self, tracker: &mut Tracker, settled: u64) -> Vec<u32> {
        let mut holders = Vec::new();
        for Pending { target, layers, tries, stage } in std::mem::take(&mut self.pending) {
            let has_room = tracker.journal.held_count() < MAX_WAITING_EVENTS;
            let next = match stage {
                _ if !has_room => Err(anyhow!("too many events were waiting for it")),
                Stage::Reading(thread) if thread.is_finished() => match thread.join() {
                    Ok((reading, ended)) => {
                        reading.map(|reading| reading.map(|reading| Stage::Settling(reading, ended)))
                    }
                    Err(_) => Err(anyhow!("its reader failed")),
                },
                Stage::Settling(reading, ended) if ended <= settled => {
                    self.write(tracker, target, &layers, &reading).map(|has_blocks| {
                        holders.extend(has_blocks.then_some(target.process_id));
                        None
                    })
                }
                waiting => Ok(Some(waiting)),
            };
            let is_running = tracker.current(target.pid).is_some_and(|now| now.row.process_id == target.process_id);
            match next {
                Ok(stage) => self.pending.extend(stage.map(|stage| Pending { target, layers, tries, stage })),
                Err(error)
                    if has_room
                        && is_running
                        && tries < TRIES
                        && error.downcast_ref() != Some(&CensusError::TooLarge) =>
                {
                    log::debug!("reading the pool of pid {} again: {error}", target.pid);
                    self.pending.push(Pending { target, layers, tries: tries + 1, stage: target.start_reading() });
                }
                Err(error) => {
                    let (pid, cause) = (target.pid, if is_running { error.to_string() } else { "it exited".into() });
                    let message = format!(
                        "what pid {pid} held before the attach is known only as a total: {cause}; attach again, and if \
                         it recurs please report this torch_npu version"
                    );
                    tracker.journal.warn(Some(pid), "census_failed", &message);
                }
            }
        }
        holders
    }

    /// Says whether there were any pool blocks.
    fn write(&mut self, tracker: &mut Tracker, target: Target, layers: &[Layer], reading: &Reading) -> Result<bool> {
        let Some((subject, _, journal)) = tracker.subject_at(target.pid, self.attached) else { return Ok(false) };
        let seen = Seen { events: &journal.held_events(target.process_id), layers };
        let rows = reading.reconcile(&seen, |device| subject.device(DeviceId::User(device), 0, &self.driver_proc))?;
        let has_blocks = rows.iter().any(|row| row.layer == Some(Layer::Pool));
        subject.has_pool_blocks |= has_blocks;
        self.has_written |= !rows.is_empty();
        for row in rows {
            let row = subject.stamp(row, self.attached, 0, journal);
            journal.declare(Item::Event(row, None));
        }
        Ok(has_blocks)
    }
}
