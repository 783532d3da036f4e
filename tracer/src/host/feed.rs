//! The kernel's running account of forks, execs, exits and executable mappings, as `perf record` reads it. It
//! needs no probe, and it still tells what a process mapped once the process is gone.

use std::{
    ffi::OsStr,
    os::{
        fd::{AsRawFd as _, BorrowedFd},
        unix::ffi::OsStrExt as _,
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use perf_event::{Builder, Clock, SampleFlag, Sampler, events::Software};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{clock, process::Mapping};

/// Shared between the CPUs, each of which gets from 64 KiB to 1 MiB.
const TOTAL_BYTES: usize = 20 << 20;

const RECORD_LOST: u32 = 2;
const RECORD_COMM: u32 = 3;
const RECORD_EXIT: u32 = 4;
const RECORD_FORK: u32 = 7;
const RECORD_MMAP2: u32 = 10;
const COMM_IS_EXEC: u16 = 1 << 13;

#[derive(Debug, PartialEq, Eq)]
pub enum News {
    Fork {
        parent: u32,
        child: u32,
    },
    Exec {
        pid: u32,
        name: String,
    },
    /// One of its threads, at least.
    Exit {
        pid: u32,
        is_first_thread: bool,
    },
    Map {
        pid: u32,
        mapping: Mapping,
    },
    /// A buffer overflowed.
    Lost,
}

pub struct Feed {
    buffers: Vec<Sampler>,
    /// Read, but later than the moment at which that reading began.
    early: Vec<(u64, News)>,
}

fn size_of_each(cpus: usize, page_bytes: usize) -> usize {
    1 << (TOTAL_BYTES / cpus).clamp(64 << 10, 1 << 20).max(page_bytes).ilog2()
}

impl Feed {
    pub fn open() -> Result<Self> {
        let open_all = || {
            let cpus = super::online_cpus()?;
            let bytes = size_of_each(cpus.len(), rustix::param::page_size());
            let open = |&cpu: &u32| {
                let mut builder = Builder::new(Software::DUMMY);
                builder.any_pid().one_cpu(cpu as usize).enabled(true).wakeup_watermark(1);
                builder.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
                builder.sample_id_all(true).sample(SampleFlag::TIME).clockid(Clock::MONOTONIC);
                builder.build()?.sampled(bytes)
            };
            cpus.iter().map(open).collect::<std::io::Result<_>>()
        };
        let buffers = open_all().map_err(|error| {
            anyhow!("cannot watch for new processes and libraries: {error}; run this as root, and in a container use --privileged")
        })?;
        Ok(Self { buffers, early: Vec::new() })
    }

    /// Sleeps until there is news, a signal arrives or `timeout` has passed.
    pub fn wait(&self, timeout: Duration) {
        // SAFETY: each buffer keeps its descriptor open for as long as `self` is borrowed.
        let borrow = |buffer: &Sampler| unsafe { BorrowedFd::borrow_raw(buffer.as_raw_fd()) };
        let mut watched: Vec<_> =
            self.buffers.iter().map(|b| PollFd::from_borrowed_fd(borrow(b), PollFlags::IN)).collect();
        let _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
    }

    /// A moment, and all news up to it, in order. What came later waits, since its cause may be in a buffer that
    /// had already been read.
    pub fn read(&mut self) -> (u64, Vec<(u64, News)>) {
        const MAX_RECORDS: usize = 1 << 16;
        let until = clock::now();
        for buffer in &mut self.buffers {
            for _ in 0..MAX_RECORDS {
                let Some(record) = buffer.next_record() else { break };
                self.early.extend(parse(record.ty(), record.misc(), &record.to_contiguous()));
            }
        }
        self.early.sort_by_key(|(time, _)| *time);
        let later = self.early.split_off(self.early.partition_point(|(time, _)| *time <= until));
        (until, std::mem::replace(&mut self.early, later))
    }
}

fn parse(kind: u32, misc: u16, body: &[u8]) -> Option<(u64, News)> {
    let (body, time) = body.split_last_chunk()?;
    let int = |offset: usize| body.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes);
    let long = |offset: usize| body.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes);
    let text = |offset: usize| body.get(offset..)?.split(|&byte| byte == 0).next();
    let pid = int(0)?;
    let news = match kind {
        RECORD_LOST => News::Lost,
        // Otherwise it is a new thread.
        RECORD_FORK if Some(pid) == int(8) => News::Fork { parent: int(4)?, child: pid },
        RECORD_EXIT => News::Exit { pid, is_first_thread: Some(pid) == int(8) },
        RECORD_COMM if misc & COMM_IS_EXEC != 0 => {
            News::Exec { pid, name: String::from_utf8_lossy(text(8)?).into_owned() }
        }
        RECORD_MMAP2 => {
            let (start, path) = (long(8)?, OsStr::from_bytes(text(64)?).into());
            let end = start.checked_add(long(16)?)?;
            News::Map { pid, mapping: Mapping { start, end, offset: long(24)?, inode: long(40)?, path } }
        }
        _ => return None,
    };
    Some((u64::from_ne_bytes(*time), news))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_stay_within_the_total_at_320_cpus() {
        for page_bytes in [4 << 10, 64 << 10] {
            assert_eq!(size_of_each(320, page_bytes) * 320, 20 << 20);
            assert_eq!(size_of_each(2, page_bytes), 1 << 20);
        }
    }
}
