//! From the device numbers that a process uses to the host's.

use crate::DeviceId;

/// The variable that lists the logical devices that a process may use.
pub const VISIBLE_DEVICES: &str = "ASCEND_RT_VISIBLE_DEVICES";

/// The driver's table of each container's devices, under `/proc`.
pub const NAMESPACE_TABLE: &str = "uda/namespace_node";

/// One process's view of the devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceMap {
    visible: Option<Vec<u32>>,
    on_host: Option<Vec<(u32, u32)>>,
}

impl DeviceMap {
    /// `visible` is the value of [`VISIBLE_DEVICES`], and `on_host` comes from [`namespace_devices`].
    pub fn new(visible: Option<&str>, on_host: Option<Vec<(u32, u32)>>) -> Self {
        // The runtime stops at the first stray character, a space included.
        let parse = |list: &str| {
            let list = list.split(|c: char| !c.is_ascii_digit() && c != ',').next().unwrap_or_default();
            list.split(',').map_while(|id| id.parse().ok()).collect()
        };
        Self { visible: visible.filter(|list| !list.is_empty()).map(parse), on_host }
    }

    /// The host's number for `id`. `current` is the thread's last choice, as a user's number.
    pub fn resolve(&self, id: DeviceId, current: Option<u32>) -> Option<u32> {
        let visible = |user: u32| self.visible.as_ref().map_or(Some(user), |list| list.get(user as usize).copied());
        let logical = match id {
            DeviceId::Unknown => return None,
            DeviceId::Current => visible(current?)?,
            DeviceId::User(user) => visible(user)?,
            DeviceId::Logical(logical) => logical,
        };
        let Some(pairs) = &self.on_host else { return Some(logical) };
        pairs.iter().find(|(known, _)| *known == logical).map(|(_, on_host)| *on_host)
    }
}

/// The pairs of logical and host numbers, from the text of [`NAMESPACE_TABLE`], for the namespace whose first
/// process `is_in_namespace`.
pub fn namespace_devices(table: &str, is_in_namespace: impl Fn(u32) -> bool) -> Option<Vec<(u32, u32)>> {
    let pair = |line: &str| {
        let mut numbers = line.split_whitespace().map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    table.split("ns_id ").find_map(|entry| {
        let root = entry.split_whitespace().skip_while(|word| *word != "root_tgid").nth(1)?.parse().ok()?;
        is_in_namespace(root).then(|| entry.lines().skip(1).filter_map(pair).collect())
    })
}
