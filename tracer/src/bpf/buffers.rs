//! Reading records from the ring buffer, or from a perf buffer for each CPU.

use std::{ops::ControlFlow, os::fd::AsRawFd as _};

use anyhow::{Context as _, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, Map, MapData, RingBuf},
};
use perf_event::{Builder, SampleFlag, Sampler, events::Software};
use rustix::param::page_size;

use super::{Variant, maps::take};
use crate::host;

/// A perf buffer must have room for a stack, and for some events after it.
const SMALLEST_PER_CPU: u32 = 128 << 10;

const USUAL_TOTAL: u32 = 128 << 20;
/// One busy thread has only its own CPU's buffer, so on a large host the usual total is too little.
const USUAL_PER_CPU: u32 = 2 << 20;
const LARGEST_TOTAL: u32 = 1 << 30;

const RECORD_SAMPLE: u32 = 9;

pub(super) struct Sizes {
    /// The CPUs that each get a buffer; none for the ring buffer.
    cpus: Vec<u32>,
    possible_cpus: u32,
    pub each: u32,
}

/// Shares `total` between `buffers`. Each is a power of two, and at least a page.
fn size_of_each(total: Option<u32>, buffers: usize, page_bytes: u32) -> u32 {
    let total = total.unwrap_or(USUAL_PER_CPU.saturating_mul(buffers as u32).clamp(USUAL_TOTAL, LARGEST_TOTAL));
    let share = (total / buffers.max(1) as u32).max(SMALLEST_PER_CPU).max(page_bytes);
    1 << share.ilog2()
}

impl Sizes {
    pub fn plan(variant: Variant, total: Option<u32>) -> Result<Self> {
        let cpus = if variant == Variant::Modern { Vec::new() } else { host::online_cpus()? };
        let possible_cpus = aya::util::nr_cpus().map_err(|(_, error)| error).context("cannot count the CPUs")? as u32;
        Ok(Self { each: size_of_each(total, cpus.len(), page_size() as u32), cpus, possible_cpus })
    }

    pub fn configure(&self, loader: &mut EbpfLoader<'_>) {
        if self.cpus.is_empty() {
            loader.map_max_entries("RECORDS", self.each);
        } else {
            loader.map_max_entries("SENT", self.possible_cpus).map_max_entries("RECEIVED", self.possible_cpus);
        }
    }
}

struct CpuBuffer {
    cpu: u32,
    buffer: Sampler,
    received: u64,
}

impl CpuBuffer {
    /// aya's own wake the reader at every record, which costs the target an interrupt, and nobody is waiting.
    fn open(cpu: u32, bytes: u32) -> std::io::Result<Self> {
        let mut builder = Builder::new(Software::BPF_OUTPUT);
        builder.any_pid().one_cpu(cpu as usize).exclude_kernel(false).exclude_hv(false).enabled(true);
        builder.sample(SampleFlag::RAW).sample_period(1).wakeup_watermark(bytes as usize);
        Ok(Self { cpu, buffer: builder.build()?.sampled(bytes as usize)?, received: 0 })
    }

    /// Says whether there was anything.
    fn drain(&mut self, take: &mut impl FnMut(u32, &[u8]) -> ControlFlow<()>) -> bool {
        let before = self.received;
        while let Some(record) = self.buffer.next_record() {
            // The kernel side counts its own losses, event by event.
            let sample = Some(record.to_contiguous()).filter(|_| record.ty() == RECORD_SAMPLE).unwrap_or_default();
            // Four bytes of length come before the record, and four of padding after.
            let Some(bytes) = sample.get(4..sample.len().saturating_sub(4)) else { continue };
            self.received += bytes.len() as u64;
            if take(self.cpu, bytes).is_break() {
                break;
            }
        }
        self.received != before
    }
}

enum Transport {
    Ring(RingBuf<MapData>),
    PerCpu { buffers: Vec<CpuBuffer>, received: Array<MapData, u64>, _events: Array<MapData, i32> },
}

pub struct Buffers {
    transport: Transport,
    total_bytes: u64,
}

impl Buffers {
    pub(super) fn open(loaded: &mut Ebpf, sizes: &Sizes) -> Result<Self> {
        let transport = if sizes.cpus.is_empty() {
            Transport::Ring(take(loaded, "RECORDS")?)
        } else {
            let Some(Map::PerfEventArray(events)) = loaded.take_map("RECORDS") else { bail!("a map is missing") };
            let mut events = Array::try_from(Map::Array(events))?;
            let mut buffers = Vec::new();
            for &cpu in &sizes.cpus {
                let buffer = CpuBuffer::open(cpu, sizes.each).context("cannot open the perf buffers")?;
                events.set(cpu, buffer.buffer.as_raw_fd(), 0)?;
                buffers.push(buffer);
            }
            Transport::PerCpu { buffers, received: take(loaded, "RECEIVED")?, _events: events }
        };
        Ok(Self { transport, total_bytes: u64::from(sizes.each) * sizes.cpus.len().max(1) as u64 })
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// Gives `take` the number and the records of each buffer in turn, until it is empty or `take` has had enough.
    pub fn drain(&mut self, mut take: impl FnMut(u32, &[u8]) -> ControlFlow<()>) {
        match &mut self.transport {
            Transport::Ring(ring) => while ring.next().is_some_and(|record| take(0, &record).is_continue()) {},
            Transport::PerCpu { buffers, received, .. } => {
                for buffer in buffers {
                    if buffer.drain(&mut take) {
                        let _ = received.set(buffer.cpu, buffer.received, 0);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perf_buffers_stay_within_the_total_on_any_host() {
        for page_bytes in [4 << 10, 16 << 10, 64 << 10] {
            for cpus in [1, 2, 96, 192, 320, 1024] {
                let each = size_of_each(Some(128 << 20), cpus, page_bytes);
                assert!(each as usize * cpus <= 128 << 20, "{cpus} CPUs");
                assert!(each.is_multiple_of(page_bytes) && (each / page_bytes).is_power_of_two());
            }
        }
        let usual_total = |cpus| size_of_each(None, cpus, 64 << 10) as usize * cpus;
        assert_eq!([1, 64, 320, 4096].map(usual_total), [128 << 20, 128 << 20, 640 << 20, 1 << 30]);
    }
}
