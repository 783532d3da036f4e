//! Attaching the uprobe programs.

use std::{
    collections::hash_map::Entry,
    ffi::{CStr, CString},
    fmt,
    fs::File,
    io,
    os::fd::{AsFd as _, AsRawFd as _, FromRawFd as _, IntoRawFd as _, OwnedFd},
    thread,
};

use anyhow::{Context as _, Result, bail};
use aya::{
    Ebpf,
    maps::{Array, Map, MapData},
};
use foldhash::HashMap;
use memscope_common::{FOR_EVERY_USER, STAGE_NATIVE, STAGE_PYTHON};
use perf_event::{Builder, events::Software};

use super::{object::Object, syscall};

/// How uprobes are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// All of a file's at once, each with a cookie. They are also removed at once.
    Batched,
    /// A perf event for each, with a copy of the program that knows its site.
    OneByOne,
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Batched { "batched uprobes" } else { "one perf event for each uprobe" })
    }
}

/// Which processes get the breakpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Process(u32),
    EveryUser,
}

/// A site in a file.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub offset: u64,
    pub site: u32,
    pub needs_return: bool,
}

/// Attached probes. The kernel removes them when these are dropped, or the tracer dies.
#[derive(Default)]
pub struct Links(Vec<OwnedFd>);

impl Links {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Removing a probe waits for the kernel's grace periods, which several removals can share.
    pub fn remove(mut self) {
        const THREADS: usize = 32;
        let share = self.0.len().div_ceil(THREADS);
        thread::scope(|scope| {
            while !self.0.is_empty() {
                let links = self.0.split_off(self.0.len().saturating_sub(share));
                // If no thread can be had, they are dropped here.
                let _ = thread::Builder::new().spawn_scoped(scope, move || drop(links));
            }
        });
    }

    /// Removes them without waiting.
    pub fn remove_later(self) {
        if !self.0.is_empty() {
            let _ = thread::Builder::new().spawn(move || drop(self));
        }
    }
}

/// The loaded uprobe programs.
pub struct Programs {
    pub attachment: Attachment,
    object: Object,
    /// By site; batches share the one under 0.
    enter: HashMap<u32, OwnedFd>,
    leave: OwnedFd,
    peek: OwnedFd,
    /// The kernel empties this when its last descriptor is closed.
    _stages: Array<MapData, i32>,
}

impl Programs {
    pub(super) fn load(object: Object, attachment: Attachment, loaded: &mut Ebpf) -> Result<Self> {
        let load = |name| object.load(name, 0, attachment == Attachment::Batched);
        let Some(Map::ProgramArray(stages)) = loaded.take_map("STAGES") else { bail!("a map is missing") };
        // aya's program array takes only programs that aya loaded. To the kernel it is an array of descriptors.
        let mut stages = Array::try_from(Map::Array(stages))?;
        let (peek, leave) = (load("peek")?, load("leave")?);
        for (stage, name) in [(STAGE_NATIVE, "copy_native"), (STAGE_PYTHON, "walk_python")] {
            stages.set(stage, load(name)?.as_raw_fd(), 0)?;
        }
        let mut programs = Self { attachment, object, enter: HashMap::default(), leave, peek, _stages: stages };
        programs.load_enter(0)?;
        Ok(programs)
    }

    fn load_enter(&mut self, site: u32) -> Result<()> {
        let is_batched = self.attachment == Attachment::Batched;
        if let Entry::Vacant(entry) = self.enter.entry(site) {
            entry.insert(self.object.load(if is_batched { "enter" } else { "enter_numbered" }, site, is_batched)?);
        }
        Ok(())
    }

    /// Probes `points` of `file`. Returns go in first, so that no call is seen to begin and not to end.
    pub fn attach(&mut self, file: &File, points: &[Point], scope: Scope) -> Result<Links> {
        let id = |point: &Point| if scope == Scope::EveryUser { point.site | FOR_EVERY_USER } else { point.site };
        let numbered = |point: &Point| (point.offset, id(point).into());
        let returns: Vec<_> = points.iter().filter(|point| point.needs_return).map(numbered).collect();
        let mut links = self.attach_program(&self.leave, file, &returns, true, scope)?;
        if self.attachment == Attachment::Batched {
            let entries: Vec<_> = points.iter().map(numbered).collect();
            links.extend(self.attach_program(&self.enter[&0], file, &entries, false, scope)?);
        } else {
            for point in points {
                self.load_enter(id(point))?;
                links.extend(self.attach_program(&self.enter[&id(point)], file, &[numbered(point)], false, scope)?);
            }
        }
        Ok(links)
    }

    /// Attaches the program that answers questions, for self-tests.
    pub(super) fn attach_peek(&self, file: &File, offset: u64, at_return: bool, pid: u32) -> Result<Links> {
        self.attach_program(&self.peek, file, &[(offset, 0)], at_return, Scope::Process(pid))
    }

    fn attach_program(
        &self,
        program: &OwnedFd,
        file: &File,
        points: &[(u64, u64)],
        at_return: bool,
        scope: Scope,
    ) -> Result<Links> {
        // This names the very file that was analysed, though it be deleted or in another mount namespace.
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let links: io::Result<Vec<OwnedFd>> = match (self.attachment, scope) {
            _ if points.is_empty() => Ok(Vec::new()),
            (Attachment::Batched, scope) => {
                let pid = if let Scope::Process(pid) = scope { pid } else { 0 };
                syscall::attach_batch(program.as_fd(), &path, points, at_return, pid).map(|link| vec![link])
            }
            (Attachment::OneByOne, scope) => {
                let attach = |&(offset, _): &(u64, u64)| attach_perf_event(program, &path, offset, at_return, scope);
                points.iter().map(attach).collect()
            }
        };
        Ok(Links(links.context("cannot attach a uprobe")?))
    }
}

fn attach_perf_event(
    program: &OwnedFd,
    path: &CStr,
    offset: u64,
    at_return: bool,
    scope: Scope,
) -> io::Result<OwnedFd> {
    const TYPE_FILE: &str = "/sys/bus/event_source/devices/uprobe/type";
    let number =
        std::fs::read_to_string(TYPE_FILE).map_err(|error| io::Error::other(format!("{TYPE_FILE}: {error}")))?;
    // The crate's own `UProbe` cannot be given to its builder.
    let mut builder = Builder::new(Software::DUMMY);
    let attributes = builder.attrs_mut();
    attributes.type_ = number.trim().parse().map_err(io::Error::other)?;
    attributes.config = at_return.into();
    (attributes.uprobe_path, attributes.probe_offset) = (path.as_ptr() as u64, offset);
    builder.exclude_kernel(false).exclude_hv(false);
    match scope {
        Scope::Process(pid) => builder.observe_pid(pid as i32).any_cpu(),
        // The program runs on every CPU, whichever the event is on.
        Scope::EveryUser => builder.any_pid().one_cpu(crate::host::online_cpus()?[0] as usize),
    };
    let mut event = builder.build()?;
    event.set_bpf(program.as_raw_fd())?;
    event.enable()?;
    // SAFETY: the counter has just given up the descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(event.into_raw_fd()) })
}
