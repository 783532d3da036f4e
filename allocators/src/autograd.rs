//! PyTorch runs a backward pass on threads of its own, which have no Python frames, while the caller waits.

/// The library that holds the engine.
pub const LIBRARY: &str = "libtorch_cpu.so";

/// Whether this is `Engine::execute`, whatever its parameters in this version.
pub(crate) fn starts_backward(symbol: &[u8]) -> bool {
    symbol.starts_with(b"_ZN5torch8autograd6Engine7executeE")
}

/// Whether a stack with this function in it belongs to one of the engine's threads.
pub fn is_worker_frame(function: &str) -> bool {
    matches!(function, "torch::autograd::Engine::thread_init" | "torch::autograd::python::PythonEngine::thread_init")
}

/// The node that a function runs, such as `MmBackward0`.
pub fn node_of(function: &str) -> Option<&str> {
    let name = function.strip_prefix("torch::autograd::").or_else(|| function.strip_prefix("at_npu::autograd::"))?;
    let name = name.strip_prefix("generated::").unwrap_or(name);
    // The method often ends in a jump to a helper, and then only that is on the stack.
    name.strip_suffix("::apply").or_else(|| name.strip_suffix("_apply_functional"))
}
