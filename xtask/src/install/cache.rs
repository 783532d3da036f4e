//! The one directory, outside the checkout, that holds everything big.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{create_dir, remove_dir, step, write};

/// `$MEMSCOPE_CACHE`, or else `memscope-trace` in the user's cache directory.
pub fn root() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let root = variable("MEMSCOPE_CACHE").or_else(|| Some(user_cache?.join("memscope-trace")));
    Ok(std::path::absolute(root.context("there is no home directory to cache downloads in; set MEMSCOPE_CACHE")?)?)
}

/// The cache's directory `name`, which `install` creates unless an earlier run finished doing so.
pub fn entry(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    entry_in(&root()?, name, |_| true, install)
}

/// Like [`entry`], for a directory that must be made again whenever `recipe` changes.
pub fn entry_from(name: &str, recipe: &[u8], install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let is_current = |path: &Path| fs::read(path.join(".recipe")).is_ok_and(|used| used == recipe);
    entry_in(&root()?, name, is_current, |path| {
        install(path)?;
        write(&path.join(".recipe"), recipe)
    })
}

// Python environments hold their own path, so they cannot be built aside and renamed. A marker beside the
// directory tells a finished install from an interrupted one instead.
fn entry_in(
    root: &Path,
    name: &str,
    is_current: impl FnOnce(&Path) -> bool,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let path = root.join(name);
    let state = root.join(".state");
    let state_file = |suffix| state.join(format!("{}.{suffix}", name.replace('/', "-")));
    create_dir(&state)?;
    let lock = File::create(state_file("lock")).with_context(|| format!("cannot write in {}", state.display()))?;
    lock.lock()?;

    let unfinished = state_file("unfinished");
    if unfinished.exists() || !path.exists() || !is_current(&path) {
        write(&unfinished, "")?;
        remove_dir(&path)?;
        path.parent().map_or(Ok(()), create_dir)?;
        step(&format!("install {}", path.display()), || install(&path))?;
        fs::remove_file(&unfinished)?;
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn an_install_is_redone_only_when_interrupted_or_outdated() {
        let root = env::temp_dir().join(format!("xtask-cache-{}", std::process::id()));
        let leave = |file: &'static str| move |path: &Path| write(&path.join(file), "");

        let interrupted = entry_in(&root, "tool", |_| true, |path| leave("half")(path).and_then(|()| bail!("stop")));
        assert!(interrupted.is_err());

        let path = entry_in(&root, "tool", |_| true, leave("first")).unwrap();
        assert!(path.join("first").exists() && !path.join("half").exists());

        entry_in(&root, "tool", |_| true, leave("second")).unwrap();
        assert!(!path.join("second").exists());

        entry_in(&root, "tool", |_| false, leave("third")).unwrap();
        assert!(path.join("third").exists() && !path.join("first").exists());
        remove_dir(&root).unwrap();
    }
}
