//! The first thread's round: read the news, read the records, unwind, and pass on what is in order.

use std::{ops::ControlFlow, path::PathBuf, time::Duration};

use anyhow::Result;
use memscope_allocators::{Observation, marker};
use memscope_common::{CodeDescription, EventRecord, Settings};
use memscope_ledger::{Event, Kind, Layer};
use memscope_symbols::python::Code;

use super::{
    decode::{Decoded, Decoder, Pieces},
    journal::Item,
    raw_stack::{Origin, RawStacks},
    scribe::{BATCH_ITEMS, Scribe},
    survey::Surveyor,
    tracker::Tracker,
};
use crate::{
    bpf::Buffers,
    host::{clock, feed::Feed, process},
};

/// Events wait this long for one that was stamped earlier and sent later, and for a free's failure.
const HOLD_NS: u64 = 100_000_000;
const TICK_NS: u64 = 50_000_000;
/// Every process is checked for its exit at every so many ticks, in case the news was lost.
const FULL_CHECK_TICKS: u64 = 20;
/// Host memory is measured every few ticks at first, and less often as the recording grows long.
const MEASURE_TICKS: (u64, u64) = (2, 200);
const BUSY_SLEEP: Duration = Duration::from_millis(2);
const IDLE_SLEEP: Duration = Duration::from_millis(10);
/// When the scribe holds this much about code objects, it starts on a new generation of them.
const CODE_BYTES: usize = 64 << 20;

pub struct Collector {
    buffers: Buffers,
    decoder: Decoder,
    pub interpreter: Interpreter,
    pub surveyor: Option<Surveyor>,
    was_busy: bool,
    next_tick: u64,
    ticks: u64,
    next_measure: u64,
}

/// Makes items of decoded records.
pub struct Interpreter {
    pub tracker: Tracker,
    pub events: u64,
    feed: Feed,
    /// All news up to this time has been applied.
    informed: u64,
    stacks: RawStacks,
    driver_proc: PathBuf,
    code_bytes: usize,
}

impl Collector {
    pub fn new(buffers: Buffers, feed: Feed, tracker: Tracker, driver_proc: PathBuf) -> Self {
        let stacks = RawStacks::new(tracker.prober.policy.call_stack.native);
        let interpreter = Interpreter { tracker, events: 0, feed, informed: 0, stacks, driver_proc, code_bytes: 0 };
        Self {
            buffers,
            decoder: Decoder::default(),
            interpreter,
            surveyor: None,
            was_busy: false,
            next_tick: 0,
            ticks: 0,
            next_measure: 0,
        }
    }

    pub fn tracker(&mut self) -> &mut Tracker {
        &mut self.interpreter.tracker
    }

    /// Reads all that had happened when it was called, and says when that was.
    fn drain(&mut self) -> u64 {
        let Self { buffers, decoder, interpreter, was_busy, .. } = self;
        let until = interpreter.read_news();
        *was_busy = false;
        buffers.drain(|buffer, bytes| {
            match decoder.decode(buffer, bytes) {
                Some(Decoded::Event(record, pieces)) => {
                    *was_busy = true;
                    interpreter.take_event(&record, pieces);
                    // A target that outruns the tracer must not keep it here.
                    if record.header.time > until {
                        return ControlFlow::Break(());
                    }
                }
                Some(Decoded::Code(description, lines)) => interpreter.take_code(&description, lines),
                None => {}
            }
            ControlFlow::Continue(())
        });
        interpreter.tracker.declare_libraries();
        until
    }

    /// One round, with a short sleep if there is time for it. `false` means that the scribe has failed.
    pub fn round(&mut self, scribe: &Scribe) -> bool {
        let drained = self.drain();
        let tracker = &mut self.interpreter.tracker;
        let is_tick = drained >= self.next_tick;
        if is_tick {
            (self.next_tick, self.ticks) = (drained + TICK_NS, self.ticks + 1);
            tracker.settle(drained);
            if self.ticks >= self.next_measure {
                self.next_measure = self.ticks + (self.ticks / 200).clamp(MEASURE_TICKS.0, MEASURE_TICKS.1);
                tracker.measure(drained);
            }
            // A process may have forked just before it exited.
            let gone = tracker.find_exits(self.ticks.is_multiple_of(FULL_CHECK_TICKS));
            self.interpreter.read_news();
            self.interpreter.tracker.end_exited(gone);
        }
        let (tracker, settled) = (&mut self.interpreter.tracker, drained.saturating_sub(HOLD_NS));
        tracker.journal.release(if self.surveyor.as_ref().is_some_and(Surveyor::needs_events) { 0 } else { settled });
        if let Some(surveyor) = self.surveyor.as_mut().filter(|_| is_tick) {
            surveyor.tick(tracker, settled);
        }
        let journal = &mut tracker.journal;
        if (is_tick || journal.ready_count() >= BATCH_ITEMS) && !scribe.send(journal.take_ready()) {
            return false;
        }
        let sleep = if self.was_busy { BUSY_SLEEP } else { IDLE_SLEEP };
        self.interpreter.feed.wait(sleep.saturating_sub(Duration::from_nanos(clock::now() - drained)));
        true
    }

