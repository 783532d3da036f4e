//! Made-up jobs, many of each kind, whose right answer is known from how they were made.

use memscope_analysis::{Analyzer, Options, Report, Rules};
use memscope_ledger::{Event, Frame, Kind, Language, Layer, Space};

const SITE: u64 = 1;
const CHURN: u64 = 2;

struct Job {
    analyzer: Analyzer,
    seq: u64,
    random: u64,
    /// The addresses of the blocks from `SITE`, oldest first.
    kept: Vec<u64>,
}

impl Job {
    fn new(seed: u64) -> Self {
        let mut analyzer = Analyzer::new(Options::default());
        for line in [SITE, CHURN] {
            let (lang, file) = (Language::Python, Some("train.py".into()));
            analyzer.add_stack(&[Frame { stack_id: line, lang, file, line: Some(line as u32), ..Frame::default() }]);
        }
        Self { analyzer, seq: 0, random: seed, kept: Vec::new() }
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) % limit
    }

    fn apply(&mut self, event: Event) {
        let (seq, space) = (self.seq, Some(Space::Device));
        self.analyzer.apply(&mut Event { seq, ts_ns: seq as i64 * 1_000_000, space, ..event });
        self.seq += 1;
    }

    fn block(&mut self, kind: Kind, address: u64, size: Option<u64>, stack_id: Option<u64>) {
        self.apply(Event { layer: Some(Layer::Pool), address: Some(address), size, stack_id, ..Event::new(kind) });
    }

    fn keep(&mut self, size: u64) {
        self.kept.push(self.seq << 32);
        self.block(Kind::Alloc, self.seq << 32, Some(size), Some(SITE));
    }

    /// Frees all but the newest `count`.
    fn trim(&mut self, count: usize) {
        let old: Vec<u64> = self.kept.drain(..self.kept.len().saturating_sub(count)).collect();
        old.into_iter().for_each(|address| self.block(Kind::Free, address, None, None));
    }

    fn run(mut self, steps: u64, has_markers: bool, mut each: impl FnMut(&mut Self, u64)) -> Report {
        for step in 0..steps {
            for _ in 0..2 {
                self.block(Kind::Alloc, 8, Some(512), Some(CHURN));
                self.block(Kind::Free, 8, None, None);
            }
            each(&mut self, step);
            if has_markers {
                self.apply(Event { name: Some("optimizer".into()), ..Event::new(Kind::Step) });
            }
        }
        self.analyzer.finish()
    }
}

/// In how many of 200 runs, half with steps and half without, a leak is found.
fn found(steps: u64, each: impl Fn(&mut Job, u64)) -> usize {
    (0..200).filter(|&seed| Job::new(seed).run(steps, seed % 2 == 0, &each).has_leaks()).count()
}

fn keep_if(job: &mut Job, is_due: bool) {
    if is_due {
        job.keep(512);
    }
}

fn keep_by_chance(job: &mut Job, (below, of): (u64, u64)) {
    if job.below(of) < below {
        keep_any(job);
    }
}

fn keep_any(job: &mut Job) {
    let size = 512 * (1 + job.below(1000));
    job.keep(size);
}

#[test]
fn steady_and_occasional_leaks_are_found() {
    assert_eq!(found(12, |job, _| job.keep(512)), 200);
    assert_eq!(found(100, |job, _| keep_any(job)), 200);
    assert_eq!(found(45, |job, step| keep_if(job, step % 10 == 9)), 200);
    assert_eq!(found(200, |job, step| keep_if(job, step > 140)), 200);
    assert_eq!(found(200, |job, step| job.keep(if step < 10 { 1 << 30 } else { 512 })), 200);
    let by_chance = found(400, |job, _| keep_by_chance(job, (1, 10)));
    assert!(by_chance >= 196, "{by_chance}");
}

#[test]
fn memory_that_comes_and_goes_is_no_leak() {
    for (steps, recent) in [(30, 1), (100, 1), (100, 10), (500, 50)] {
        let window = |job: &mut Job, _| {
            keep_any(job);
            job.trim(recent);
        };
        assert_eq!(found(steps, window), 0, "{steps} {recent}");
    }
    for steps in 21..90 {
        let sawtooth = |job: &mut Job, step| {
            job.trim(if step % 20 == 0 { 0 } else { 20 });
            job.keep(512);
        };
        assert!(!Job::new(0).run(steps, steps % 2 == 0, sawtooth).has_leaks(), "{steps}");
    }
}

#[test]
fn a_cache_that_has_nearly_filled_is_seldom_taken_for_one() {
    for (keys, steps) in [(8, 60), (32, 300), (100, 900)] {
        let cache = |job: &mut Job, _| keep_by_chance(job, (keys - job.kept.len() as u64, keys));
        let mistakes = found(steps, cache);
        assert!(mistakes <= 4, "{keys}: {mistakes}");
    }
}

#[test]
fn rates_hold_when_the_history_has_been_thinned() {
    let leaks = Job::new(0).run(140_000, true, |job, _| job.keep(512)).leaks.unwrap();
    assert_eq!((leaks.len(), leaks[0].bytes, leaks[0].bytes_per_step), (1, 140_000 * 512, Some(512)));
    // Six rows a step, a millisecond apart.
    assert!(leaks[0].bytes_per_hour.unwrap().abs_diff(512 * 3_600_000 / 6) < 10);
}

#[test]
fn a_leak_across_lost_events_is_not_certain() {
    let report = Job::new(0).run(50, true, |job, step| {
        job.keep(512);
        if step == 20 {
            job.apply(Event { lost: Some(3), ..Event::new(Kind::Gap) });
        }
    });
    assert!(report.verdict[0].starts_with("Possible leak") && report.caveats[0].contains("lost"));
    assert!(!report.leaks.unwrap()[0].certain);
}

#[test]
fn a_shutdown_hides_no_leak_even_with_a_label_amid_it() {
    let report = Job::new(0).run(50, false, |job, step| {
        job.keep(512);
        if step == 49 {
            job.trim(1);
            job.apply(Event { address: Some(job.kept[0]), ..Event::new(Kind::Label) });
            job.trim(0);
            job.apply(Event::new(Kind::Exit));
        }
    });
    assert_eq!(report.leaks.unwrap().iter().map(|leak| leak.blocks).collect::<Vec<_>>(), [50]);
}

#[test]
fn a_bad_rule_is_refused_with_its_line() {
    Rules::default().add(memscope_allocators::RULES).unwrap();
    for (rule, line, words) in [
        ("owner = 'a'", 3, "needs one of"),
        ("file = 'a'", 3, "needs an `owner`"),
        ("api = 'a'\nphase = 'load'", 3, "`function` and `file` alone"),
        ("file = 'a'\nowner = 'cached'", 5, "reserved"),
        ("file = 'a'\nowner = 'two words'", 5, "one word"),
        ("file = []\nowner = 'a'", 4, "matches nothing"),
        ("file = 7\nowner = 'a'", 4, "a pattern in quotes"),
        ("file = 'a'\nphase = 'lunch'", 5, "unknown variant"),
        ("file = 'a\n", 4, "'"),
    ] {
        let error = Rules::default().add(&format!("# mine\n\n[[rule]]\n{rule}")).unwrap_err();
        assert!(error.line == line && error.message.contains(words), "{rule}: {error}");
    }
}
