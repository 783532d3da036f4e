//! The second thread: names stacks, keeps the ledger and writes the trace. It may stall on a large debug file or a
//! slow disk without the kernel's buffer filling up.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use memscope_allocators::autograd;
use memscope_analysis::{Analyzer, Bytes, Progress, Report};
use memscope_ledger::{Event, Frame, Kind, Recording};
use memscope_store::{StoreError, TraceWriter};

use super::{
    journal::Item,
    namer::Namer,
    raw_stack::{Named, RawStack},
    survey::Gate,
};
use crate::{
    host::clock::{self, WallClock},
    terminal,
};

/// The most items in a batch, and the most batches that may wait.
pub const BATCH_ITEMS: usize = 2048;
const QUEUED_BATCHES: usize = 256;

/// The most that a killed tracer loses is this, and what is queued.
const FLUSH_EVERY: Duration = Duration::from_secs(2);

/// How the status is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StatusStyle {
    /// One line that is redrawn.
    Live,
    /// A new line now and then, for a log or a terminal that a command is using too.
    Occasional,
}

pub struct Scribe {
    sender: SyncSender<Vec<Item>>,
    thread: JoinHandle<Result<Report, StoreError>>,
}

impl Scribe {
    pub fn start(
        writer: TraceWriter,
        analyzer: Analyzer,
        recording: Recording,
        clock: WallClock,
        python_limit: u32,
        style: StatusStyle,
    ) -> Self {
        let (sender, receiver) = mpsc::sync_channel(QUEUED_BATCHES);
        let thread = thread::spawn(move || {
            let (backward_callers, joined, gate) = Default::default();
            let mut desk =
                Desk { writer, analyzer, namer: Namer::new(python_limit), backward_callers, joined, gate, next_seq: 0 };
            desk.analyzer.add_recording(recording.clone());
            let result = desk.work(&receiver, style);
            terminal::clear_status();
            result?;
            let recording =
                Recording { end_ts_ns: Some(clock.at(clock::now())), event_rows: Some(desk.next_seq), ..recording };
            desk.analyzer.add_recording(recording.clone());
            desk.writer.recordings.push(recording);
            desk.writer.flush()?;
            Ok(desk.analyzer.finish())
        });
        Self { sender, thread }
    }

    /// Waits while the queue is full. `false` means that the scribe has failed.
    pub fn send(&self, items: Vec<Item>) -> bool {
        let mut items = items.into_iter();
        while items.len() > 0 {
            if self.sender.send(items.by_ref().take(BATCH_ITEMS).collect()).is_err() {
                return false;
            }
        }
        !self.thread.is_finished()
    }

    pub fn finish(self) -> Result<Report> {
        drop(self.sender);
        Ok(self.thread.join().map_err(|_| anyhow!("the writer failed; what it had written still opens"))??)
    }
}

struct Desk {
    writer: TraceWriter,
    analyzer: Analyzer,
    namer: Namer,
    /// By process: the latest stack to call `backward()`.
    backward_callers: HashMap<u32, (u64, Arc<RawStack>)>,
    /// The id of a backward stack joined to its caller's, by theirs.
    joined: HashMap<(u64, u64), u64>,
    gate: Gate,
    next_seq: u64,
}

impl Desk {
    fn work(&mut self, receiver: &Receiver<Vec<Item>>, style: StatusStyle) -> Result<(), StoreError> {
        let status_every = Duration::from_millis(if style == StatusStyle::Live { 250 } else { 10_000 });
        let (mut flushed, mut shown) = (Instant::now(), Instant::now());
        loop {
            match receiver.recv_timeout(Duration::from_millis(250)) {
                Ok(items) => items.into_iter().for_each(|item| self.take(item)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            self.announce_failures();
            if self.writer.is_full() || flushed.elapsed() >= FLUSH_EVERY {
                self.writer.flush()?;
                flushed = Instant::now();
            }
            if shown.elapsed() >= status_every {
                show_status(self.analyzer.progress(), style);
                shown = Instant::now();
            }
        }
    }

    fn announce_failures(&mut self) {
        for failure in self.analyzer.fresh_failures() {
            failure.to_string().lines().for_each(|line| terminal::line(format_args!("memscope-trace: {line}")));
        }
    }

    fn take(&mut self, item: Item) {
        match item {
            Item::Library(library) => self.namer.add_library(library),
            Item::Code(fingerprint, code) => self.namer.add_code(fingerprint, code),
            Item::ForgetOldCode => self.namer.forget_old_code(),
            Item::Process(process) => {
                self.analyzer.add_process(process.clone());
                self.writer.processes.push(process);
            }
            Item::Notice(notice) => {
                self.analyzer.add_notice(notice.clone());
                self.writer.notices.push(notice);
            }
            Item::Totals(totals) => {
                self.analyzer.add_totals(&totals);
                self.writer.totals.push(totals);
            }
            Item::Backward(process_id, stack) => {
                // Checkpointing starts a pass within a pass, and the user's line is the outer one's.
                if let Named { stack_id, is_backward: false } = self.identify(&stack) {
                    self.backward_callers.insert(process_id, (stack_id, stack));
                }
            }
            Item::Labels(batch) => {
                self.gate.admit(batch, self.analyzer.ledger()).into_iter().for_each(|row| self.take_event(row, None))
            }
            Item::Event(event, stack) => self.take_event(event, stack),
        }
    }

    fn take_event(&mut self, mut event: Event, stack: Option<Arc<RawStack>>) {
        event.stack_id = stack.map(|stack| self.store_stack(event.process_id, &stack));
        event.seq = self.next_seq;
        self.next_seq += 1;
        if event.kind == Kind::Exit {
            self.backward_callers.remove(&event.process_id);
            self.gate.forget(event.process_id);
        }
        self.analyzer.apply(&mut event);
        self.writer.events.push(event);
    }

    fn identify(&mut self, stack: &RawStack) -> Named {
        *stack.named.get_or_init(|| {
            let rows = self.namer.name(stack, None);
            let is_backward = rows.iter().any(|row| row.function.as_deref().is_some_and(autograd::is_worker_frame));
            Named { stack_id: rows[0].stack_id, is_backward }
        })
    }

    /// Gives the stack's id, having written its rows if they are new.
    fn store_stack(&mut self, process_id: u32, stack: &RawStack) -> u64 {
        let own = self.identify(stack);
        let caller = self.backward_callers.get(&process_id).filter(|_| own.is_backward);
        let pair = caller.map(|(caller_id, _)| (own.stack_id, *caller_id));
        let known = pair.map_or(Some(own.stack_id), |pair| self.joined.get(&pair).copied());
        if let Some(stack_id) = known.filter(|&id| self.analyzer.has_stack(id)) {
            return stack_id;
        }
        let rows: Vec<Frame> = self.namer.name(stack, caller.map(|(_, caller)| &**caller));
        let stack_id = rows[0].stack_id;
        self.joined.extend(pair.map(|pair| (pair, stack_id)));
        if !self.analyzer.has_stack(stack_id) {
            self.analyzer.add_stack(&rows);
            rows.into_iter().for_each(|row| self.writer.stacks.push(row));
        }
        stack_id
    }
}

fn show_status(Progress { events, lost_events, pool_bytes, driver_bytes }: Progress, style: StatusStyle) {
    let status = format!(
        "{events} events, live: pool {}, driver {}, {lost_events} lost",
        Bytes(pool_bytes),
        Bytes(driver_bytes)
    );
    match style {
        StatusStyle::Live => terminal::status(&status),
        StatusStyle::Occasional => terminal::line(format_args!("memscope-trace: {status}")),
    }
}
