//! Following processes through fork, exec and exit, and probing libraries as they are mapped.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use memscope_common::Followed;
use memscope_ledger::Process;

use super::{
    journal::{Item, Journal},
    prober::Prober,
    subject::Subject,
};
use crate::{
    bpf::Control,
    host::{
        clock,
        feed::News,
        process::{self, Mapping},
    },
    target::{Image, Libraries, Library, Root, predict},
};

/// A subject is kept this long after its end, for records that a descheduled thread held up.
const KEEP_ENDED_NS: u64 = 10_000_000_000;

/// What is known of a running process whatever program it runs.
struct Running {
    /// Tells it from a later process with its pid.
    start_ticks: Option<u64>,
    /// Whose probes it should get once it has an address space of its own.
    inherits: Vec<Arc<Library>>,
    /// A thread of it has exited, which may have been the last.
    may_have_exited: bool,
    /// Its own probes were tied to that thread. Another takes its place by calling `exec`.
    has_lost_first_thread: bool,
}

pub struct Tracker {
    pub control: Control,
    pub prober: Prober,
    pub libraries: Libraries,
    pub journal: Journal,
    /// Some target has mapped a library that allocates.
    pub has_seen_runtime: bool,
    own_root: Root,
    running: HashMap<u32, Running>,
    /// By pid, oldest first.
    subjects: HashMap<u32, Vec<Subject>>,
    /// Subjects that have ended and have no `exit` row yet, by pid and id.
    ending: Vec<(u32, u32)>,
    counted_losses: HashMap<u32, u64>,
    /// Each is given once.
    warnings: HashSet<String>,
    next_id: u32,
    declared_libraries: usize,
}

impl Tracker {
    pub fn new(control: Control, prober: Prober, journal: Journal, own_root: Root) -> Self {
        let (libraries, running, subjects, ending, counted_losses, warnings) = Default::default();
        Self {
            control,
            prober,
            libraries,
            journal,
            has_seen_runtime: false,
            own_root,
            running,
            subjects,
            ending,
            counted_losses,
            warnings,
            next_id: 0,
            declared_libraries: 0,
        }
    }

