//! `memscope-trace doctor`: what works here, what does not, and what to do about it.

use std::{collections::BTreeSet, fmt::Display, process::ExitCode};

use anyhow::Result;
use memscope_allocators::{DeviceId, Role, cann};
use memscope_analysis::{Bytes, Printable};
use memscope_common::Settings;

use crate::{
    bpf::{Attachment, Kernel, Variant, seccomp},
    cli::DoctorOptions,
    host::{self, feed::Feed, process},
    record,
    target::{Image, Libraries, Library, Root, predict},
    terminal,
};

#[derive(Default)]
struct Findings {
    text: String,
    has_failed: bool,
}

impl Findings {
    fn add(&mut self, verdict: &str, message: impl Display) {
        self.text += &format!("  {verdict:<5}{}\n", Printable(&message.to_string()));
    }

    fn heading(&mut self, title: impl Display) {
        self.text += &format!("{}\n", Printable(&title.to_string()));
    }

    fn ok(&mut self, message: impl Display) {
        self.add("ok", message);
    }

    /// Recording works, with less.
    fn gap(&mut self, message: impl Display) {
        self.add("gap", message);
    }

    /// Recording does not work.
    fn fail(&mut self, message: impl Display) {
        self.has_failed = true;
        self.add("FAIL", message);
    }
}

