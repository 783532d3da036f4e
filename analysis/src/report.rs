//! All the answers together, which is also the shape of `report --format json`.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::{Summary, findings::*, format::Counted};

/// What a trace shows. An analysis that did not run has `None`, and no key in JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    /// The few lines to read first.
    pub verdict: Vec<String>,
    /// How the trace's limits weaken the answers.
    pub caveats: Vec<String>,
    /// Counts and totals.
    #[serde(flatten)]
    pub summary: Summary,
    /// For each process that allocated.
    pub steps: Vec<StepCount>,
    /// Worst first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leaks: Option<Vec<Leak>>,
    /// Fastest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_growth: Option<Vec<HostGrowth>>,
    /// In order of time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep_cycles: Option<Vec<SleepCycle>>,
    /// In order of time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ooms: Option<Vec<Oom>>,
    /// Highest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peaks: Option<Vec<Peak>>,
    /// The live pool bytes of all processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owners: Option<Owners>,
    /// For each process and place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decomposition: Option<Vec<Decomposition>>,
    /// For each process and device with a pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fragmentation: Option<Vec<Fragmentation>>,
    /// Most wasted first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pinned_segments: Option<Vec<PinnedSegment>>,
    /// By process and address, if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live_blocks: Option<Vec<LiveBlock>>,
}

fn listed<T>(findings: &Option<Vec<T>>) -> &[T] {
    findings.as_deref().unwrap_or_default()
}

impl Report {
    /// Whether device or pinned memory keeps growing.
    pub fn has_leaks(&self) -> bool {
        !listed(&self.leaks).is_empty()
    }

    /// Whether a request failed.
    pub fn has_ooms(&self) -> bool {
        !listed(&self.ooms).is_empty()
    }

    pub(crate) fn judge(&self) -> Vec<String> {
        let first_of = |headline: Option<String>, count: usize, noun| {
            headline
                .map(|line| if count > 1 { format!("{line} {} in all.", Counted(count as u64, noun)) } else { line })
        };
        let (ooms, leaks) = (listed(&self.ooms), listed(&self.leaks));
        let no_leak = match self.steps.as_slice() {
            [] => None,
            steps if steps.iter().all(|steps| (1..5).contains(&steps.count)) => {
                Some("No leak found, but it takes five steps to tell.")
            }
            _ => Some("No leak: no line's device memory keeps growing."),
        };
        let no_leak = no_leak.filter(|_| self.leaks.is_some()).map(String::from);
        let owners = self.owners.as_ref().filter(|owners| owners.total() > 0);
        let lines = [
            first_of(ooms.first().map(Oom::headline), ooms.len(), "failure"),
            first_of(leaks.first().map(Leak::headline), leaks.len(), "leak").or(no_leak),
            listed(&self.host_growth).first().map(HostGrowth::to_string),
            listed(&self.sleep_cycles).last().map(SleepCycle::headline),
            listed(&self.peaks).first().map(Peak::headline),
            owners.map(|owners| format!("Tensors at the end: {owners}.")),
            listed(&self.fragmentation).iter().find_map(Fragmentation::headline),
        ];
        lines.into_iter().flatten().collect()
    }
}

fn section<T>(
    f: &mut Formatter<'_>,
    title: &str,
    (findings, limit): (&[T], usize),
    write: impl Fn(&mut Formatter<'_>, &T) -> fmt::Result,
) -> fmt::Result {
    if !findings.is_empty() {
        writeln!(f, "\n{title}")?;
    }
    findings.iter().take(limit).try_for_each(|finding| write(f, finding))?;
    match findings.len().saturating_sub(limit) {
        0 => Ok(()),
        rest => writeln!(f, "  ({rest} more in --format json)"),
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        /// The ranks of one host.
        const EACH: usize = 16;
        self.verdict.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        if !self.verdict.is_empty() {
            writeln!(f)?;
        }
        self.summary.write_head(f)?;
        self.caveats.iter().try_for_each(|caveat| writeln!(f, "Note: {caveat}"))?;
        self.steps.iter().take(EACH).try_for_each(|steps| writeln!(f, "Steps of pid {}: {steps}.", steps.pid))?;

        let cycles = listed(&self.sleep_cycles);
        let cycles = &cycles[cycles.len().saturating_sub(SHOWN)..];
        section(f, "Failed requests", (listed(&self.ooms), 3), |f, oom| write!(f, "  {oom}"))?;
        section(f, "Leaks", (listed(&self.leaks), SHOWN), |f, leak| leak.fmt(f))?;
        let others = listed(&self.host_growth).get(1..).unwrap_or_default();
        section(f, "Host memory of other processes", (others, SHOWN), |f, growth| writeln!(f, "  {growth}"))?;
        section(f, "The latest sleeps", (cycles, SHOWN), |f, cycle| cycle.fmt(f))?;
        section(f, "Peaks", (listed(&self.peaks), EACH), |f, peak| peak.fmt(f))?;
        section(f, "Owners at the end", (listed(&self.decomposition), 2 * EACH), |f, parts| parts.fmt(f))?;
        section(f, "Fragmentation", (listed(&self.fragmentation), EACH), |f, pool| pool.fmt(f))?;
        section(f, "  Segments that are mostly empty", (listed(&self.pinned_segments), SHOWN), |f, one| one.fmt(f))?;
        self.summary.processes.iter().try_for_each(|process| process.fmt(f))
    }
}
