//! Which libraries are probed in which processes, and what each site's id means.

use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use memscope_allocators::{Probe, Role};
use memscope_ledger::Layer;
use memscope_symbols::NativeFrame;

use crate::{
    bpf::{Attachment, Control, Links, Point, Programs, Scope},
    cli::{CallStack, ProbeScope},
    host::{clock, process},
    target::{Image, Library},
};

pub struct SiteInfo {
    pub role: Role,
    pub library: Arc<Library>,
    /// The start of the function that it is in.
    pub function: NativeFrame,
}

struct Attached {
    library: Arc<Library>,
    /// When the last probe went in.
    since: u64,
    links: Links,
}

/// What may be probed.
pub struct Policy {
    /// `None` is the targets alone, as far as this kernel can afford that.
    pub scope: Option<ProbeScope>,
    pub layers: Vec<Layer>,
    pub call_stack: CallStack,
    /// See [`crate::bpf::seccomp`].
    pub returns_are_safe: bool,
}

impl Policy {
    fn wants(&self, role: &Role) -> bool {
        let is_rare = matches!(role, Role::Marker(marker) if !marker.is_frequent);
        is_rare || self.layers.contains(&role.layer().unwrap_or(Layer::Pool))
    }
}

/// Why probing `role` could harm this process, if it could.
pub fn danger(role: &Role, pid: u32, returns_are_safe: bool) -> Option<&'static str> {
    match role {
        Role::Api(_) if !returns_are_safe && process::is_under_seccomp(pid) => Some(
            "it runs under seccomp, and on this kernel a return probe would kill it; update the kernel, or start \
                 its container with --security-opt seccomp=unconfined",
        ),
        Role::TorchNpu(_) if process::has_shadow_stack(pid) => {
            Some("it has a shadow stack, which a probe on a call would upset; start it without glibc.cpu.hwcaps=SHSTK")
        }
        _ => None,
    }
}

pub struct Prober {
    pub policy: Policy,
    programs: Programs,
    sites: Vec<SiteInfo>,
    /// By library.
    points: HashMap<u32, Vec<Point>>,
    attached: HashMap<Scope, Vec<Attached>>,
    distrusted: HashSet<u32>,
    /// How many more of the first targets may have probes of their own, if that is limited.
    own_allowance: Option<usize>,
    /// Those that were given some of that allowance.
    owners: HashSet<u32>,
}

impl Prober {
    pub fn new(programs: Programs, policy: Policy) -> Self {
        // Removing a perf event's probe takes tens of milliseconds and holds up every attach meanwhile. A set for
        // each rank and each data loader would take minutes, so beyond the first few they share one.
        let own_allowance = match (policy.scope, programs.attachment) {
            (Some(ProbeScope::Library), _) => Some(0),
            (None, Attachment::OneByOne) => Some(2),
            (Some(ProbeScope::Process), _) | (None, Attachment::Batched) => None,
        };
        let (sites, points, attached, distrusted, owners) = Default::default();
        Self { policy, programs, sites, points, attached, distrusted, own_allowance, owners }
    }

    /// Gives one of the first targets probes of its own, if any can still be afforded.
    pub fn prefer_own(&mut self, pid: u32) {
        if let Some(allowance @ 1..) = &mut self.own_allowance {
            *allowance -= 1;
            self.owners.insert(pid);
        }
    }

    pub fn has_own(&self, pid: u32) -> bool {
        self.own_allowance.is_none() || self.owners.contains(&pid)
    }

    /// Whether probes have gone into processes that are not targets, although the user did not ask for that.
    pub fn has_widened(&self) -> bool {
        self.policy.scope.is_none() && self.attached.contains_key(&Scope::EveryUser)
    }

    fn scope(&self, pid: u32) -> Scope {
        if self.has_own(pid) { Scope::Process(pid) } else { Scope::EveryUser }
    }

    fn wanted<'a>(&'a self, library: &'a Library) -> impl Iterator<Item = &'a Probe> {
        let is_trusted = !self.distrusted.contains(&library.id);
        library.findings.probes.iter().filter(move |probe| is_trusted && self.policy.wants(&probe.role))
    }

