//! The ledger against the plainest possible model: a list that is searched.

use memscope_ledger::{Event, Kind, Layer, Ledger};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

fn events(kinds: &[Kind]) -> impl Strategy<Value = Vec<Event>> + use<> {
    let fields =
        (select(kinds.to_vec()), 0..2u32, select(vec![Layer::Pool, Layer::Driver]), 1..5u64, any::<bool>(), 1..99u64);
    let event = fields.prop_map(|(kind, process_id, layer, address, is_handle, size)| Event {
        process_id,
        layer: Some(layer),
        address: Some(address),
        handle: (is_handle && ![Kind::Reserve, Kind::Unreserve, Kind::Unmap].contains(&kind)).then_some(address),
        size: (kind != Kind::Free).then_some(size),
        ..Event::new(kind)
    });
    vec(event, 0..150).prop_map(|events| (0..).zip(events).map(|(seq, event)| Event { seq, ..event }).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn live_blocks_and_frees_match_the_model(
        events in events(&[Kind::Alloc, Kind::Alloc, Kind::Alloc, Kind::Free, Kind::Free, Kind::AllocFailed, Kind::Map, Kind::Exit])
    ) {
        let (mut ledger, mut live) = (Ledger::default(), Vec::<Event>::new());
        for mut event in events {
            let place = |event: &Event| (event.process_id, event.layer, event.address, event.handle);
            let tenant = live.iter().position(|block| place(block) == place(&event));
            let removed = tenant.filter(|_| matches!(event.kind, Kind::Alloc | Kind::Free)).map(|index| live.remove(index));
            match event.kind {
                Kind::Alloc => live.push(event.clone()),
                Kind::Exit => live.retain(|block| block.process_id != event.process_id),
                _ => {}
            }
            let change = ledger.apply(&mut event);
            prop_assert_eq!(change.removed.and_then(|block| block.id), removed.as_ref().map(|block| block.seq));
            if event.kind == Kind::Free {
                prop_assert_eq!((event.block_id, event.size), removed.map_or((None, None), |block| (Some(block.seq), block.size)));
            }
            let expected = live.iter().filter(|block| block.process_id == event.process_id).flat_map(|block| block.size);
            prop_assert_eq!(ledger.live(event.process_id).flat_map(|block| block.size).sum::<u64>(), expected.sum::<u64>());
        }
    }

    #[test]
    fn reading_back_repeats_the_recording(
        events in events(&[Kind::Alloc, Kind::Free, Kind::Free, Kind::Ref, Kind::Reserve, Kind::Unreserve, Kind::Map, Kind::Unmap])
    ) {
        let (mut recording, mut reading) = (Ledger::default(), Ledger::default());
        for mut event in events {
            let change = recording.apply(&mut event);
            let mut stored = event.clone();
            prop_assert_eq!(reading.apply(&mut stored), change);
            prop_assert_eq!(stored, event);
        }
    }
}
