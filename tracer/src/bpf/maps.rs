//! The maps through which the kernel side is steered.

use anyhow::{Context as _, Result};
use aya::{
    Ebpf,
    maps::{Array, HashMap, Map, MapData, MapError},
};
use memscope_common::{Followed, Peek, Settings, Site};

/// Lets aya move any plain data.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Plain<T>(T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` does.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub(super) fn take<M: TryFrom<Map, Error = MapError>>(loaded: &mut Ebpf, name: &str) -> Result<M> {
    Ok(loaded.take_map(name).with_context(|| format!("the map {name} is missing"))?.try_into()?)
}

pub struct Control {
    current: Settings,
    settings: Array<MapData, Plain<Settings>>,
    sites: Array<MapData, Plain<Site>>,
    followed: HashMap<MapData, u32, Plain<Followed>>,
    lost: HashMap<MapData, u32, u64>,
    peek: Array<MapData, Plain<Peek>>,
}

impl Control {
    pub(super) fn take(loaded: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            current: Settings::default(),
            settings: take(loaded, "SETTINGS")?,
            sites: take(loaded, "SITES")?,
            followed: take(loaded, "FOLLOWED")?,
            lost: take(loaded, "LOST")?,
            peek: take(loaded, "PEEK")?,
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.current
    }

    pub fn configure(&mut self, settings: Settings) -> Result<()> {
        self.current = settings;
        Ok(self.settings.set(0, Plain(settings), 0)?)
    }

    pub fn describe_site(&mut self, id: u32, site: Site) -> Result<()> {
        self.sites.set(id, Plain(site), 0).context("too many sites are being probed")
    }

    pub fn follow(&mut self, pid: u32, process: Followed) -> Result<()> {
        self.followed.insert(pid, Plain(process), 0).context("too many processes are being followed")
    }

    /// Changes what is known of a process, unless its pid has passed to one that is not followed.
    pub fn update(&mut self, pid: u32, process: Followed) {
        let _ = self.followed.insert(pid, Plain(process), aya_obj::generated::BPF_EXIST.into());
    }

    pub fn unfollow(&mut self, pid: u32) {
        let _ = self.followed.remove(&pid);
    }

    /// Includes the children that the kernel side has taken up by itself.
    pub fn followed_pids(&self) -> Vec<u32> {
        self.followed.keys().flatten().collect()
    }

    pub fn is_followed(&self, pid: u32) -> bool {
        self.followed.get(&pid, 0).is_ok()
    }

    /// How many events have been lost under each pid, ever.
    pub fn losses(&self) -> Vec<(u32, u64)> {
        self.lost.iter().flatten().collect()
    }

    /// Puts a question, has `hit_probe` run the program that answers it, and gives the answer.
    pub(super) fn peek(&mut self, question: Peek, hit_probe: fn()) -> Result<Peek> {
        self.peek.set(0, Plain(question), 0)?;
        hit_probe();
        Ok(self.peek.get(&0, 0)?.0)
    }
}
