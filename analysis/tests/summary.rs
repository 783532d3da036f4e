//! Figures that are worked out by hand.

use memscope_analysis::{Analyzer, Bytes, LayerSummary, Options, Summary};
use memscope_ledger::{Event, Frame, Kind, Language, Layer};

fn event(kind: Kind, address: u64, size: u64, line: u64) -> Event {
    let (address, size, stack_id) = (Some(address), Some(size), Some(line).filter(|_| kind == Kind::Alloc));
    Event { layer: Some(Layer::Pool), address, size, stack_id, ..Event::new(kind) }
}

fn summarize(events: impl IntoIterator<Item = (u64, Event)>) -> Summary {
    let mut analyzer = Analyzer::new(Options::default());
    for line in 1..=3 {
        let (lang, file) = (Language::Python, Some("train.py".into()));
        analyzer.add_stack(&[Frame { stack_id: line.into(), lang, file, line: Some(line), ..Frame::default() }]);
    }
    events.into_iter().for_each(|(seq, event)| analyzer.apply(&mut Event { seq, ..event }));
    analyzer.finish().summary
}

fn pool(summary: &Summary) -> &LayerSummary {
    &summary.processes[0].devices[0].layers[0]
}

#[test]
fn lines_hold_what_they_held_at_the_peak_and_at_the_end() {
    let summary = summarize((0..).zip([
        event(Kind::Alloc, 1, 100, 1),
        event(Kind::Alloc, 2, 500, 2),
        event(Kind::Free, 2, 500, 0),
        event(Kind::Alloc, 3, 50, 1),
        event(Kind::Alloc, 4, 200, 3),
    ]));
    assert_eq!((pool(&summary).live_bytes, pool(&summary).peak_bytes), (350, 600));
    let lines: Vec<_> =
        pool(&summary).lines.iter().map(|l| (l.location.line, l.bytes, l.blocks, l.bytes_at_peak)).collect();
    assert_eq!(lines, [(Some(3), 200, 1, 0), (Some(1), 150, 2, 100), (Some(2), 0, 0, 500)]);
}

#[test]
fn only_blocks_older_than_a_gap_are_in_doubt() {
    let summary = summarize((0..).zip([
        event(Kind::Alloc, 1, 100, 1),
        event(Kind::Alloc, 2, 10, 1),
        Event { lost: Some(4), ..Event::new(Kind::Gap) },
        event(Kind::Alloc, 3, 1000, 1),
        event(Kind::Free, 2, 10, 0),
    ]));
    let line = &pool(&summary).lines[0];
    assert_eq!((summary.events, summary.lost_events, line.bytes, line.uncertain_bytes), (4, 4, 1100, 100));
}

#[test]
fn rows_of_a_missing_file_count_as_lost() {
    let summary = summarize([(0, event(Kind::Alloc, 1, 100, 1)), (8, event(Kind::Alloc, 2, 10, 1))]);
    assert_eq!((summary.lost_events, pool(&summary).lines[0].uncertain_bytes), (7, 100));
    assert_eq!(&*summary.notices[0].code, "missing_files");
}

#[test]
fn a_pools_own_total_covers_what_came_before_the_attach() {
    let with_total = |event, total| Event { pool_allocated: Some(total), ..event };
    let events = [with_total(event(Kind::Alloc, 1, 100, 1), 5100), with_total(event(Kind::Free, 9, 1000, 0), 4100)];
    let summary = summarize((0..).zip(events));
    let part = &pool(&summary).parts[0];
    assert_eq!((part.live_bytes, part.peak_bytes, part.untraced_bytes), (4100, 5100, 4000));
}

#[test]
fn sizes() {
    let shown = [0, 1023, 1536, 5 << 30, u64::MAX].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "5.0 GiB", "16.0 EiB"]);
}
