//! The user who ran `sudo`.

use std::{
    env,
    ffi::{CStr, CString, OsStr, OsString},
    mem,
    os::unix::ffi::OsStringExt as _,
    ptr,
};

use memscope_store::Owner;

use super::process::{self, Environment};

/// Variables that sudo sets to root's values.
const REPLACED: [&str; 6] = ["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "USER"];

/// `None` unless an ordinary user ran this through sudo.
pub fn owner() -> Option<Owner> {
    let id = |name| env::var(name).ok()?.parse().ok().filter(|&id| id != u32::MAX);
    let owner = Owner { uid: id("SUDO_UID")?, gid: id("SUDO_GID")? };
    (rustix::process::geteuid().is_root() && owner.uid != 0).then_some(owner)
}

/// All of their groups. Access to an NPU usually comes with one.
pub fn groups(owner: Owner) -> Vec<u32> {
    let Some(name) = env::var_os("SUDO_USER").and_then(|name| CString::new(name.into_vec()).ok()) else {
        return vec![owner.gid];
    };
    let mut groups = vec![0; 1 << 16];
    let mut count = groups.len() as libc::c_int;
    // SAFETY: `name` ends in a zero, and `groups` has room for `count` ids.
    let found = unsafe { libc::getgrouplist(name.as_ptr(), owner.gid, groups.as_mut_ptr(), &raw mut count) };
    groups.truncate(found.max(0) as usize);
    groups
}

/// The environment in which they typed the command. sudo strips `LD_LIBRARY_PATH`, `PYTHONPATH` and the rest, and
/// a job needs them, but sudo's own process still shows what it was given. The command runs as that same user, so
/// this gives them nothing new.
pub fn environment() -> Environment {
    let ours: Environment = env::vars_os().collect();
    let Some(mut theirs) = sudo_process().and_then(process::environment) else {
        return ours.into_iter().chain(owner().into_iter().flat_map(identity_variables)).collect();
    };
    let is_sudos =
        |name: &OsStr| name.as_encoded_bytes().starts_with(b"SUDO_") || REPLACED.iter().any(|own| name == *own);
    // What is left of ours was kept by sudo, or set on its command line.
    theirs.extend(ours.into_iter().filter(|(name, _)| !is_sudos(name)));
    theirs
}

/// After `sudo -i` the shell's environment is the one meant, except that it describes root.
fn identity_variables(owner: Owner) -> Vec<(OsString, OsString)> {
    let mut text = vec![0; 1 << 16];
    // SAFETY: zeroes are a valid `passwd`; `text` has the length given; on success the strings are in it.
    unsafe {
        let (mut entry, mut found) = (mem::zeroed::<libc::passwd>(), ptr::null_mut());
        libc::getpwuid_r(owner.uid, &raw mut entry, text.as_mut_ptr(), text.len(), &raw mut found);
        let variables = [("HOME", entry.pw_dir), ("USER", entry.pw_name), ("LOGNAME", entry.pw_name)];
        let known = variables.into_iter().filter(|(_, value)| !found.is_null() && !value.is_null());
        known
            .map(|(name, value)| (name.into(), OsString::from_vec(CStr::from_ptr(value).to_bytes().to_vec())))
            .collect()
    }
}

fn sudo_process() -> Option<u32> {
    let caller: u32 = env::var("SUDO_UID").ok()?.parse().ok()?;
    let parent = process::status(std::process::id())?.parent;
    let is_sudo = matches!(process::status(parent)?.name.as_str(), "sudo" | "sudo-rs");
    let runs_as_caller = caller == 0 || owner().is_some();
    (is_sudo && runs_as_caller).then_some(parent)
}
