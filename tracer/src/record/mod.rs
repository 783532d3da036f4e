//! A recording, from its options to its report.

mod collector;
mod decode;
mod journal;
mod namer;
mod prober;
mod raw_stack;
mod scribe;
mod start;
mod subject;
mod survey;
mod tracker;

use std::{
    io::{self, IsTerminal as _},
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context as _, Result, anyhow};
use memscope_analysis::Analyzer;
use memscope_common::Settings;
use memscope_ledger::{Named as _, Recording};
use memscope_store::TraceWriter;
pub use prober::danger;
pub use start::{list, no_runtime};

use self::{
    collector::Collector,
    journal::Journal,
    prober::{Policy, Prober},
    scribe::{Scribe, StatusStyle},
    survey::Surveyor,
    tracker::Tracker,
};
use crate::{
    bpf::{Kernel, Resident, seccomp},
    cli::{CallStack, ProbeScope, RecordOptions},
    host::{
        caller,
        clock::{self, WallClock},
        feed::Feed,
        process,
        signals::Signals,
    },
    target::{Root, launch::Running},
    terminal,
};

/// Removing more than this takes long enough to look like a hang.
const MANY_LINKS: usize = 64;

/// As a shell says it.
const COMMAND_NOT_FOUND: u8 = 127;
const COMMAND_CANNOT_RUN: u8 = 126;

pub fn run(options: RecordOptions) -> Result<ExitCode> {
    crate::host::check_own_proc()?;
    let mut pids = options.pid.iter().map(|&pid| process::find(pid)).collect::<Result<Vec<u32>>>()?;
    pids.sort_unstable();
    pids.dedup();
    let own_root = Root::of(std::process::id()).context("cannot read /proc; mount it")?;
    let setting = options.command.first().map(|_| start::command_setting(&options, own_root.clone())).transpose()?;
    if let (Some(setting), Some(program)) = (&setting, options.command.first().map(Path::new))
        && setting.find_program(program).is_none()
    {
        terminal::line(format_args!("error: {}: command not found; give its full path", program.display()));
        return Ok(COMMAND_NOT_FOUND.into());
    }

    let analyzer = Analyzer::new(options.analysis.options()?);
    let mut signals = Signals::watch()?;
    let (mut collector, mut resident) = prepare(&options, own_root)?;
    let held = match &setting {
        Some(setting) => Some(start::launch(collector.tracker(), setting, &options, &signals)?),
        None => start::attach(collector.tracker(), &pids, &options).map(|()| None)?,
    };
    let output = options.output.clone().unwrap_or_else(default_output);
    let scribe = open_trace(&output, &options, analyzer, collector.tracker().journal.clock)?;
    let targets = collector.tracker().running_pids();
    let attached = clock::now();
    targets.iter().try_for_each(|&pid| collector.tracker().follow(pid))?;
    if !options.no_census {
        let (limit, driver_proc) = (options.walk.walk_limit, options.system.driver_proc.clone());
        collector.surveyor = Some(Surveyor::start(collector.tracker(), attached, limit, driver_proc));
    }
    let user = caller::owner().filter(|_| held.is_some()).map(|owner| format!(", run as uid {},", owner.uid));
    let (targets, user) = (start::list(&targets), user.unwrap_or_default());
    terminal::line(format_args!("tracing {targets}{user} into {}; Ctrl-C stops it", output.display()));

    let mut command = match held.map(|held| held.release()).transpose() {
        Ok(command) => command,
        Err(error) => {
            terminal::line(format_args!("error: cannot run the command: {error}; check that it is an executable file"));
            scribe.finish()?;
            return Ok(
                if error.kind() == io::ErrorKind::NotFound { COMMAND_NOT_FOUND } else { COMMAND_CANNOT_RUN }.into()
            );
        }
    };
    // Busy targets would otherwise starve the one thread that empties the kernel's buffer.
    let _ = rustix::process::setpriority_process(None, -10);
    collect(&mut collector, &scribe, &mut resident, &mut signals, command.as_mut(), options.duration);
    finish_survey(&mut collector, &scribe, &mut signals, command.as_mut());

    let result = finish(collector, scribe, &pids, &options);
    let Some(mut command) = command else { return result };
    let own_code = result.inspect_err(|error| terminal::line(format_args!("error: {error:#}")));
    Ok(match wait(&mut command, &mut signals) {
        0 => own_code.unwrap_or(ExitCode::FAILURE),
        code => code.into(),
    })
}

