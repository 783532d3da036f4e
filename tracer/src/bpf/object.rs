//! The compiled programs, which `cargo xtask ebpf` builds from `tracer-ebpf`.

use std::{
    fmt,
    os::fd::{AsFd as _, AsRawFd as _, OwnedFd},
};

use anyhow::{Context as _, Result};
use aya::{Ebpf, maps::Map};
use aya_obj::generated::bpf_insn;
use memscope_common::{SITE_ID_PLACEHOLDER, USER_READ_MARK};

use super::syscall;

const MOVE_IMMEDIATE: u8 = 0xb7;
const CALL: u8 = 0x85;
const PROBE_READ_USER: i32 = 112;

macro_rules! object {
    ($kind:literal) => {{
        #[cfg(target_arch = "x86_64")]
        let bytes = aya::include_bytes_aligned!(concat!("../../bpf/x86_64-", $kind, ".o"));
        #[cfg(target_arch = "aarch64")]
        let bytes = aya::include_bytes_aligned!(concat!("../../bpf/aarch64-", $kind, ".o"));
        bytes
    }};
}

/// Which build of the programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Modern,
    Legacy(UserReads),
}

/// The helper that the legacy programs read user memory with. On some arm64 kernels the one that 4.19 has cannot,
/// and the vendor has backported the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserReads {
    AnyAddress,
    UserOnly,
}

impl Variant {
    pub(super) fn bytes(self) -> &'static [u8] {
        match self {
            Self::Modern => object!("modern"),
            Self::Legacy(_) => object!("legacy"),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Modern => "the modern programs (ring buffer)",
            Self::Legacy(UserReads::AnyAddress) => "the legacy programs (perf buffers, bpf_probe_read)",
            Self::Legacy(UserReads::UserOnly) => "the legacy programs (perf buffers, bpf_probe_read_user)",
        })
    }
}

/// The programs' instructions, linked to maps that aya has made.
pub struct Object {
    variant: Variant,
    parsed: aya_obj::Object,
}

impl Object {
    pub fn link(variant: Variant, loaded: &Ebpf) -> Result<Self> {
        let mut parsed = aya_obj::Object::parse(variant.bytes())?;
        let definitions = std::mem::take(&mut parsed.maps);
        let maps = definitions.iter().filter_map(|(name, definition)| match loaded.map(name)? {
            Map::Array(data)
            | Map::HashMap(data)
            | Map::LruHashMap(data)
            | Map::PerfEventArray(data)
            | Map::ProgramArray(data)
            | Map::RingBuf(data) => Some((name.as_str(), data.fd().as_fd().as_raw_fd(), definition)),
            _ => None,
        });
        let code_sections = parsed.functions.keys().map(|(section, _)| *section).collect();
        parsed.relocate_maps(maps, &code_sections)?;
        Ok(Self { variant, parsed })
    }

    /// Loads one program. `site` is for `enter_numbered`.
    pub fn load(&self, name: &str, site: u32, is_batched: bool) -> Result<OwnedFd> {
        let mut code = instructions(&self.parsed, name).context("a program is missing")?.to_vec();
        patch(&mut code, site, self.variant);
        let load = |log: &mut [u8]| syscall::load_probe(name, &code, &self.parsed.license, is_batched, log);
        let loaded = load(&mut []).inspect_err(|_| {
            if log::log_enabled!(log::Level::Debug) {
                let mut log = vec![0; 8 << 20];
                let _ = load(&mut log);
                let log = String::from_utf8_lossy(&log);
                let lines: Vec<&str> = log.trim_end_matches('\0').lines().collect();
                lines[lines.len().saturating_sub(20)..].iter().for_each(|line| log::debug!("verifier: {line}"));
            }
        });
        loaded.with_context(|| format!("cannot load {name}"))
    }
}

fn instructions<'a>(object: &'a aya_obj::Object, name: &str) -> Option<&'a [bpf_insn]> {
    Some(&object.functions.get(&object.programs.get(name)?.function_key())?.instructions)
}

fn patch(code: &mut [bpf_insn], site: u32, variant: Variant) {
    let mut follows_mark = false;
    for instruction in code {
        let moves = |value| (instruction.code, instruction.imm) == (MOVE_IMMEDIATE, value);
        let is_mark = moves(USER_READ_MARK);
        if moves(SITE_ID_PLACEHOLDER) {
            instruction.imm = site as i32;
        } else if follows_mark && instruction.code == CALL && variant == Variant::Legacy(UserReads::UserOnly) {
            instruction.imm = PROBE_READ_USER;
        }
        follows_mark = is_mark;
    }
}

#[cfg(test)]
#[path = "object_tests.rs"]
mod tests;
