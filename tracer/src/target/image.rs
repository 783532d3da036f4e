//! The address space of one program in one process.

use std::{collections::BTreeMap, ffi::OsStr, path::Path, sync::Arc};

use anyhow::{Context as _, Result};
use memscope_allocators::cann::{self, DeviceMap};
use memscope_symbols::{CodeMap, FrameTable, python::Version};

use super::{Libraries, Library, Root};
use crate::host::process::{self, Environment, Mapping};

#[derive(Clone)]
struct Region {
    end: u64,
    bias: u64,
    library: Arc<Library>,
}

#[derive(Clone)]
pub struct Image {
    pub pid: u32,
    pub root: Root,
    /// The list of visible devices that it started with, for when it has gone before the current one is read.
    visible_devices: Option<String>,
    /// By start address.
    regions: BTreeMap<u64, Region>,
}

impl Image {
    /// An image with nothing mapped yet.
    pub fn new(pid: u32, root: Root) -> Self {
        Self { pid, root, visible_devices: None, regions: BTreeMap::new() }
    }

    /// The image that `exec` leaves.
    pub fn emptied(&self) -> Self {
        let root = Root::of(self.pid).unwrap_or_else(|| self.root.clone());
        Self { visible_devices: self.visible_devices.clone(), ..Self::new(self.pid, root) }
    }

    pub fn read_environment(&mut self) {
        process::environment(self.pid).inspect(|environment| self.take_environment(environment));
    }

    pub fn take_environment(&mut self, environment: &Environment) {
        let list = environment.get(OsStr::new(cann::VISIBLE_DEVICES));
        self.visible_devices = list.map(|list| list.to_string_lossy().into_owned());
    }

    /// Adds a mapping, and gives its file if it has one. An error matters only for a library that may allocate.
    pub fn map(&mut self, mapping: &Mapping, libraries: &mut Libraries) -> Result<Option<Arc<Library>>> {
        // The loader maps a whole file and then its parts, so a region that is only overlapped is kept.
        self.regions.retain(|&start, region| start < mapping.start || region.end > mapping.end);
        if mapping.inode == 0 {
            return Ok(None);
        }
        let file = self.root.open_mapped(self.pid, mapping).context("it cannot be opened")?;
        let library = libraries.load(file, &mapping.path, &self.root)?;
        let bias = library.elf.load_bias(mapping.start, mapping.offset).context("it has no code there")?;
        self.regions.insert(mapping.start, Region { end: mapping.end, bias, library: library.clone() });
        Ok(Some(library))
    }

    pub fn libraries(&self) -> impl Iterator<Item = &Arc<Library>> {
        self.regions.values().map(|region| &region.library)
    }

    /// The first library for which `find` gives an address, and where that is in this process.
    pub fn locate(&self, find: impl Fn(&Library) -> Option<u64>) -> Option<(&Library, u64)> {
        self.regions
            .values()
            .find_map(|Region { library, bias, .. }| Some((&**library, find(library)?.wrapping_add(*bias))))
    }

    pub fn python(&self) -> Option<&'static Version> {
        self.libraries().find_map(|library| library.interpreter.as_ref()?.version.clone().ok())
    }

    /// Whether it could come to use a library that it has not mapped, itself or in a child.
    pub fn may_load_more(&self) -> bool {
        const LOADERS: [&str; 9] =
            ["dlopen", "fork", "posix_spawn", "posix_spawnp", "system", "execv", "execve", "execvp", "execl"];
        let is_c_library =
            |library: &Library| ["libc.", "libc-", "ld-"].iter().any(|name| library.name().starts_with(name));
        self.libraries().any(|library| !is_c_library(library) && library.elf.mentions_any(&LOADERS))
    }

    /// How it numbers devices. Ray and others set the list after the process has started.
    pub fn device_map(&self, driver_proc: &Path) -> DeviceMap {
        // An executable that uses the list has its own copy of the pointer, and comes first.
        let mut programs = self.regions.values().filter(|region| region.library.elf.section_range(".interp").is_some());
        let environ = programs.find_map(|region| {
            let [address] = region.library.elf.exports(["__environ"]).ok()?;
            Some(address?.wrapping_add(region.bias))
        });
        let current = environ.and_then(|environ| process::current_variable(self.pid, environ, cann::VISIBLE_DEVICES));
        let on_host = process::mount_namespace(self.pid).and_then(|namespace| {
            let table = std::fs::read_to_string(driver_proc.join(cann::NAMESPACE_TABLE)).ok()?;
            cann::namespace_devices(&table, |pid| process::mount_namespace(pid).as_ref() == Some(&namespace))
        });
        DeviceMap::new(current.unwrap_or_else(|| self.visible_devices.clone()).as_deref(), on_host)
    }

    /// The image, as the unwinder wants it.
    pub fn code<'a>(&'a self, libraries: &'a Libraries) -> impl CodeMap + 'a {
        Code { image: self, libraries }
    }
}

struct Code<'a> {
    image: &'a Image,
    libraries: &'a Libraries,
}

impl CodeMap for Code<'_> {
    fn locate(&self, address: u64) -> Option<(u32, u64)> {
        let (_, region) = self.image.regions.range(..=address).next_back()?;
        (address < region.end).then(|| (region.library.id, address.wrapping_sub(region.bias)))
    }

    fn frame_table(&self, file: u32) -> Option<&FrameTable> {
        self.libraries.all().get(file as usize)?.frame_table()
    }
}
