//! The kernel side, as user space sees it: loading it, attaching it, steering it and reading from it.

mod buffers;
mod calibrate;
mod maps;
mod object;
mod programs;
pub mod seccomp;
mod syscall;

use std::{io, os::fd::OwnedFd};

use anyhow::{Context as _, Result, anyhow, bail};
use aya::{Ebpf, EbpfLoader, programs::RawTracePoint};
use aya_log::EbpfLogger;
pub use buffers::Buffers;
pub use maps::Control;
use memscope_analysis::Bytes;
use memscope_common::Settings;
pub use object::Variant;
use object::{Object, UserReads};
pub use programs::{Attachment, Links, Point, Programs, Scope};
use rustix::process::{Resource, geteuid};

use crate::{cli::BpfChoice, host};

/// Loaded programs that have passed their self-test.
pub struct Kernel {
    pub variant: Variant,
    pub programs: Programs,
    pub control: Control,
    pub buffers: Buffers,
    pub rest: Resident,
}

/// What must stay loaded for as long as the probes are in.
pub struct Resident {
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    /// Holds the tracepoints' links, and the maps that user space does not use.
    _loaded: Ebpf,
}

impl Kernel {
    /// Loads the best programs that this kernel accepts. `settings` lacks what is measured here.
    pub fn load(choice: BpfChoice, buffer_bytes: Option<u32>, settings: Settings) -> Result<Self> {
        // Kernels before 5.11 charge maps to this limit. Later ones do not, and may refuse to raise it.
        host::raise_limit(Resource::Memlock);
        host::raise_limit(Resource::Nofile);
        check_permission()?;

        let modern = [(Variant::Modern, Attachment::Batched), (Variant::Modern, Attachment::OneByOne)];
        let legacy =
            [UserReads::AnyAddress, UserReads::UserOnly].map(|reads| (Variant::Legacy(reads), Attachment::OneByOne));
        let attempts = match choice {
            BpfChoice::Auto => [modern, legacy].concat(),
            BpfChoice::Modern => modern.to_vec(),
            BpfChoice::Legacy => legacy.to_vec(),
        };
        let mut failures = Vec::new();
        for (variant, attachment) in attempts {
            match Self::try_load(variant, attachment, buffer_bytes, settings) {
                Ok(kernel) => {
                    log::debug!(
                        "loaded {variant}, with {attachment} and {} of buffers",
                        Bytes(kernel.buffers.total_bytes())
                    );
                    return Ok(kernel);
                }
                Err(error) => {
                    log::debug!("cannot use {variant} with {attachment}: {error:#}");
                    failures.push(error);
                }
            }
        }
        // The plainest attempt that was made on each kind of kernel says most about what this one lacks.
        let cause = failures.swap_remove(if choice == BpfChoice::Modern { 1 } else { failures.len() - 2 });
        bail!(
            "this kernel cannot run the probes: {cause:#}; it needs CONFIG_BPF_EVENTS and CONFIG_UPROBE_EVENTS, and a \
             container needs --privileged; --verbose shows each attempt"
        )
    }

    fn try_load(
        variant: Variant,
        attachment: Attachment,
        buffer_bytes: Option<u32>,
        mut settings: Settings,
    ) -> Result<Self> {
        let sizes = buffers::Sizes::plan(variant, buffer_bytes)?;
        let is_verbose = log::log_enabled!(log::Level::Debug);
        let log_level = if is_verbose { u8::MAX } else { 0 };
        let mut loader = EbpfLoader::new();
        loader.btf(None).override_global(aya_log::LEVEL, &log_level, false);
        sizes.configure(&mut loader);
        let mut loaded = loader.load(variant.bytes()).context("cannot create the maps")?;

        let object = Object::link(variant, &loaded)?;
        let programs = Programs::load(object, attachment, &mut loaded)?;
        let mut control = Control::take(&mut loaded)?;
        // Creating it takes the map, so only after every program has been linked to that.
        let logger = (is_verbose && variant == Variant::Modern).then(|| EbpfLogger::init(&mut loaded)).transpose()?;
        settings.kernel = calibrate::measure(&programs, &mut control)?;
        settings.buffer_bytes = sizes.each.into();
        // The log goes into bug reports, which should not hold kernel addresses.
        log::debug!("measured {:x?}", memscope_common::KernelLayout { namespace: 0, ..settings.kernel });
        control.configure(settings)?;

        for (name, tracepoint) in [("task_forked", "sched_process_fork"), ("task_exited", "sched_process_exit")] {
            let program: &mut RawTracePoint = loaded.program_mut(name).context("a program is missing")?.try_into()?;
            program.load().with_context(|| format!("cannot load {name}"))?;
            program.attach(tracepoint).with_context(|| format!("cannot attach to {tracepoint}"))?;
        }
        let buffers = Buffers::open(&mut loaded, &sizes)?;
        let mut rest = Resident { logger, _loaded: loaded };
        rest.flush_log();
        Ok(Self { variant, programs, control, buffers, rest })
    }
}

impl Resident {
    /// Passes the BPF programs' messages to the log.
    pub fn flush_log(&mut self) {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
    }
}

/// Tells "not allowed" from "not there" before anything more involved can fail.
fn check_permission() -> Result<()> {
    let result: io::Result<OwnedFd> = syscall::load_trivial_probe();
    match result.map(drop).map_err(|error| (error.raw_os_error(), error)) {
        Ok(()) => Ok(()),
        Err((Some(libc::EPERM | libc::EACCES), _)) if !geteuid().is_root() => {
            Err(anyhow!("no permission to load BPF programs; run this as root, with sudo"))
        }
        Err((Some(libc::EPERM | libc::EACCES), _)) => Err(anyhow!(
            "no permission to load BPF programs, even as root: capabilities, seccomp or kernel lockdown forbid it; \
             run this on the host, or in a container started with --privileged"
        )),
        Err((_, error)) => Err(anyhow!(
            "this kernel has no BPF for probes ({error}); use Linux 4.19 or later built with CONFIG_BPF_SYSCALL and \
             CONFIG_BPF_EVENTS, outside any sandbox that hides them"
        )),
    }
}
