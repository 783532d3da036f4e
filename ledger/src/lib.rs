//! What a trace is made of, and which blocks are live after each event. There is no I/O here, so recording and
//! reading back use the same logic.

mod event;
mod ledger;
mod rows;

pub use event::{Event, Kind, Layer, Space};
pub use ledger::{Block, Change, Ledger};
pub use rows::{Cut, Frame, Language, Notice, Process, Recording, Totals};

/// A string that many rows share.
pub type Text = std::sync::Arc<str>;

/// A type whose values have fixed names in traces and reports.
pub trait Named: Copy {
    /// The value's name.
    fn name(self) -> &'static str;
    /// The value with that name.
    fn from_name(name: &str) -> Option<Self>;
}

/// Defines an enum that is [`Named`].
macro_rules! named {
    ($(#[$about:meta])* $type:ident { $($(#[$attribute:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $type { $($(#[$attribute])* $variant,)* }

        impl crate::Named for $type {
            fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }
        }
    };
}
use named;
