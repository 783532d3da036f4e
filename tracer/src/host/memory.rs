//! A process's ordinary memory, for following pointers that may be stale.

use std::{
    fs::File,
    io::{self, BufRead as _, BufReader},
    ops::Range,
};

use memscope_symbols::ReadAt;

/// Reading a device's mapping runs its driver, which may move the page or touch the hardware. So those are refused,
/// with all else that is shared.
pub struct PrivateMemory {
    file: File,
    /// In order.
    refused: Vec<Range<u64>>,
}

impl PrivateMemory {
    /// It stays that of the program that `pid` is running now.
    pub fn open(pid: u32) -> io::Result<Self> {
        let file = File::open(format!("/proc/{pid}/mem"))?;
        let lines = BufReader::new(File::open(format!("/proc/{pid}/maps"))?).split(b'\n');
        let refused = lines.filter_map(|line| line.map(|line| refused(&String::from_utf8_lossy(&line))).transpose());
        Ok(Self { file, refused: refused.collect::<io::Result<_>>()? })
    }
}

fn refused(line: &str) -> Option<Range<u64>> {
    let mut fields = line.split_ascii_whitespace();
    let ((start, end), permissions) = (fields.next()?.split_once('-')?, fields.next()?);
    let is_device = |path: &str| path.starts_with("/dev/") && !path.starts_with("/dev/shm/");
    let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    (permissions.ends_with('s') || fields.nth(3).is_some_and(is_device)).then_some(range)
}

impl ReadAt for PrivateMemory {
    fn fill_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let next = self.refused.get(self.refused.partition_point(|range| range.end <= position));
        if next.is_some_and(|range| range.start < position.saturating_add(buffer.len() as u64)) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        self.file.fill_at(buffer, position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_and_shared_mappings_are_refused() {
        assert_eq!(refused("1000-3000 rw-p 00000000 00:00 0     [heap]"), None);
        assert_eq!(refused("1000-3000 rw-p 00000000 00:00 0"), None);
        assert_eq!(refused("1000-3000 rw-p 00000000 00:19 7     /dev/shm/env/libpython3.11.so"), None);
        assert_eq!(refused("1000-3000 rw-s 00000000 00:19 7     /dev/shm/batch"), Some(0x1000..0x3000));
        assert_eq!(refused("1000-3000 rw-p 00000000 00:05 7     /dev/devmm_svm"), Some(0x1000..0x3000));

        let bytes = [7u8; 16];
        let address = bytes.as_ptr() as u64;
        let memory = PrivateMemory::open(std::process::id()).unwrap();
        let memory = PrivateMemory { refused: vec![0..8, address + 8..address + 12], ..memory };
        let can_read = |offset, length| memory.fill_at(&mut vec![0; length], address + offset).is_ok();
        assert_eq!([can_read(0, 8), can_read(0, 9), can_read(11, 1), can_read(12, 4)], [true, false, false, true]);
    }
}
