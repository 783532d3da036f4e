//! Getting hold of the targets.

use std::{env, path::PathBuf};

use anyhow::{Context as _, Result, bail, ensure};

use super::tracker::Tracker;
use crate::{
    cli::RecordOptions,
    host::{caller, process, signals::Signals},
    target::{
        Root,
        launch::{self, Held},
        predict::{self, Setting},
    },
};

/// What `--library` names, as `root` sees it.
fn named_libraries(options: &RecordOptions, root: &Root) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in &options.library {
        let found = predict::named_files(root, &std::path::absolute(path)?);
        ensure!(
            !found.is_empty(),
            "--library {} has no library; give a .so file or its directory, as the target sees it",
            path.display()
        );
        files.extend(found);
    }
    Ok(files)
}

/// Probes running processes and their descendants.
pub fn attach(tracker: &mut Tracker, pids: &[u32], options: &RecordOptions) -> Result<()> {
    const MAX_ROUNDS: usize = 8;
    let mut new = pids.to_vec();
    // Children that are born meanwhile are found by the next round, or by the news.
    for _ in 0..MAX_ROUNDS {
        for &pid in &new {
            tracker.prober.prefer_own(pid);
            tracker.adopt(pid, true);
        }
        let known = tracker.running_pids();
        new = if options.no_follow { Vec::new() } else { process::descendants(pids) };
        new.retain(|pid| !known.contains(pid));
        if new.is_empty() {
            break;
        }
    }
    let mut may_load_more = options.wait;
    for pid in tracker.running_pids() {
        let Some(image) = tracker.current(pid).map(|subject| subject.image.clone()) else { continue };
        if pids.contains(&pid) {
            tracker.anticipate(pid, &named_libraries(options, &image.root)?);
        }
        if image.may_load_more() {
            may_load_more = true;
            let mut files = Setting::of(pid, image.root.clone()).predict().files;
            files.retain(|file| image.libraries().all(|library| library.path.file_name() != file.file_name()));
            tracker.anticipate(pid, &files);
        }
    }
    if !tracker.has_seen_runtime {
        let problem = no_runtime(pids, options.no_follow);
        ensure!(!options.is_snapshot, "{problem}");
        if !may_load_more && !tracker.prober.is_expecting() {
            bail!("{problem}, or add --wait if it will load one");
        }
        crate::terminal::line(format_args!("warning: {problem}; waiting in case it loads one"));
    }
    Ok(())
}

/// Says that no target has a library to probe, and what to try.
pub fn no_runtime(pids: &[u32], no_follow: bool) -> String {
    let list = list(pids);
    match process::descendants(pids).as_slice() {
        children @ [_, ..] if no_follow => {
            format!(
                "no CANN library is loaded in {list}; its children ({}) may do the work, so leave out --no-follow",
                self::list(children)
            )
        }
        _ => format!("no CANN library is loaded in {list}; give the pid that `npu-smi info` shows"),
    }
}

/// As in "pid 7" or "pids 7, 8 and 30 more".
pub fn list(pids: &[u32]) -> String {
    let (shown, rest) = pids.split_at(pids.len().min(8));
    let shown = shown.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
    let rest = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    format!("pid{} {shown}{rest}", if pids.len() == 1 { "" } else { "s" })
}

/// Where a command is to run.
pub fn command_setting(options: &RecordOptions, root: Root) -> Result<Setting> {
    let words: Vec<_> = options.command.iter().map(|word| word.to_string_lossy()).collect();
    let directory = env::current_dir().context("cannot find the current directory; change to one that exists")?;
    Ok(Setting { root, directory, environment: caller::environment(), command: words.join(" ") })
}

/// Forks the command, and probes what it is likely to load.
pub fn launch(tracker: &mut Tracker, setting: &Setting, options: &RecordOptions, signals: &Signals) -> Result<Held> {
    let prediction = setting.predict();
    let files = [named_libraries(options, &setting.root)?, prediction.files].concat();
    let (program, arguments) = options.command.split_first().context("there is no command")?;
    let held = launch::hold(program, arguments, &setting.environment, &signals.ignored)?;
    tracker.adopt(held.pid, false);
    if let Some(subject) = tracker.current(held.pid) {
        subject.followed.python = prediction.python.map(|version| version.layout).unwrap_or_default();
        subject.image.take_environment(&setting.environment);
    }
    tracker.anticipate(held.pid, &files);
    Ok(held)
}
