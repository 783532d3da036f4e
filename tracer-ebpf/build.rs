//! Link options that the programs depend on.

fn main() {
    // Closures, aya-log's among them, must not become subprograms: see `main.rs`.
    println!("cargo::rustc-link-arg=--llvm-args=-inline-threshold=100000");
    // Nor must copies and fills, which the default would turn into calls of `memmove` and `memset`.
    println!("cargo::rustc-link-arg=--disable-expand-memcpy-in-order");
}
