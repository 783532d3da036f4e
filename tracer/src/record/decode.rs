//! Putting the kernel side's records back together.

use foldhash::HashMap;
use memscope_common::{CodeDescription, EventRecord, Header, MAX_THREADS, PythonFrame, PythonFrames};
use memscope_symbols::StackCopy;

/// More than the kernel side can send for one event.
const MAX_PYTHON_FRAMES: usize = 1024;

/// The pieces of one event's stack.
#[derive(Default)]
pub struct Pieces {
    time: u64,
    pub native: StackCopy,
    pub python: Vec<PythonFrame>,
    /// The layout that `python` was read with.
    pub minor: u32,
}

impl Pieces {
    /// Pieces with another time are left over from an event that was lost.
    fn belong_to(&mut self, time: u64) {
        if self.time != time {
            self.native.clear();
            self.python.clear();
            (self.time, self.minor) = (time, 0);
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "each is used at once, and never stored")]
pub enum Decoded<'a> {
    Event(EventRecord, &'a Pieces),
    /// With its line table.
    Code(CodeDescription, &'a [u8]),
}

#[derive(Default)]
pub struct Decoder {
    /// By buffer and thread, for those that are in the middle of an event. A thread that has moved to another CPU
    /// may have half of one event in its new buffer, while older ones are still unread in the old.
    waiting: HashMap<(u32, u32), Pieces>,
    /// The last event's, whose memory is used again.
    latest: Pieces,
}

/// Perf buffers align records to four bytes only.
fn take<T: bytemuck::Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (value, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(value), rest))
}

impl Decoder {
    fn pieces(&mut self, buffer: u32, header: &Header) -> &mut Pieces {
        if self.waiting.len() > MAX_THREADS as usize {
            self.waiting.clear();
        }
        let pieces = self.waiting.entry((buffer, header.host_tid)).or_insert_with(|| std::mem::take(&mut self.latest));
        pieces.belong_to(header.time);
        pieces
    }

    /// `None` for a piece of a stack, which is kept for its event, and for a record that makes no sense.
    pub fn decode<'a>(&'a mut self, buffer: u32, bytes: &'a [u8]) -> Option<Decoded<'a>> {
        let (header, body) = take::<Header>(bytes)?;
        match header.kind {
            Header::EVENT => {
                if let Some(pieces) = self.waiting.remove(&(buffer, header.host_tid)) {
                    self.latest = pieces;
                }
                self.latest.belong_to(header.time);
                Some(Decoded::Event(take(bytes)?.0, &self.latest))
            }
            Header::CODE => take(bytes).map(|(description, lines)| Decoded::Code(description, lines)),
            Header::STACK_PAGE => {
                let ([address, length], page) = take::<[u64; 2]>(body)?;
                self.pieces(buffer, &header).native.add(address, page.get(..length as usize)?);
                None
            }
            Header::PYTHON_FRAMES => {
                let (run, _) = take::<PythonFrames>(bytes)?;
                let pieces = self.pieces(buffer, &header);
                pieces.minor = run.minor;
                pieces.python.extend(run.frames.get(..run.count as usize)?);
                pieces.python.truncate(MAX_PYTHON_FRAMES);
                None
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable as _, bytes_of};
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn frames(host_tid: u32, time: u64, code: u64) -> PythonFrames {
        let header = Header { kind: Header::PYTHON_FRAMES, host_tid, time };
        let mut run = PythonFrames { header, minor: 11, count: 1, ..PythonFrames::zeroed() };
        run.frames[0].code = code;
        run
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Each step is one of two threads, in one of two buffers, sending a piece (0) or its event (1), or losing it (2).
        #[test]
        fn each_event_gets_its_own_pieces_however_buffers_and_threads_interleave(steps in vec((0..4u32, 0..3u8), 0..200)) {
            let mut decoder = Decoder::default();
            let mut threads = [0, 1, 2, 3].map(|source| (source, Vec::new()));
            for (index, (source, step)) in steps.into_iter().enumerate() {
                let (time, sent) = &mut threads[source as usize];
                if step == 0 {
                    prop_assert!(decoder.decode(source / 2, bytes_of(&frames(source % 2, *time, index as u64))).is_none());
                    sent.push(index as u64);
                    continue;
                }
                if step == 1 {
                    let header = Header { kind: Header::EVENT, host_tid: source % 2, time: *time };
                    let event = EventRecord { header, ..EventRecord::zeroed() };
                    let Some(Decoded::Event(_, pieces)) = decoder.decode(source / 2, bytes_of(&event)) else { panic!("no event") };
                    prop_assert_eq!(&pieces.python.iter().map(|frame| frame.code).collect::<Vec<_>>(), &*sent);
                }
                *time += 4;
                sent.clear();
            }
        }

        #[test]
        fn an_event_is_decoded_only_if_it_is_whole(kind in 0..6u32, body in vec(any::<u8>(), 0..600)) {
            let bytes = [&kind.to_ne_bytes()[..], &body].concat();
            let is_event = matches!(Decoder::default().decode(0, &bytes), Some(Decoded::Event(..)));
            prop_assert_eq!(is_event, kind == Header::EVENT && bytes.len() >= size_of::<EventRecord>());
        }
    }
}