    fn describe(&mut self, library: &Arc<Library>, control: &mut Control) -> Result<()> {
        let mut points = Vec::new();
        for Probe { address, function, role } in self.wanted(library).copied().collect::<Vec<_>>() {
            let (site, offset) = (self.sites.len() as u32, library.elf.offset_of(address)?);
            let mut description = role.site();
            description.wants_stack &= u8::from(self.policy.call_stack != CallStack::default());
            control.describe_site(site, description)?;
            let function = NativeFrame { file: library.id, address: function, is_return_address: false };
            self.sites.push(SiteInfo { role, library: library.clone(), function });
            points.push(Point { offset, site, needs_return: role.needs_return() });
        }
        self.points.insert(library.id, points);
        Ok(())
    }

    /// Sees to it that `library` is probed in `pid`, and says since when; `None` if it has nothing to probe.
    pub fn cover(&mut self, library: &Arc<Library>, pid: u32, control: &mut Control) -> Result<Option<u64>> {
        if self.wanted(library).next().is_none() {
            return Ok(None);
        }
        let scope = self.scope(pid);
        let is_same = |attached: &&Attached| attached.library.identity.shares_probes_with(&library.identity);
        if let Some(attached) = self.attached.get(&scope).into_iter().flatten().find(is_same) {
            return Ok(Some(attached.since));
        }
        if let Some(danger) =
            self.wanted(library).find_map(|probe| danger(&probe.role, pid, self.policy.returns_are_safe))
        {
            anyhow::bail!(danger);
        }
        if !self.points.contains_key(&library.id) {
            self.describe(library, control)?;
        }
        let points = &self.points[&library.id];
        let links = self.programs.attach(&library.file, points, scope)?;
        let since = clock::now();
        log::debug!("probing {} sites in {} for {scope:?}", points.len(), library.path.display());
        self.attached.entry(scope).or_default().push(Attached { library: library.clone(), since, links });
        Ok(Some(since))
    }

    /// The libraries that are probed for this process alone.
    pub fn own_libraries(&self, pid: u32) -> Vec<Arc<Library>> {
        let attached = self.attached.get(&Scope::Process(pid)).into_iter().flatten();
        attached.map(|attached| attached.library.clone()).collect()
    }

    /// The layers that have probes in what a process has mapped.
    pub fn probed_layers(&self, image: &Image) -> Vec<Layer> {
        let is_mapped =
            |library: &Library| image.libraries().any(|own| own.identity.shares_probes_with(&library.identity));
        let attached =
            self.attached.get(&self.scope(image.pid)).into_iter().flatten().map(|attached| &attached.library);
        let probes: Vec<_> =
            attached.filter(|library| is_mapped(library)).flat_map(|library| self.wanted(library)).collect();
        let is_probed = |layer: &Layer| probes.iter().any(|probe| probe.role.layer() == Some(*layer));
        self.policy.layers.iter().copied().filter(is_probed).collect()
    }

    /// Whether any library that allocates is probed, mapped or not.
    pub fn is_expecting(&self) -> bool {
        self.attached.values().flatten().any(|attached| attached.library.allocates())
    }

    pub fn site(&self, id: u32) -> Option<&SiteInfo> {
        self.sites.get(id as usize).filter(|site| !self.distrusted.contains(&site.library.id))
    }

    /// Removes a library's probes for good.
    pub fn distrust(&mut self, library: &Library) {
        self.distrusted.insert(library.id);
        let removed = self.attached.values_mut().flat_map(|all| all.extract_if(.., |one| one.library.id == library.id));
        removed.for_each(|attached| attached.links.remove_later());
    }

    fn links_of(attached: impl Iterator<Item = Vec<Attached>>) -> Links {
        let mut links = Links::default();
        attached.flatten().for_each(|attached| links.extend(attached.links));
        links
    }

    pub fn forget(&mut self, pid: u32) {
        self.owners.remove(&pid);
        self.detach(pid);
    }

    /// Removes the probes that are for this process alone.
    pub fn detach(&mut self, pid: u32) {
        Self::links_of(self.attached.remove(&Scope::Process(pid)).into_iter()).remove_later();
    }

    pub fn into_links(self) -> Links {
        Self::links_of(self.attached.into_values())
    }
}