pub fn run(options: &DoctorOptions) -> Result<ExitCode> {
    host::check_own_proc()?;
    let mut findings = Findings::default();
    let returns_are_safe = examine_host(options, &mut findings);
    if let Some(pid) = options.pid {
        findings.heading(format_args!("\npid {pid}: {}", process::command_line(pid).unwrap_or_default()));
        match process::find(pid) {
            Ok(pid) => examine_process(pid, options, returns_are_safe, &mut findings),
            Err(error) => findings.fail(error),
        }
    }
    terminal::print(|out| out.write_all(findings.text.as_bytes()))?;
    Ok(if findings.has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Says whether return probes are safe under seccomp.
fn examine_host(options: &DoctorOptions, findings: &mut Findings) -> bool {
    findings.heading(format_args!(
        "memscope-trace {} on Linux {}, {}, {} CPUs, {} pages",
        env!("CARGO_PKG_VERSION"),
        rustix::system::uname().release().to_string_lossy(),
        std::env::consts::ARCH,
        host::online_cpus().map_or(0, |cpus| cpus.len()),
        Bytes(rustix::param::page_size() as u64),
    ));
    let kernel = match Kernel::load(options.system.bpf, Some(1 << 20), Settings::default()) {
        Ok(kernel) => kernel,
        Err(error) => {
            findings.fail(format_args!("{error:#}"));
            return true;
        }
    };
    findings.ok(format_args!("BPF: {} load, a uprobe fires, and user memory can be read", kernel.variant));
    if kernel.variant != Variant::Modern {
        findings.gap("stacks stop at 64 KiB and 248 Python frames; Linux 5.10 lifts that");
    }
    match kernel.programs.attachment {
        Attachment::Batched => findings.ok("uprobes are attached in batches"),
        Attachment::OneByOne => {
            findings.gap("uprobes are attached one by one, so removing them takes seconds; Linux 6.10 has batches")
        }
    }
    match kernel.control.settings().kernel.namespace_level {
        0 => findings.ok("this is the host's pid namespace"),
        _ => findings
            .gap("this is a container's pid namespace, so only processes inside it can be traced; use --pid=host"),
    }
    match Feed::open() {
        Ok(_) => findings.ok("new processes and libraries can be followed"),
        Err(error) => findings.fail(error),
    }
    let returns_are_safe = seccomp::returns_are_safe(&kernel.programs);
    match &returns_are_safe {
        Ok(true) => findings.ok("return probes are safe under seccomp"),
        Ok(false) => {
            findings.gap("return probes kill processes under seccomp, so those get no driver layer; update the kernel")
        }
        Err(error) => findings.fail(format_args!("the seccomp self-test failed: {error:#}; please report this")),
    }
    let table = options.system.driver_proc.join(cann::NAMESPACE_TABLE);
    match std::fs::read(&table) {
        Ok(_) => findings.ok(format_args!("{} maps containers' device numbers to the host's", table.display())),
        Err(error) => findings.gap(format_args!(
            "{} cannot be read ({error}), so containers keep their own device numbers; check that the NPU driver is loaded",
            table.display()
        )),
    }
    returns_are_safe.unwrap_or(true)
}

fn describe(library: &Library) -> String {
    let apis = library.findings.probes.iter().filter(|probe| matches!(probe.role, Role::Api(_))).count();
    let others = library.findings.probes.iter().filter_map(|probe| match probe.role {
        Role::Api(_) => None,
        Role::TorchNpu(site) => Some(format!("pool {site:?} at {:#x}", probe.address)),
        Role::Backward => Some("the start of backward passes".to_owned()),
        Role::Marker(marker) => Some(format!("{} steps", marker.name)),
    });
    let parts: Vec<String> =
        (apis > 0).then(|| format!("{apis} CANN entry points")).into_iter().chain(others).collect();
    let build_id = library.elf.build_id().unwrap_or_else(|| "none".into());
    format!("{}: {} (build id {build_id})", library.path.display(), parts.join(", "))
}

fn examine_process(pid: u32, options: &DoctorOptions, returns_are_safe: bool, findings: &mut Findings) {
    let Some(root) = Root::of(pid) else { return findings.fail("it has just exited; give a running process") };
    let (mut image, mut libraries) = (Image::new(pid, root.clone()), Libraries::default());
    image.read_environment();
    for mapping in process::mappings(pid).unwrap_or_default() {
        if let (Err(error), true) = (image.map(&mapping, &mut libraries), predict::is_library(&mapping.path)) {
            findings.gap(format_args!(
                "{} cannot be traced: {error:#}; reinstall it if it is damaged",
                mapping.path.display()
            ));
        }
    }
    if let Some(id) = process::container_id(pid) {
        findings.ok(format_args!("it runs in container {id}"));
    }
    let mut levels = BTreeSet::new();
    for library in libraries.all() {
        let roles = || library.findings.probes.iter().map(|probe| probe.role);
        levels.extend(roles().filter_map(|role| if let Role::Api(api) = role { Some(api.level) } else { None }));
        if let Some(danger) = roles().find_map(|role| record::danger(&role, pid, returns_are_safe)) {
            findings.gap(format_args!("{} cannot be traced: {danger}", library.path.display()));
        } else if roles().next().is_some() {
            findings.ok(describe(library));
        }
        if let Some(Ok(version)) = library.interpreter.as_ref().map(|interpreter| &interpreter.version) {
            findings.ok(format_args!("{}: Python 3.{}", library.path.display(), version.layout.minor));
        }
        library.gaps().into_iter().for_each(|(_, message)| findings.gap(message));
        if library.elf.section_range(".eh_frame_hdr").is_none() {
            findings.gap(format_args!(
                "{} has no unwind tables, so stacks stop in it; rebuild it with them",
                library.path.display()
            ));
        }
    }
    if levels.last().is_some_and(|level| *level != memscope_allocators::api::Level::Driver) {
        findings.gap("the driver's library was not found, so sizes lack its padding and some modules are unknown; check that it is mounted");
    }
    if libraries.all().iter().any(|library| library.allocates()) {
        let devices = image.device_map(&options.system.driver_proc);
        let first = devices.resolve(DeviceId::User(0), None).map_or("unknown".into(), |device| device.to_string());
        return findings.ok(format_args!("its device 0 is the host's device {first}"));
    }
    let expected = predict::Setting::of(pid, root).predict().files.into_iter().find(|file| predict::is_library(file));
    match (process::descendants(&[pid]).as_slice(), expected.filter(|_| image.may_load_more())) {
        (children @ [_, ..], _) => {
            findings.gap(format_args!("no CANN library is loaded; examine its children, {}", record::list(children)))
        }
        (_, Some(file)) => findings
            .gap(format_args!("no CANN library is loaded yet; recording would probe {} beforehand", file.display())),
        _ => findings.fail(record::no_runtime(&[pid], false)),
    }
}
