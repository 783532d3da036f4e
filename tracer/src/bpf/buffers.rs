//! Reading records from the ring buffer, or from a perf buffer for each CPU.

use std::ops::ControlFlow;

use anyhow::{Context as _, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{
        Array, MapData, PerfEventArray, RingBuf,
        perf::{PerfEvent, PerfEventArrayBuffer},
    },
};
use rustix::param::page_size;

use super::{Variant, maps::take};
use crate::host;

/// A perf buffer must have room for a stack, and for some events after it.
const SMALLEST_PER_CPU: u32 = 128 << 10;

pub(super) struct Sizes {
    /// The CPUs that each get a buffer; none for the ring buffer.
    cpus: Vec<u32>,
    possible_cpus: u32,
    pub each: u32,
}

/// Shares `total` between `buffers`. Each is a power of two, and at least a page.
fn size_of_each(total: u32, buffers: usize, page_bytes: u32) -> u32 {
    let share = (total / buffers.max(1) as u32).max(SMALLEST_PER_CPU).max(page_bytes);
    1 << share.ilog2()
}

impl Sizes {
    pub fn plan(variant: Variant, total: u32) -> Result<Self> {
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
    buffer: PerfEventArrayBuffer<MapData>,
    received: u64,
}

enum Transport {
    Ring(RingBuf<MapData>),
    PerCpu { buffers: Vec<CpuBuffer>, received: Array<MapData, u64>, joined: Vec<u8> },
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
            let mut array: PerfEventArray<MapData> = take(loaded, "RECORDS")?;
            let pages = sizes.each as usize / page_size();
            let open = |&cpu: &u32| Ok(CpuBuffer { cpu, buffer: array.open(cpu, Some(pages))?, received: 0 });
            let buffers = sizes.cpus.iter().map(open).collect::<Result<_>>().context("cannot open the perf buffers")?;
            Transport::PerCpu { buffers, received: take(loaded, "RECEIVED")?, joined: Vec::new() }
        };
        Ok(Self { transport, total_bytes: u64::from(sizes.each) * sizes.cpus.len().max(1) as u64 })
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// Gives `take` the records of each buffer in turn, until the buffer is empty or `take` has had enough of it.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8]) -> ControlFlow<()>) {
        match &mut self.transport {
            Transport::Ring(ring) => while ring.next().is_some_and(|record| take(&record).is_continue()) {},
            Transport::PerCpu { buffers, received, joined } => {
                for CpuBuffer { cpu, buffer, received: count } in buffers.iter_mut().filter(|cpu| cpu.buffer.readable())
                {
                    // The kernel side counts its own losses, event by event.
                    let _ = buffer.try_fold((), |(), event| {
                        let PerfEvent::Sample { head, tail } = event else { return ControlFlow::Continue(()) };
                        // The kernel pads each record with four bytes.
                        *count += (head.len() + tail.len()) as u64 & !7;
                        if tail.is_empty() {
                            return take(head);
                        }
                        joined.clear();
                        joined.extend_from_slice(head);
                        joined.extend_from_slice(tail);
                        take(joined)
                    });
                    let _ = received.set(*cpu, *count, 0);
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
                let each = size_of_each(128 << 20, cpus, page_bytes);
                assert!(each as usize * cpus <= 128 << 20, "{cpus} CPUs");
                assert!(each.is_multiple_of(page_bytes) && (each / page_bytes).is_power_of_two());
            }
        }
        assert_eq!(size_of_each(128 << 20, 320, 64 << 10), 256 << 10);
    }
}