fn prepare(options: &RecordOptions, own_root: Root) -> Result<(Collector, Resident)> {
    let CallStack { native, python } = options.call_stack;
    let settings = Settings {
        // Frames are seldom over 2 KiB each, and the interpreter may have one of its own under each Python frame.
        native_pages: if native == 0 { 0 } else { native.div_ceil(2).saturating_add(2).min(32) },
        python_frames: (python * 2 + u32::from(python != 0)).min(crate::cli::MAX_PYTHON_FRAMES),
        follow: (!options.no_follow).into(),
        ..Settings::default()
    };
    let Kernel { programs, control, buffers, rest, .. } =
        Kernel::load(options.system.bpf, options.buffer_size, settings)?;
    let returns_are_safe = seccomp::returns_are_safe(&programs)?;
    let feed = Feed::open()?;
    let mut journal = Journal::new(WallClock::new());
    let mut scope = options.probe_scope.or((!options.command.is_empty()).then_some(ProbeScope::Library));
    if !returns_are_safe && scope.replace(ProbeScope::Process) == Some(ProbeScope::Library) {
        let message = "on this kernel a return probe kills a process under seccomp, so only the targets are probed, and \
                       a new child is unseen for a moment; update the kernel";
        journal.warn(None, "probe_scope", message);
    }
    let policy = Policy { scope, layers: options.layers.clone(), call_stack: options.call_stack, returns_are_safe };
    let tracker = Tracker::new(control, Prober::new(programs, policy), journal, own_root);
    Ok((Collector::new(buffers, feed, tracker, options.system.driver_proc.clone()), rest))
}

fn default_output() -> PathBuf {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    format!("memscope-{}-{}", time.replace(['-', ':', 'Z'], "").replace('T', "-"), std::process::id()).into()
}

fn open_trace(output: &Path, options: &RecordOptions, analyzer: Analyzer, clock: WallClock) -> Result<Scribe> {
    let system = rustix::system::uname();
    let layers: Vec<_> = options.layers.iter().map(|layer| layer.name()).collect();
    let CallStack { native, python } = options.call_stack;
    let mode = if options.is_snapshot { "snapshot " } else { "" };
    let (layers, follow, census) = (layers.join(","), !options.no_follow, !options.no_census);
    let recording = Recording {
        ts_ns: clock.at(clock::now()),
        end_ts_ns: None,
        event_rows: None,
        host: system.nodename().to_string_lossy().into(),
        kernel: system.release().to_string_lossy().into(),
        architecture: std::env::consts::ARCH.into(),
        tool_version: env!("CARGO_PKG_VERSION").into(),
        options: format!("{mode}layers={layers} c={native} python={python} follow={follow} census={census}").into(),
    };
    let writer = TraceWriter::create(output, caller::owner(), recording.clone())?;
    let has_terminal = io::stderr().is_terminal() && options.command.is_empty();
    let style = if has_terminal { StatusStyle::Live } else { StatusStyle::Occasional };
    Ok(Scribe::start(writer, analyzer, recording, clock, python, style))
}