    pub fn running_pids(&self) -> Vec<u32> {
        let mut pids: Vec<u32> = self.running.keys().copied().collect();
        pids.sort_unstable();
        pids
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn current(&mut self, pid: u32) -> Option<&mut Subject> {
        self.subjects.get_mut(&pid)?.last_mut().filter(|subject| subject.end.is_none())
    }

    /// The program that `pid` was running at `time`, with what is needed to interpret its events.
    pub fn subject_at(&mut self, pid: u32, time: u64) -> Option<(&mut Subject, &Libraries, &mut Journal)> {
        if !self.subjects.contains_key(&pid) {
            // The kernel side follows it, so the news of its fork was lost.
            self.adopt(pid, true);
        }
        let subjects = self.subjects.get_mut(&pid)?;
        let index = subjects.iter().rposition(|subject| subject.start <= time).unwrap_or(0);
        Some((subjects.get_mut(index)?, &self.libraries, &mut self.journal))
    }

    pub fn warn_once(&mut self, pid: u32, code: &str, message: String) {
        if self.is_news(&message) {
            self.journal.warn(Some(pid), code, &message);
        }
    }

    /// For what can wait until the report.
    pub fn note_once(&mut self, pid: u32, code: &str, message: String) {
        if self.is_news(&message) {
            self.journal.note((clock::now(), None), Some(pid), code, &message);
        }
    }

    fn is_news(&mut self, message: &str) -> bool {
        self.warnings.len() < 1000 && self.warnings.insert(message.to_owned())
    }

    fn begin(&mut self, row: Process, image: Image, start: u64, followed: Followed) -> &mut Subject {
        let row = Process { process_id: self.next_id, pid: image.pid, ..row };
        self.next_id += 1;
        let followed = Followed { has_own_probes: self.prober.has_own(row.pid).into(), ..followed };
        let subjects = self.subjects.entry(row.pid).or_default();
        subjects.push_mut(Subject::new(row, image, start, followed))
    }

    fn start_running(&mut self, pid: u32, inherits: Vec<Arc<Library>>) {
        let start_ticks = process::status(pid).map(|status| status.start_ticks);
        self.running.insert(
            pid,
            Running { start_ticks, inherits, may_have_exited: start_ticks.is_none(), has_lost_first_thread: false },
        );
    }

    /// Takes up a process from what `/proc` says of it. Its events flow once [`Tracker::follow`] is called.
    pub fn adopt(&mut self, pid: u32, attached_late: bool) {
        let start = clock::now();
        let image = Image::new(pid, Root::of(pid).unwrap_or_else(|| self.own_root.clone()));
        let row = Process {
            parent_pid: process::status(pid).map(|status| status.parent),
            attached_late,
            ..Process::default()
        };
        self.begin(row, image, start, Followed::default()).read_details();
        self.start_running(pid, Vec::new());
        if attached_late {
            self.read_mappings(pid, None);
        }
    }

    fn read_mappings(&mut self, pid: u32, mapped_since: Option<u64>) {
        for mapping in process::mappings(pid).unwrap_or_default() {
            self.map(pid, &mapping, mapped_since);
        }
    }

    pub fn follow(&mut self, pid: u32) -> Result<()> {
        let followed = self.current(pid).map(|subject| subject.followed);
        followed.map_or(Ok(()), |followed| self.control.follow(pid, followed))
    }

    /// Probes files that `pid` has not mapped yet. Those that cannot be are left until it does.
    pub fn anticipate(&mut self, pid: u32, files: &[PathBuf]) {
        let Some(root) = self.current(pid).map(|subject| subject.image.root.clone()) else { return };
        for path in files {
            let path = root.real_path(path).filter(|real| root.open(real).is_some()).unwrap_or_else(|| path.clone());
            if let Some(Ok(library)) = root.open(&path).map(|file| self.libraries.load(file, &path, &root)) {
                let _ = self.prober.cover(&library, pid, &mut self.control);
            }
        }
    }

    /// Tells the scribe of the libraries that are new since the last call.
    pub fn declare_libraries(&mut self) {
        for library in &self.libraries.all()[self.declared_libraries..] {
            self.journal.declare(Item::Library(library.clone()));
        }
        self.declared_libraries = self.libraries.all().len();
    }

    pub fn apply(&mut self, time: u64, news: News) {
        // What came before a process was adopted is already in what `/proc` said.
        let mut concerns = |pid: u32| self.current(pid).is_some_and(|subject| subject.start <= time);
        match news {
            News::Fork { parent, child } => {
                let (is_ours, is_reused) = (concerns(parent), concerns(child));
                if is_reused {
                    self.end(child, time);
                }
                if is_ours && self.control.settings().follow != 0 && !self.running.contains_key(&child) {
                    self.fork(parent, child, time);
                }
            }
            News::Exec { pid, name } if concerns(pid) => self.exec(pid, name, time),
            News::Map { pid, mapping } if concerns(pid) => self.map(pid, &mapping, Some(time)),
            News::Exit { pid, is_first_thread } => {
                if let Some(running) = self.running.get_mut(&pid) {
                    running.may_have_exited = true;
                    running.has_lost_first_thread |= is_first_thread;
                }
            }
            News::Lost => self.resynchronise(time),
            News::Exec { .. } | News::Map { .. } => {}
        }
    }

    fn fork(&mut self, parent: u32, child: u32, time: u64) {
        let Some(original) = self.current(parent) else { return };
        let row = Process { parent_pid: Some(parent), attached_late: false, ..original.row.clone() };
        let (mut image, followed, python) = (original.image.clone(), original.followed, original.python);
        image.pid = child;
        let is_exposed = image.libraries().any(|library| library.allocates());
        let subject = self.begin(row, image, time, followed);
        (subject.python, subject.has_details) = (python, true);
        let inherits = self.running.get(&parent).map(|parent| parent.inherits.clone()).unwrap_or_default();
        self.start_running(child, [inherits, self.prober.own_libraries(parent)].concat());
        // The kernel side gave it what its parent had then, which may be out of date, or nothing if the parent was
        // still being attached to.
        let followed = self.current(child).map_or(followed, |subject| subject.followed);
        if self.control.is_followed(child) {
            self.control.update(child, followed);
        } else if let Err(error) = self.control.follow(child, followed) {
            self.warn_once(
                parent,
                "layer_skipped",
                format!("some children are not traced: {error}; trace fewer at once"),
            );
        }
        // Probing a `vfork` child before its `exec` would make the parent's probes fire twice.
        if (is_exposed || self.prober.has_own(child))
            && !process::shares_memory(parent, child)
            && let Some(probed) = self.inherit_probes(child).filter(|&probed| is_exposed && probed > time)
        {
            self.note_blind(child, time, probed, "it was forked");
        }
    }

    /// Says when the last of them went in.
    fn inherit_probes(&mut self, pid: u32) -> Option<u64> {
        let libraries = std::mem::take(&mut self.running.get_mut(&pid)?.inherits);
        libraries.iter().filter_map(|library| self.cover(library, pid)).max()
    }

    fn exec(&mut self, pid: u32, name: String, time: u64) {
        self.end_program(pid, time);
        let Some(before) = self.subjects.get(&pid).and_then(|subjects| subjects.last()) else { return };
        let row = Process { command: Some(name.into()), attached_late: false, ..before.row.clone() };
        // The kernel side keeps the old layout as its guess, which is right when a launcher starts its workers.
        let (image, followed) = (before.image.emptied(), before.followed);
        self.begin(row, image, time, followed);
        if let Some(running) = self.running.get_mut(&pid)
            && std::mem::take(&mut running.has_lost_first_thread)
        {
            running.inherits.extend(self.prober.own_libraries(pid));
            self.prober.detach(pid);
        }
        // Most commands that a job runs never load CANN, and are no reason to probe every user of it.
        if self.prober.has_own(pid) {
            self.inherit_probes(pid);
        }
    }

    /// `time` is when it was mapped, if that was during the recording.
    fn map(&mut self, pid: u32, mapping: &Mapping, time: Option<u64>) {
        let Some(subject) = self.subjects.get_mut(&pid).and_then(|subjects| subjects.last_mut()) else { return };
        let before = subject.followed;
        if !subject.has_details {
            subject.read_details();
        }
        let was_mapped = subject.image.libraries().any(|library| library.path == mapping.path);
        let mapped = subject.image.map(mapping, &mut self.libraries);
        if let Some(version) = subject.image.python().filter(|_| subject.python.is_none()) {
            subject.followed.python = version.layout;
            subject.python = Some((version, if before.python == version.layout { 0 } else { clock::now() }));
        }
        if subject.followed != before {
            self.control.update(pid, subject.followed);
        }
        match mapped {
            Ok(Some(library)) => {
                self.has_seen_runtime |= library.allocates();
                library.gaps().into_iter().for_each(|(code, message)| self.warn_once(pid, code, message));
                if let (Some(mapped), Some(probed)) = (time, self.cover(&library, pid))
                    && mapped < probed
                    && library.allocates()
                    && !was_mapped
                {
                    let cause = format!("it loaded {}; --library probes a file beforehand", library.path.display());
                    self.note_blind(pid, mapped, probed, &cause);
                }
            }
            Err(error) if predict::is_library(&mapping.path) => {
                let message =
                    format!("{} is not traced: {error:#}; reinstall it if it is damaged", mapping.path.display());
                self.warn_once(pid, "layer_skipped", message);
            }
            Ok(None) | Err(_) => {}
        }
    }

    /// Says since when `library` has been probed, or until when it was not because the process has gone.
    fn cover(&mut self, library: &Arc<Library>, pid: u32) -> Option<u64> {
        let covered = self.prober.cover(library, pid, &mut self.control);
        if self.prober.has_widened() {
            let message = "this kernel is too slow at probing many processes one by one, so other users of the job's \
                           libraries are slowed a little too, and not recorded; --probe-scope process avoids that";
            self.warn_once(pid, "probe_scope", message.into());
        }
        match covered {
            Ok(since) => since,
            Err(_) if process::status(pid).is_none_or(|status| status.stack_start == 0) => Some(clock::now()),
            Err(error) => {
                self.warn_once(
                    pid,
                    "layer_skipped",
                    format!("{} is not traced in pid {pid}: {error:#}", library.path.display()),
                );
                None
            }
        }
    }

    fn note_blind(&mut self, pid: u32, start: u64, end: u64, cause: &str) {
        let message = format!("pid {pid} was not seen for {:.1} ms after {cause}", (end - start) as f64 / 1e6);
        self.journal.note((start, Some(end)), Some(pid), "blind_interval", &message);
    }

    /// Catches up from `/proc` when news has been lost.
    fn resynchronise(&mut self, time: u64) {
        let message = "the tracer fell behind the host's forks and library loads, and may have missed some of them";
        self.journal.note((time, Some(clock::now())), None, "blind_interval", message);
        for pid in self.control.followed_pids() {
            if self.running.contains_key(&pid) {
                self.read_mappings(pid, Some(time));
            } else if process::status(pid).is_some() {
                self.adopt(pid, true);
                let _ = self.follow(pid);
            } else {
                self.control.unfollow(pid);
            }
        }
    }

    fn end_program(&mut self, pid: u32, time: u64) {
        if let Some(subject) = self.current(pid) {
            subject.end = Some(time);
            let id = subject.row.process_id;
            self.ending.push((pid, id));
        }
    }

    fn end(&mut self, pid: u32, time: u64) {
        self.end_program(pid, time);
        self.running.remove(&pid);
        self.prober.forget(pid);
    }

    /// The processes that have gone, of those that had a thread exit or of all, as pids and start times.
    pub fn find_exits(&self, all: bool) -> Vec<(u32, Option<u64>)> {
        let suspects = self.running.iter().filter(|(_, running)| all || running.may_have_exited);
        let is_gone =
            |(pid, ticks): &(u32, Option<u64>)| process::status(*pid).is_none_or(|now| Some(now.start_ticks) != *ticks);
        suspects.map(|(&pid, running)| (pid, running.start_ticks)).filter(is_gone).collect()
    }

    /// Ends them, unless news has shown since that their pids have been reused. Read the news in between: it has
    /// their last forks and mappings.
    pub fn end_exited(&mut self, gone: Vec<(u32, Option<u64>)>) {
        for (pid, start_ticks) in gone {
            if self.running.get(&pid).is_some_and(|running| running.start_ticks == start_ticks) {
                self.end(pid, clock::now());
                if process::status(pid).is_none() {
                    self.control.unfollow(pid);
                }
            }
        }
    }

    /// Writes `gap` rows for new losses, and `exit` rows for what had ended by `drained`, the time up to which
    /// records have been read.
    pub fn settle(&mut self, drained: u64) {
        for (pid, total) in self.control.losses() {
            let lost = total.saturating_sub(self.counted_losses.insert(pid, total).unwrap_or(0));
            let now = clock::now();
            if let (1.., Some((subject, _, journal))) = (lost, self.subject_at(pid, now)) {
                subject.note_lost(lost, subject.end.unwrap_or(now), journal);
            }
        }
        self.ending.retain(|(pid, id)| {
            let mut subjects = self.subjects.get_mut(pid).into_iter().flatten();
            let ended = subjects.find(|subject| subject.row.process_id == *id && subject.end <= Some(drained));
            ended.map(|subject| subject.write_exit(&mut self.journal)).is_none()
        });
        self.subjects.retain(|_, subjects| {
            subjects.retain(|subject| subject.end.is_none_or(|end| end + KEEP_ENDED_NS > drained));
            !subjects.is_empty()
        });
    }

    /// Notes the host memory of each running process that could use a device.
    pub fn measure(&mut self, time: u64) {
        let running = self.subjects.values().flatten().filter(|subject| subject.end.is_none());
        running.filter(|subject| subject.has_runtime()).for_each(|subject| subject.measure(time, &mut self.journal));
    }

    /// Stops the kernel side from sending anything more.
    pub fn unfollow_all(&mut self) -> Result<()> {
        self.control.configure(memscope_common::Settings { follow: 0, ..*self.control.settings() })?;
        self.control.followed_pids().into_iter().for_each(|pid| self.control.unfollow(pid));
        Ok(())
    }
}
