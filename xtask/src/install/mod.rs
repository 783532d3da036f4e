//! Getting tools and test inputs. Each function returns at once when its work is already done.

pub mod apt;
pub mod cache;
pub mod conda;
pub mod python;
pub mod rust;
