//! Huawei's CANN: AscendCL, the runtime and the user-space driver.

mod devices;
mod placement;
mod table;

use std::path::Path;

pub use devices::{DeviceMap, NAMESPACE_TABLE, VISIBLE_DEVICES, namespace_devices};
pub use table::APIS;

use crate::api::Api;

/// The libraries that define those functions in one version or another.
pub(crate) const LIBRARIES: [&str; 5] =
    ["libascendcl.so", "libacl_rt.so", "libacl_dvpp.so", "libruntime.so", "libascend_hal.so"];

/// Where installers put them.
pub const USUAL_DIRECTORIES: [&str; 3] = [
    "/usr/local/Ascend/ascend-toolkit/latest/lib64",
    "/usr/local/Ascend/cann/lib64",
    "/usr/local/Ascend/driver/lib64/driver",
];

/// Names an installation, whose `lib64` holds them.
pub const HOME_VARIABLE: &str = "ASCEND_HOME_PATH";

pub(crate) fn api_named(symbol: &[u8]) -> Option<&'static Api> {
    // Nearly every symbol is refused by its first byte.
    matches!(symbol.first(), Some(b'a' | b'r' | b'h'))
        .then(|| APIS.iter().find(|api| api.symbol.as_bytes() == symbol))?
}

/// CANN ships copies for linking, under the real names, in directories of their own.
pub(crate) fn is_stub_path(path: &Path) -> bool {
    // As deep as `devlib/linux/aarch64`; a directory further up is the user's own.
    let mut directories = path.ancestors().skip(1).take(3);
    directories.any(|directory| ["devlib", "stub", "lib64/device"].iter().any(|name| directory.ends_with(name)))
}

/// Whether a file is named as CANN's are.
pub(crate) fn is_own_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    ["libascend", "libacl_", "libruntime"].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
