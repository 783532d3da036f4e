//! What is written is what is read.

use memscope_ledger::{Event, Kind, Layer, Recording};
use memscope_store::{TraceReader, TraceWriter};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

fn event() -> impl Strategy<Value = Event> {
    let names =
        (select(vec![Kind::Alloc, Kind::Gap]), select(vec![None, Some(Layer::Driver)]), any::<Option<String>>());
    (names, any::<(i64, u64, u32, [Option<u64>; 3], bool)>()).prop_map(
        |((kind, layer, api), (ts_ns, seq, pid, [address, block_id, stack_id], stack_lost))| {
            let api = api.map(Into::into);
            Event { ts_ns, seq, pid, layer, api, address, block_id, stack_id, stack_lost, ..Event::new(kind) }
        },
    )
}

fn round_trip(files: &[Vec<Event>]) -> Result<Vec<Event>, Box<dyn std::error::Error>> {
    let directory = tempfile::tempdir()?;
    let mut writer = TraceWriter::create(directory.path(), None, Recording::default())?;
    for events in files {
        events.iter().for_each(|event| writer.events.push(event.clone()));
        writer.flush()?;
    }
    let mut read = Vec::new();
    TraceReader::open(directory.path())?.for_each(|event| read.push(event))?;
    Ok(read)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_values_survive(files in vec(vec(event(), 0..40), 0..12)) {
        prop_assert_eq!(round_trip(&files).unwrap(), files.concat());
    }
}

#[test]
fn a_file_of_many_pages_and_batches_survives() {
    let event = |seq| Event { seq, size: (seq % 3 != 0).then_some(seq * 7), ..Event::new(Kind::Free) };
    let files = [(0..70_000).map(event).collect()];
    assert!(round_trip(&files).unwrap() == files[0]);
}
