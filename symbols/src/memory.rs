//! Following pointers through a running process, within a time limit.

use std::time::Instant;

use crate::ReadAt;

const PAGE: usize = 4096;
/// 64 MiB, of which only what is used is ever touched.
const CACHED_PAGES: usize = 16384;
const NO_PAGE: u64 = u64::MAX;
const READS_BETWEEN_CLOCK_CHECKS: u32 = 256;

/// A process's memory. Every read fails once the deadline has passed, which ends any loop that follows pointers.
pub struct Memory<'a> {
    source: &'a dyn ReadAt,
    deadline: Instant,
    is_late: bool,
    reads: u32,
    /// Which page each slot of `pages` holds. Empty if nothing is cached.
    numbers: Vec<u64>,
    pages: Vec<u8>,
}

impl<'a> Memory<'a> {
    /// Every read sees the process as it is at that moment.
    pub fn direct(source: &'a dyn ReadAt, deadline: Instant) -> Self {
        Self { source, deadline, is_late: false, reads: 0, numbers: Vec::new(), pages: Vec::new() }
    }

    /// Small objects share pages, so this is several times faster, but a read may see any moment since the last
    /// [`Memory::restart`].
    pub fn cached(source: &'a dyn ReadAt, deadline: Instant) -> Self {
        let (numbers, pages) = (vec![NO_PAGE; CACHED_PAGES], vec![0; CACHED_PAGES * PAGE]);
        Self { numbers, pages, ..Self::direct(source, deadline) }
    }

    /// Forgets what was read, and sets a new deadline.
    pub fn restart(&mut self, deadline: Instant) {
        self.numbers.fill(NO_PAGE);
        (self.deadline, self.is_late, self.reads) = (deadline, false, 0);
    }

    /// Whether a read has been refused for lack of time.
    pub fn is_late(&self) -> bool {
        self.is_late
    }

    fn fill(&mut self, mut buffer: &mut [u8], mut address: u64) -> Option<()> {
        let is_large = buffer.len() > PAGE;
        if is_large || self.reads.is_multiple_of(READS_BETWEEN_CLOCK_CHECKS) {
            self.is_late = Instant::now() >= self.deadline;
        }
        self.reads = self.reads.wrapping_add(1);
        // Callers may then add a field's offset to any address that they have read from.
        if self.is_late || address == 0 || address > i64::MAX as u64 {
            return None;
        }
        if is_large || self.numbers.is_empty() {
            return self.source.fill_at(buffer, address).ok();
        }
        while !buffer.is_empty() {
            let rest = &self.page(address / PAGE as u64)?[address as usize % PAGE..];
            let (part, later) = buffer.split_at_mut(rest.len().min(buffer.len()));
            part.copy_from_slice(&rest[..part.len()]);
            (address, buffer) = (address + part.len() as u64, later);
        }
        Some(())
    }

    fn page(&mut self, number: u64) -> Option<&[u8]> {
        let slot = number as usize % CACHED_PAGES;
        let page = &mut self.pages[slot * PAGE..][..PAGE];
        if self.numbers[slot] != number {
            self.numbers[slot] = NO_PAGE;
            self.source.fill_at(page, number * PAGE as u64).ok()?;
            self.numbers[slot] = number;
        }
        Some(page)
    }

    /// `length` bytes. The caller bounds it.
    pub fn bytes(&mut self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.fill(&mut bytes, address).map(|()| bytes)
    }

    /// `count` 64-bit words. The caller bounds it.
    pub fn words(&mut self, address: u64, count: usize) -> Option<Vec<u64>> {
        let bytes = self.bytes(address, count.checked_mul(8)?)?;
        Some(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }

    /// Up to `count` words, for an object of unknown size that may lie at the end of its mapping.
    pub fn words_up_to(&mut self, address: u64, count: usize) -> Vec<u64> {
        let mut words = Vec::new();
        while words.len() < count {
            let next = address.wrapping_add(words.len() as u64 * 8);
            let in_page = ((PAGE - next as usize % PAGE) / 8).max(1);
            let Some(more) = self.words(next, in_page.min(count - words.len())) else { break };
            words.extend(more);
        }
        words
    }

    /// The first `N` words of an object.
    pub fn fields<const N: usize>(&mut self, address: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.fill(words.as_flattened_mut(), address).map(|()| words.map(u64::from_le_bytes))
    }

    /// The word at `offset` in an object.
    pub fn word(&mut self, object: u64, offset: u64) -> Option<u64> {
        self.fields(object.checked_add(offset).filter(|_| object != 0)?).map(|[word]| word)
    }

    /// A C string, cut to 256 bytes.
    pub fn c_string(&mut self, address: u64) -> Option<String> {
        let bytes: Vec<u8> = self.words_up_to(address, 32).into_iter().flat_map(u64::to_le_bytes).collect();
        let text = bytes.split(|&byte| byte == 0).next().filter(|_| !bytes.is_empty())?;
        Some(String::from_utf8_lossy(text).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn reads_cross_pages_and_stop_at_the_end_and_at_the_deadline() {
        let source: Vec<u8> = (0..1024u64).flat_map(u64::to_le_bytes).collect();
        let later = Instant::now() + Duration::from_secs(600);
        for mut memory in [Memory::direct(&source, later), Memory::cached(&source, later)] {
            assert_eq!(memory.fields(4088), Some([511, 512]));
            assert_eq!(memory.fields::<2>(8184), None);
            assert_eq!(memory.words_up_to(8176, 9), [1022, 1023]);
            assert_eq!(memory.word(u64::MAX, 8), None);
            assert!(!memory.is_late());
            memory.restart(Instant::now());
            assert_eq!((memory.word(8, 0), memory.is_late()), (None, true));
        }
    }
}