    /// Stops the flow, and reads what is left.
    pub fn stop(&mut self) -> Result<()> {
        self.tracker().unfollow_all()?;
        // A probe that is running now has yet to send its event.
        std::thread::sleep(IDLE_SLEEP);
        let drained = self.drain();
        self.tracker().settle(drained);
        self.tracker().journal.release(u64::MAX);
        Ok(())
    }
}

impl Interpreter {
    fn read_news(&mut self) -> u64 {
        let (until, news) = self.feed.read();
        news.into_iter().for_each(|(time, news)| self.tracker.apply(time, news));
        self.informed = until;
        until
    }

    fn take_code(&mut self, description: &CodeDescription, lines: &[u8]) {
        let Some(code) = Code::parse(description, lines, || process::memory(description.pid)) else { return };
        self.code_bytes += code.bytes();
        self.tracker.journal.declare(Item::Code(description.fingerprint, code));
        if self.code_bytes > CODE_BYTES {
            let settings = *self.tracker.control.settings();
            if self.tracker.control.configure(Settings { code_salt: settings.code_salt + 1, ..settings }).is_ok() {
                self.tracker.journal.declare(Item::ForgetOldCode);
                self.code_bytes = 0;
            }
        }
    }

    fn take_event(&mut self, record: &EventRecord, pieces: &Pieces) {
        let (pid, tid, time) = (record.pid, record.tid, record.header.time);
        if time > self.informed {
            self.read_news();
        }
        let prober = &self.tracker.prober;
        let (Some(outer), Some(inner)) = (prober.site(record.outer.site), prober.site(record.inner.site)) else {
            return;
        };
        let (observation, function) = (outer.role.observe(&inner.role, record), outer.function);
        let wants_python = prober.policy.call_stack.python != 0;
        if observation == Observation::Implausible {
            let library = outer.library.clone();
            self.tracker.prober.distrust(&library);
            let path = library.path.display();
            let message = format!(
                "{path} is no longer traced: a probe in it gave a record that makes no sense; please report this version"
            );
            self.tracker.warn_once(pid, "layer_skipped", message);
        }
        let Some((subject, libraries, journal)) = self.tracker.subject_at(pid, time) else { return };
        let origin = Origin {
            function,
            python: subject.python.map(|(version, _)| version),
            is_before_python_was_known: wants_python && subject.python.is_some_and(|(_, since)| time < since),
        };
        let stack = self.stacks.of(record, pieces, &subject.image.code(libraries), origin);
        match observation {
            Observation::Event(Event { kind: Kind::Step, .. }, _) | Observation::Backward if !subject.has_runtime() => {
            }
            Observation::Event(event, device) => {
                self.events += u64::from(event.layer.is_some());
                subject.has_pool_blocks |= event.layer == Some(Layer::Pool);
                let device = subject.device(device, tid, &self.driver_proc);
                let stack_lost =
                    stack.is_none() && record.flags & (EventRecord::STACK_SHED | EventRecord::NATIVE_SHED) != 0;
                let event = subject.stamp(Event { device, stack_lost, ..event }, time, tid, journal);
                journal.add(time, Item::Event(event, stack));
            }
            Observation::DeviceChosen(device) => subject.choose_device(tid, device),
            Observation::Backward => {
                let step = subject.stamp(marker::step("backward"), time, tid, journal);
                journal.add(time, Item::Event(step, None));
                stack.into_iter().for_each(|stack| journal.add(time, Item::Backward(subject.row.process_id, stack)))
            }
            Observation::Lost | Observation::Implausible => subject.note_lost(1, time, journal),
            Observation::Nothing => {}
        }
    }
}
