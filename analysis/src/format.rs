//! Values as text for a terminal.

use std::fmt::{self, Display, Formatter, Write as _};

use crate::Location;

/// A size in binary units.
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog(1024);
        let (amount, decimals) = (self.0 as f64 / 1024f64.powi(power as i32), usize::from(power > 0));
        f.pad(&format!("{amount:.decimals$} {}", UNITS[power as usize]))
    }
}

/// Text from a target, with everything escaped that a terminal would act on rather than show.
pub struct Printable<'a>(pub &'a str);

impl Printable<'_> {
    /// Whether `character` must be escaped: controls, and marks that reorder or break a line.
    pub fn is_unsafe(character: char) -> bool {
        character.is_control()
            || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }
}

impl Display for Printable<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| if Self::is_unsafe(c) { c.escape_default().fmt(f) } else { f.write_char(c) })
    }
}

pub(crate) struct Counted(pub u64, pub &'static str);

impl Display for Counted {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (&self.file, &self.function) {
            (None, None) => return f.write_str("(unknown)"),
            (file, _) => Printable(file.as_deref().unwrap_or("?")).fmt(f)?,
        }
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))?;
        self.function.iter().try_for_each(|function| write!(f, " in {}", Printable(function)))?;
        self.node.iter().try_for_each(|node| write!(f, " ({})", Printable(node)))
    }
}

/// A length of time, in the unit that suits it.
pub(crate) struct Seconds(pub f64);

impl Display for Seconds {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let units = [(86_400.0, "days"), (3600.0, "h"), (60.0, "min")];
        let (scale, unit) = units.into_iter().find(|(scale, _)| self.0 >= 2.0 * scale).unwrap_or((1.0, "s"));
        write!(f, "{:.1} {unit}", self.0 / scale)
    }
}
