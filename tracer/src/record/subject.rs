//! One program run by one followed process: what a row of `processes` stands for.

use std::path::Path;

use foldhash::HashMap;
use memscope_allocators::{DeviceId, cann::DeviceMap};
use memscope_common::{Followed, MAX_THREADS};
use memscope_ledger::{Event, Kind, Process, Text, Totals};
use memscope_symbols::python::Version;

use super::journal::{Item, Journal};
use crate::{
    host::{process, usage},
    target::Image,
};

pub struct Subject {
    pub row: Process,
    pub image: Image,
    pub start: u64,
    pub end: Option<u64>,
    /// Its interpreter, and since when the kernel side has known.
    pub python: Option<(&'static Version, u64)>,
    /// What the kernel side has for it.
    pub followed: Followed,
    /// `exec` has not finished setting up the arguments and stack when it is reported.
    pub has_details: bool,
    /// It has had a block of a pool, and so may have tensors.
    pub has_pool_blocks: bool,
    is_announced: bool,
    devices: Option<DeviceMap>,
    /// By thread.
    current_device: HashMap<u32, u32>,
}

impl Subject {
    pub fn new(row: Process, image: Image, start: u64, followed: Followed) -> Self {
        let (python, devices, current_device) = Default::default();
        Self {
            row,
            image,
            start,
            end: None,
            python,
            followed,
            has_details: false,
            has_pool_blocks: false,
            is_announced: false,
            devices,
            current_device,
        }
    }

    /// Reads what `/proc` says of it, if it says anything yet.
    pub fn read_details(&mut self) {
        let pid = self.row.pid;
        let (Some(command), Some(status)) = (process::command_line(pid), process::status(pid)) else { return };
        self.row.command = Some(command.into());
        self.row.container_id = process::container_id(pid).map(Text::from);
        self.followed.main_stack_end = status.stack_start;
        self.image.read_environment();
        self.has_details = true;
    }

    /// Writes its row. Most children never touch a device, and get none.
    pub fn announce(&mut self, journal: &mut Journal) {
        if !std::mem::replace(&mut self.is_announced, true) {
            self.row.ts_ns = journal.clock.at(self.start);
            self.row.python = self.python.map(|(version, _)| format!("3.{}", version.layout.minor).into());
            journal.declare(Item::Process(self.row.clone()));
        }
    }

    /// `event`, as something that this did at `time`.
    pub fn stamp(&mut self, event: Event, time: u64, tid: u32, journal: &mut Journal) -> Event {
        self.announce(journal);
        Event { ts_ns: journal.clock.at(time), process_id: self.row.process_id, pid: self.row.pid, tid, ..event }
    }

    /// Adds a row that is about the whole process, and belongs to no thread.
    fn mark(&mut self, event: Event, time: u64, journal: &mut Journal) {
        let event = self.stamp(event, time, 0, journal);
        journal.add(time, Item::Event(event, None));
    }

    /// Writes a `gap` row.
    pub fn note_lost(&mut self, count: u64, time: u64, journal: &mut Journal) {
        self.mark(Event { lost: Some(count), ..Event::new(Kind::Gap) }, time, journal);
    }

    /// Writes the row that says that it exited or called `exec`. Call it once all of its events have been read.
    pub fn write_exit(&mut self, journal: &mut Journal) {
        if let (true, Some(end)) = (self.is_announced, self.end) {
            self.mark(Event::new(Kind::Exit), end, journal);
        }
    }

    /// Whether it has mapped a library that allocates.
    pub fn has_runtime(&self) -> bool {
        self.is_announced || self.image.libraries().any(|library| library.allocates())
    }

    /// Writes a row of `totals`.
    pub fn measure(&self, time: u64, journal: &mut Journal) {
        let Process { process_id, pid, .. } = self.row;
        let (rss_bytes, (cgroup_bytes, cgroup_limit)) = (usage::resident_bytes(pid), usage::cgroup_bytes(pid));
        let ts_ns = journal.clock.at(time);
        if rss_bytes.is_some() {
            journal.declare(Item::Totals(Totals { ts_ns, process_id, pid, rss_bytes, cgroup_bytes, cgroup_limit }));
        }
    }

    pub fn choose_device(&mut self, tid: u32, device: Option<u32>) {
        if self.current_device.len() > MAX_THREADS as usize {
            self.current_device.clear();
        }
        match device {
            Some(device) => self.current_device.insert(tid, device),
            None => self.current_device.remove(&tid),
        };
    }

    /// The host's number for a device. The runtime reads its settings once, before its first allocation.
    pub fn device(&mut self, id: DeviceId, tid: u32, driver_proc: &Path) -> Option<u32> {
        if id == DeviceId::Unknown {
            return None;
        }
        let devices = self.devices.get_or_insert_with(|| self.image.device_map(driver_proc));
        devices.resolve(id, self.current_device.get(&tid).copied())
    }
}
