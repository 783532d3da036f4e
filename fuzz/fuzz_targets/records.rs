//! The kernel side's records, what every site makes of them, and the driver's tables.
#![no_main]

#[path = "../../tracer/src/record/decode.rs"]
#[allow(dead_code, reason = "the tracer uses the rest")]
mod decode;

use memscope_allocators::{
    DeviceId, Role,
    cann::{APIS, DeviceMap, namespace_devices},
    torch_npu::{Pool, PoolSite},
};

libfuzzer_sys::fuzz_target!(|records: Vec<&[u8]>| {
    let mut decoder = decode::Decoder::default();
    for bytes in records {
        if let Some(decode::Decoded::Event(record, pieces)) = decoder.decode(bytes.len() as u32 & 1, bytes) {
            assert!(pieces.python.len() <= 1024);
            let pool = [PoolSite::Alloc(Pool::Caching), PoolSite::Free(Pool::Workspace), PoolSite::OutOfMemory];
            for role in APIS.iter().map(Role::Api).chain(pool.map(Role::TorchNpu)) {
                role.observe(&role, &record);
            }
        }
        let text = String::from_utf8_lossy(bytes);
        DeviceMap::new(Some(&text), namespace_devices(&text, |_| true)).resolve(DeviceId::User(1), None);
    }
});
