//! What a target is made of: its files, its address space, and how one is started.

mod image;
pub mod launch;
mod libraries;
pub mod predict;
mod root;

pub use image::Image;
pub use libraries::{Libraries, Library};
pub use root::Root;
