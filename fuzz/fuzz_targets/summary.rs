//! Any rows that a damaged trace could hold, through the ledger to the text of the summary.
#![no_main]

use memscope_analysis::{Printable, Summarizer};
use memscope_ledger::{Event, Frame, Kind::*, Language, Layer};

libfuzzer_sys::fuzz_target!(|rows: Vec<([u8; 4], u64, [Option<u64>; 2], &str)>| {
    let kinds = [Alloc, Free, AllocFailed, CallFailed, Reserve, Unreserve, Map, Unmap, Ref, Unref, Gap, Exit];
    let mut summarizer = Summarizer::default();
    for ([kind, place, address, stack], seq, [size, total], text) in rows {
        let (lang, file) = (Language::Python, Some(text.into()));
        summarizer.add_stack(&[Frame { stack_id: (stack >> 4).into(), lang, file, ..Frame::default() }]);
        summarizer.apply(&mut Event {
            ts_ns: seq as i64,
            seq,
            process_id: (place & 1).into(),
            layer: [None, Some(Layer::Pool), Some(Layer::Driver), Some(Layer::Driver)][usize::from(place >> 1 & 3)],
            module: Some(text.into()),
            address: Some((address & 3).into()),
            handle: (address > 127).then_some((address & 3).into()),
            stack_id: Some((stack & 15).into()),
            size,
            pool_allocated: total,
            lost: total,
            ..Event::new(kinds[usize::from(kind) % kinds.len()])
        });
    }
    assert!(!summarizer.finish().to_string().chars().any(|c| c != '\n' && Printable::is_unsafe(c)));
});
