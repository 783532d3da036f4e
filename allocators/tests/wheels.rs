//! The locator on real wheels, which `cargo xtask setup` downloads.

use std::{
    error::Error,
    fs::{self, File},
    path::{Path, PathBuf},
};

use memscope_allocators::{
    Role,
    torch_npu::{Located, Pool, PoolSite, locate},
};
use memscope_symbols::ElfFile;

const SITES: [PoolSite; 5] = [
    PoolSite::Alloc(Pool::Caching),
    PoolSite::Free(Pool::Caching),
    PoolSite::OutOfMemory,
    PoolSite::Alloc(Pool::Workspace),
    PoolSite::Free(Pool::Workspace),
];

fn wheels() -> PathBuf {
    Path::new(&std::env::var_os("MEMSCOPE_CACHE").expect("run this with `cargo xtask test`")).join("wheels")
}

fn located(wheel: &Path) -> Result<Located, Box<dyn Error>> {
    Ok(locate(&ElfFile::open(File::open(wheel.join("libtorch_npu.so"))?)?)?)
}

fn addresses(located: &Located, wanted: PoolSite) -> Vec<u64> {
    let probes = located.probes.iter().filter(|probe| matches!(probe.role, Role::TorchNpu(site) if site == wanted));
    probes.map(|probe| probe.address).collect()
}

/// The expected addresses were read from `objdump -d`, beside the allocator's source.
#[test]
fn finds_the_functions_and_calls_that_the_disassembly_shows() {
    for (wheel, functions) in [
        ("2.1.0.post17-x86_64", [0xe2e260, 0xe2c5f0, 0x36d26d0]),
        ("2.7.1-x86_64", [0xb98160, 0xb91a90, 0x2e016b0]),
        ("2.7.1-aarch64", [0x9030d4, 0x8fd474, 0x27b1f70]),
        ("2.10.0-x86_64", [0x11c6fd0, 0x11bf630, 0x45b7c20]),
        ("2.14.0-x86_64", [0x1a798d0, 0x1a6ae50, 0x5a6f550]),
    ] {
        let found = located(&wheels().join(wheel)).unwrap();
        assert_eq!([found.malloc, found.free, found.reporter], functions, "{wheel}");
    }
    for (wheel, calls) in [
        ("2.1.0.post17-x86_64", [0xe29896, 0xe2c955, 0xe2fb8c, 0xec57cb, 0xebec06]),
        ("2.7.1-aarch64", [0x8f84b4, 0x8fd74c, 0x9042e8, 0x97edd8, 0x978dc0]),
        ("2.14.0-x86_64", [0x1a6390f, 0x1a6b281, 0x1a7c18e, 0x1b7c38d, 0x1b71c18]),
    ] {
        let found = located(&wheels().join(wheel)).unwrap();
        assert_eq!(SITES.map(|site| addresses(&found, site)), calls.map(|call| vec![call]), "{wheel}");
    }
}

#[test]
fn finds_every_site_in_every_wheel() {
    let wheels: Vec<PathBuf> = fs::read_dir(wheels()).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(wheels.len() >= 8);
    for wheel in wheels {
        let found = located(&wheel).unwrap_or_else(|error| panic!("{wheel:?}: {error}"));
        assert!(found.problems.is_empty(), "{wheel:?}: {:?}", found.problems);
        assert!(SITES.iter().all(|&site| !addresses(&found, site).is_empty()), "{wheel:?}");
    }
}

#[test]
fn addresses_are_converted_to_file_offsets() {
    let file = ElfFile::open(File::open(wheels().join("2.14.0-x86_64/libtorch_npu.so")).unwrap()).unwrap();
    assert_eq!(file.offset_of(0x1a6b281).unwrap(), 0x1a6a281);
}

#[test]
fn a_library_that_fails_a_cross_check_is_not_probed() {
    let mut bytes = fs::read(wheels().join("2.1.0.post17-x86_64/libtorch_npu.so")).unwrap();
    // The allocation's call of the reporter becomes five no-ops.
    bytes[0xe29896..][..5].fill(0x90);
    let length = bytes.len() as u64;
    let error = locate(&ElfFile::parse(bytes, length).unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "torch_npu's pool is not traced: found 0 candidates for the allocator's malloc");
}