/// Records until the time is up, the last target has gone, a signal says so or the trace cannot be written.
fn collect(
    collector: &mut Collector,
    scribe: &Scribe,
    resident: &mut Resident,
    signals: &mut Signals,
    mut command: Option<&mut Running>,
    duration: Option<Duration>,
) {
    const LINGERING: Duration = Duration::from_secs(2);
    let started = Instant::now();
    let (mut was_asked_to_stop, mut command_ended, mut has_explained) = (false, None, false);
    while collector.round(scribe)
        && !collector.tracker().is_idle()
        && duration.is_none_or(|limit| started.elapsed() < limit)
    {
        resident.flush_log();
        for signal in signals.pending() {
            was_asked_to_stop |= signal.asks_to_stop();
            command.iter_mut().for_each(|command| command.forward(&signal));
        }
        // A command decides for itself what a signal means.
        if command.as_mut().is_some_and(|command| command.exit_code().is_none()) {
            continue;
        }
        if was_asked_to_stop {
            break;
        }
        if command.is_some() && !has_explained && command_ended.get_or_insert_with(Instant::now).elapsed() > LINGERING {
            let children = start::list(&collector.tracker().running_pids());
            terminal::line(format_args!(
                "memscope-trace: the command has exited and left {children} running; Ctrl-C stops recording"
            ));
            has_explained = true;
        }
    }
}

/// Goes on recording until the census and the last walks are done. Another Ctrl-C leaves the walks.
fn finish_survey(collector: &mut Collector, scribe: &Scribe, signals: &mut Signals, mut command: Option<&mut Running>) {
    collector.surveyor.iter_mut().for_each(|surveyor| surveyor.wind_up(&mut collector.interpreter.tracker));
    let mut is_in_haste = false;
    while collector
        .surveyor
        .as_ref()
        .is_some_and(|surveyor| surveyor.needs_events() || (surveyor.is_walking() && !is_in_haste))
        && collector.round(scribe)
    {
        for signal in signals.pending() {
            is_in_haste |= signal.asks_to_stop();
            command.iter_mut().for_each(|command| command.forward(&signal));
        }
    }
}

fn finish(mut collector: Collector, scribe: Scribe, pids: &[u32], options: &RecordOptions) -> Result<ExitCode> {
    collector.stop()?;
    let events = collector.interpreter.events;
    let has_census = collector.surveyor.as_ref().is_some_and(Surveyor::has_written_census);
    let mut tracker = collector.interpreter.tracker;
    for &pid in pids {
        if let Some((subject, _, journal)) = tracker.subject_at(pid, clock::now()).filter(|_| events == 0) {
            subject.announce(journal);
        }
    }
    let mut problem = (!tracker.has_seen_runtime).then(|| match pids {
        [] => {
            "the command loaded no CANN library; if a process that it did not start does the work, give that one's pid"
                .into()
        }
        pids => start::no_runtime(pids, options.no_follow),
    });
    let when = (clock::now(), None);
    if let Some(problem) = &problem {
        tracker.journal.note(when, None, "no_runtime", problem);
    } else if options.is_snapshot && !has_census {
        let message = format!(
            "no torch_npu pool was read in {}, and a snapshot sees nothing else; record with --pid to see what it \
             allocates from now on",
            start::list(pids)
        );
        tracker.journal.note(when, None, "no_events", problem.insert(message));
    } else if events == 0 && !options.is_snapshot {
        let message = "nothing was allocated or freed in the layers traced: the job was idle, or its pool was warm and made \
                       no driver call; record for longer, with --layers driver,pool";
        tracker.journal.note(when, None, "no_events", message);
    }
    scribe.send(tracker.journal.take_ready());

    let links = tracker.prober.into_links();
    if links.len() > MANY_LINKS {
        terminal::line(format_args!("memscope-trace: removing {} probes, which takes some seconds", links.len()));
    }
    let removing = std::thread::spawn(move || links.remove());
    let printed = scribe.finish().and_then(|report| terminal::print(|out| write!(out, "{report}")).map(|()| report));
    let _ = removing.join();
    let report = printed?;
    match problem.filter(|_| !pids.is_empty()) {
        Some(problem) => Err(anyhow!(problem)),
        None => Ok(options.analysis.exit_code(&report)),
    }
}

/// The recording may end before the command does.
fn wait(command: &mut Running, signals: &mut Signals) -> u8 {
    loop {
        signals.pending().for_each(|signal| command.forward(&signal));
        match command.exit_code() {
            Some(code) => return code,
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}
