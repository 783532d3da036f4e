//! Walking the objects of each real interpreter, which `cargo xtask setup` installs.

use std::{
    collections::BTreeMap,
    fs::File,
    hash::BuildHasher as _,
    io::{self, BufRead as _, BufReader},
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use foldhash::quality::FixedState;
use memscope_symbols::{
    Memory, ReadAt,
    python::{
        VERSIONS, Version,
        heap::{Class, Graph, Heap, Interest, Link, Referrer},
    },
};

/// The paths to the marks in `heap_job.py`, and how many each leads to. `*` stands for an item or a cell's content.
const EXPECTED: [(&str, usize); 24] = [
    ("Plain.shared", 1),
    ("both.attribute", 1),
    ("both.item", 1),
    ("bound.__self__.kept", 1),
    ("closure.__closure__.*.*", 1),
    ("cycle.*", 1),
    ("derived", 1),
    ("grown.kept", 1),
    ("in_set.*", 1),
    ("keyed.*", 1),
    ("keyed.größe", 1),
    ("large.69999", 1),
    ("listed.*", 2),
    ("main().captured.*", 1),
    ("main().local", 1),
    ("namespace.kept", 1),
    ("opened.kept", 1),
    ("opened.late", 1),
    ("ordered.key", 1),
    ("plain.kept", 1),
    ("slotted.kept", 1),
    ("tupled.*", 1),
    ("window.*", 150),
    ("work().in_thread", 1),
];

fn interest(class: &Class) -> Interest {
    if class.derives_from("Mark") { Interest::Referrers } else { Interest::None }
}

fn path(heap: &mut Heap<'_>, graph: &Graph, (node, link): (u32, Link)) -> String {
    let (node, name) = (graph.nodes[node as usize], heap.name_of(link).unwrap_or("*".into()));
    match (node.parent, node.referrer) {
        (Some(parent), _) => format!("{}.{name}", path(heap, graph, parent)),
        (None, Referrer::Frame { code, .. }) => format!("{}().{name}", heap.code_names(code).unwrap_or_default().1),
        (None, Referrer::Object(_)) => name,
    }
}

/// Runs `check` on a job of each version, with its memory and the address of its `_PyRuntime`.
fn for_each_version(check: impl Fn(&'static Version, File, u64) -> io::Result<()>) -> io::Result<()> {
    let cache = std::env::var_os("MEMSCOPE_CACHE").expect("run this with `cargo xtask test`");
    for version in &VERSIONS {
        let mut job = Command::new(Path::new(&cache).join(format!("python-3.{}/bin/python", version.layout.minor)))
            .args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/heap_job.py")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut line = String::new();
        BufReader::new(job.stdout.take().expect("it is piped")).read_line(&mut line)?;
        let runtime = line.trim().parse().map_err(io::Error::other)?;
        check(version, File::open(format!("/proc/{}/mem", job.id()))?, runtime)?;
        assert!(job.wait()?.success());
    }
    Ok(())
}

fn heap<'a>(memory: &'a dyn ReadAt, version: &'static Version) -> Heap<'a> {
    Heap::new(Memory::cached(memory, Instant::now() + Duration::from_secs(600)), version)
}

#[test]
fn every_kind_of_reference_is_followed_in_every_version() -> io::Result<()> {
    for_each_version(|version, memory, runtime| {
        let (minor, mut heap) = (version.layout.minor, heap(&memory, version));
        let graph = Graph::walk(&mut heap, runtime, interest).ok_or(io::ErrorKind::NotFound)?;
        let mut found = BTreeMap::new();
        for &node in &graph.referrers {
            for (link, object) in heap.references(graph.nodes[node as usize].referrer) {
                if heap.class_of(object).is_some_and(|class| class.derives_from("Mark")) {
                    *found.entry(path(&mut heap, &graph, (node, link))).or_insert(0) += 1;
                }
            }
        }
        assert_eq!(found, EXPECTED.map(|(path, count)| (path.to_owned(), count)).into(), "3.{minor}");
        assert_eq!((heap.has_met_change, heap.has_met_limit), (false, false), "3.{minor}");
        Ok(())
    })
}

/// Memory in which one word in a thousand reads as something else.
struct Damaged<'a> {
    memory: &'a File,
    seed: u64,
}

impl ReadAt for Damaged<'_> {
    fn fill_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.memory.fill_at(buffer, position)?;
        for (index, word) in (position / 8..).zip(buffer.as_chunks_mut().0) {
            let (chance, old) = (FixedState::with_seed(self.seed).hash_one(index), u64::from_le_bytes(*word));
            let wrong = [u64::MAX, i64::MAX as u64, chance, old ^ 0x40, index * 8, old.wrapping_add(100)];
            *word = wrong.get(chance as usize % 6000).unwrap_or(&old).to_le_bytes();
        }
        Ok(())
    }
}

#[test]
fn damaged_objects_give_a_partial_walk_that_says_so() -> io::Result<()> {
    for_each_version(|version, memory, runtime| {
        let is_partial = |&seed: &u64| {
            let memory = Damaged { memory: &memory, seed };
            let mut heap = heap(&memory, version);
            Graph::walk(&mut heap, runtime, interest).is_some() && (heap.has_met_change || heap.has_met_limit)
        };
        // The others may have lost the way to the modules.
        assert!((0..6).filter(is_partial).count() >= 2, "3.{}", version.layout.minor);
        Ok(())
    })
}
