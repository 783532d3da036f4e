//! The summary as text for a terminal.

use std::{
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
};

use super::*;
use crate::{
    format::{Bytes, Counted, Printable},
    sum,
};

const TOP_LINES: usize = 10;
const NOTICES_OF_A_KIND: usize = 3;
const COMMAND_CHARACTERS: usize = 100;

impl Summary {
    /// How much was recorded, and what weakens it.
    pub(crate) fn write_head(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let seconds = self.duration_ns as f64 / 1e9;
        write!(f, "{} in {seconds:.1} s, {} lost", Counted(self.events, "event"), self.lost_events)?;
        if self.lost_stacks > 0 {
            write!(f, "; {} dropped to keep up", Counted(self.lost_stacks, "stack"))?;
        }
        if self.cut_stacks > 0 {
            write!(f, "; {} cut short", Counted(self.cut_stacks, "stack"))?;
        }
        writeln!(f, ".")?;
        if !self.finished {
            writeln!(f, "The recording is still running or did not end cleanly, so its last seconds are missing.")?;
        }
        if self.lost_events > 0 {
            writeln!(
                f,
                "Bytes marked \"may be freed\" are older than a lost event. A larger --buffer-size loses fewer."
            )?;
        }
        let mut seen = BTreeMap::<&str, usize>::new();
        for notice in &self.notices {
            let count = seen.entry(&notice.code).or_default();
            *count += 1;
            if *count <= NOTICES_OF_A_KIND {
                writeln!(f, "Note: {}", Printable(&notice.message))?;
            }
        }
        for (code, count) in seen.into_iter().filter(|(_, count)| *count > NOTICES_OF_A_KIND) {
            writeln!(f, "Note: {} more `{}` notes are in the trace.", count - NOTICES_OF_A_KIND, Printable(code))?;
        }
        Ok(())
    }
}

impl Display for ProcessSummary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let command = self.command.as_deref().unwrap_or("?");
        let end = command.char_indices().nth(COMMAND_CHARACTERS).map_or(command.len(), |(end, _)| end);
        write!(f, "\npid {}: {}{}", self.pid, Printable(&command[..end]), if end < command.len() { "…" } else { "" })?;
        self.container_id.iter().try_for_each(|id| write!(f, " (container {:.12})", Printable(id).to_string()))?;
        writeln!(f)?;
        if self.devices.is_empty() && self.failures.is_empty() && self.unmatched_frees == 0 {
            return writeln!(f, "  No allocation was seen.");
        }
        if self.attached_late {
            writeln!(f, "  Attached late: memory from before then has no line.")?;
        }
        if self.exited {
            writeln!(f, "  It has exited: \"live\" is what it had not freed by then.")?;
        }
        if self.unmatched_frees > 0 {
            let blocks = Counted(self.unmatched_frees, "driver block");
            writeln!(f, "  It freed {blocks} of unknown size, whose allocation is not in the trace.")?;
        }
        self.devices.iter().try_for_each(|device| device.fmt(f))?;
        if !self.failures.is_empty() {
            writeln!(f, "\n  Failed allocations, with those of the driver that a pool retried")?;
            writeln!(f, "    {:>10} {:>10} {:>8}  where", "largest", "layer", "count")?;
        }
        for FailureSummary { layer, location, count, largest_bytes, .. } in self.failures.iter().take(TOP_LINES) {
            writeln!(f, "    {:>10} {layer:>10} {count:>8}  {location}", Bytes(*largest_bytes))?;
        }
        Ok(())
    }
}

impl Display for DeviceSummary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let title = match (self.space, self.device) {
            ("host", _) => "Pinned host memory".to_owned(),
            (_, Some(device)) => format!("Device {device}"),
            (_, None) => "Unknown device".to_owned(),
        };
        writeln!(f, "\n  {title:<32} {:>10} {:>10}", "live", "peak")?;
        for layer in &self.layers {
            for part in &layer.parts {
                let name = Printable(part.name.as_deref().unwrap_or("(no module)")).to_string();
                write!(
                    f,
                    "    {:<7}{name:<23} {:>10} {:>10}",
                    layer.layer,
                    Bytes(part.live_bytes),
                    Bytes(part.peak_bytes)
                )?;
                part.reserved_bytes.iter().try_for_each(|bytes| write!(f, "  of {} reserved", Bytes(*bytes)))?;
                writeln!(f)?;
            }
            if layer.parts.len() > 1 {
                writeln!(
                    f,
                    "    {:<7}{:<23} {:>10} {:>10}",
                    layer.layer,
                    "all",
                    Bytes(layer.live_bytes),
                    Bytes(layer.peak_bytes)
                )?;
            }
        }
        for layer in &self.layers {
            let holds_pool = layer.layer == "driver" && self.layers.len() > 1;
            let remark = if holds_pool { " (includes the pool's segments)" } else { "" };
            writeln!(f, "\n    Top lines, {} layer{remark}", layer.layer)?;
            top_lines(f, layer)?;
        }
        Ok(())
    }
}

fn top_lines(f: &mut Formatter<'_>, layer: &LayerSummary) -> fmt::Result {
    writeln!(f, "    {:>10} {:>10} {:>8}  where", "live", "at peak", "blocks")?;
    let (top, rest) = layer.lines.split_at(layer.lines.len().min(TOP_LINES));
    for line in top {
        write!(f, "    {:>10} {:>10} {:>8}  ", Bytes(line.bytes), Bytes(line.bytes_at_peak), line.blocks)?;
        if line.stack_id.is_some() {
            line.location.fmt(f)
        } else {
            f.write_str("(older than the attach, or with no stack)")
        }?;
        if line.uncertain_bytes > 0 {
            write!(f, " [{} may be freed]", Bytes(line.uncertain_bytes))?;
        }
        writeln!(f)?;
    }
    if !rest.is_empty() {
        let total = |field: fn(&LineSummary) -> u64| sum(rest.iter().map(field));
        let (bytes, at_peak) = (Bytes(total(|line| line.bytes)), Bytes(total(|line| line.bytes_at_peak)));
        let others = Counted(rest.len() as u64, "more line");
        writeln!(f, "    {bytes:>10} {at_peak:>10} {:>8}  ({others})", total(|line| line.blocks))?;
    }
    match sum(layer.parts.iter().map(|part| part.untraced_bytes)) {
        0 => Ok(()),
        untraced => {
            writeln!(f, "    {:>10} {:>10} {:>8}  (allocated before the attach, or in a gap)", Bytes(untraced), "", "")
        }
    }
}
