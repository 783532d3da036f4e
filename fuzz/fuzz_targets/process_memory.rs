//! The readers of a process's Python objects and of torch_npu's tables.
#![no_main]

use std::{
    io,
    time::{Duration, Instant},
};

use memscope_allocators::{
    pytorch::Survey,
    torch_npu::census::{Reading, Seen, device_allocators},
};
use memscope_ledger::Layer;
use memscope_symbols::{
    Architecture, Memory, ReadAt,
    python::{
        VERSIONS,
        heap::{Heap, Referrer},
    },
};

const LIMIT: Duration = Duration::from_millis(100);

/// The input, repeated over the address space, so that every pointer leads somewhere.
struct Repeated<'a>(&'a [u8]);

impl ReadAt for Repeated<'_> {
    fn fill_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let start = (position as usize).checked_rem(self.0.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
        buffer.iter_mut().zip(self.0[start..].iter().chain(self.0.iter().cycle())).for_each(|(to, from)| *to = *from);
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, u8, u64, u64, &[u8])| {
    let (reader, version, address, code, bytes) = input;
    let (memory, version) = (Repeated(bytes), &VERSIONS[usize::from(version) % VERSIONS.len()]);
    let deadline = Instant::now() + LIMIT;
    match reader {
        // This one sets up a large cache, and so is tried seldom.
        0 => drop(Survey::take(&memory, version, address, LIMIT).map(Survey::labels)),
        1..128 => {
            let mut heap = Heap::new(Memory::direct(&memory, deadline), version);
            for referrer in [Referrer::Object(address), Referrer::Frame { address, code }] {
                for (link, object) in heap.references(referrer).into_iter().take(16) {
                    let texts = [heap.name_of(link), heap.text(object)];
                    assert!(texts.iter().flatten().all(|text| text.len() < 8192));
                }
            }
        }
        _ => {
            let allocators = [device_allocators(&memory, code, deadline), vec![address]].concat();
            if let Ok(reading) = Reading::take(&memory, Architecture::X86_64, &allocators, deadline) {
                let _ = reading.reconcile(&Seen { events: &[], layers: &[Layer::Driver, Layer::Pool] }, Some);
            }
        }
    }
});
