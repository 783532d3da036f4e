//! Any rows that a damaged trace could hold, through the ledger to the text of the report.
#![no_main]

use memscope_analysis::{Analyzer, Options, Printable};
use memscope_ledger::{Event, Frame, Kind::*, Language, Layer};

libfuzzer_sys::fuzz_target!(|rows: Vec<([u8; 5], u64, [Option<u64>; 2], &str)>| {
    let kinds = [
        Alloc,
        Free,
        AllocFailed,
        CallFailed,
        Reserve,
        Unreserve,
        Map,
        Unmap,
        Ref,
        Unref,
        Existing,
        Label,
        Step,
        Capacity,
        Gap,
        Exit,
    ];
    let mut options = Options { step_function: Some("f".into()), ..Options::default() };
    let _ = options.rules.add(rows.first().map_or("", |row| row.3));
    let mut analyzer = Analyzer::new(options);
    for ([kind, place, address, stack, name], seq, [size, total], text) in rows {
        let (lang, file, function, line) = (Language::Python, Some(text.into()), Some(text.into()), Some(name.into()));
        analyzer.add_stack(&[Frame { stack_id: (stack >> 4).into(), lang, file, function, line, ..Frame::default() }]);
        let name =
            ["backward", "optimizer", "mstx", "expandable", "private"].get(usize::from(name & 7)).unwrap_or(&text);
        analyzer.apply(&mut Event {
            ts_ns: seq as i64,
            seq,
            process_id: (place & 1).into(),
            layer: [None, Some(Layer::Pool), Some(Layer::Driver), Some(Layer::Driver)][usize::from(place >> 1 & 3)],
            module: Some(text.into()),
            name: Some((*name).into()),
            owner: (place > 127).then(|| text.into()),
            holder: Some(text.into()),
            address: Some((address & 3).into()),
            handle: (address > 127).then_some((address & 3).into()),
            stack_id: Some((stack & 15).into()),
            size,
            pool_allocated: total,
            pool_reserved: size,
            device_free: total,
            lost: total,
            ..Event::new(kinds[usize::from(kind) % kinds.len()])
        });
    }
    assert!(!analyzer.finish().to_string().chars().any(|c| c != '\n' && Printable::is_unsafe(c)));
});
