//! Makes a long trace for benchmarks, by repeating the last whole training step of a real one.
//!
//! Usage: `repeat TRACE NEW_TRACE EVENTS`

use std::{env, error::Error, path::Path};

use memscope_ledger::{Event, Kind, Recording};
use memscope_store::{TraceReader, TraceWriter};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, from, to, count] =
        <[String; 4]>::try_from(env::args().collect::<Vec<_>>()).or(Err("give three arguments"))?;
    let (trace, count) = (TraceReader::open(Path::new(&from))?, count.parse()?);
    let (mut events, mut recording) = (Vec::<Event>::new(), Recording::default());
    trace.for_each(|event| events.push(event))?;
    trace.for_each(|row| recording = row)?;
    let mut writer = TraceWriter::create(Path::new(&to), None, Recording { event_rows: Some(count), ..recording })?;
    trace.for_each(|frame| writer.stacks.push(frame))?;
    trace.for_each(|process| writer.processes.push(process))?;

    let is_step =
        |index: &usize| events[*index].kind == Kind::Step && events[*index].name.as_deref() == Some("optimizer");
    let steps: Vec<usize> = (0..events.len()).filter(is_step).collect();
    let &[start, end] = steps.last_chunk().ok_or("the trace has fewer than two optimizer steps")?;
    let (rows, time) = ((end - start) as u64, events[end].ts_ns - events[start].ts_ns);
    let repeated = (0..).flat_map(|round: u64| {
        events[start..end].iter().map(move |event| Event {
            seq: event.seq + round * rows,
            block_id: event.block_id.map(|id| id + round * rows),
            ts_ns: event.ts_ns + round as i64 * time,
            ..event.clone()
        })
    });
    for event in events[..start].iter().cloned().chain(repeated).take(count as usize) {
        writer.events.push(event);
        if writer.is_full() {
            writer.flush()?;
        }
    }
    Ok(writer.flush()?)
}
