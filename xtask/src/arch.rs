//! The architectures that the tracer supports, and what each tool calls them.

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;

use crate::install::apt;

/// A processor architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    /// 64-bit Arm, as on most Ascend hosts.
    Aarch64,
    /// Intel and AMD.
    #[value(name = "x86_64")]
    X86_64,
}

impl Arch {
    /// Every supported architecture.
    pub const ALL: [Self; 2] = [Self::Aarch64, Self::X86_64];

    /// Whether this machine runs its programs without an emulator.
    pub fn is_host(self) -> bool {
        self.to_string() == std::env::consts::ARCH
    }

    /// Debian's name for it.
    pub fn debian(self) -> &'static str {
        match self {
            Self::Aarch64 => "arm64",
            Self::X86_64 => "amd64",
        }
    }

    /// conda's name for it.
    pub fn conda(self) -> &'static str {
        match self {
            Self::Aarch64 => "linux-aarch64",
            Self::X86_64 => "linux-64",
        }
    }

    /// Installs a C compiler for it and returns the compiler's name.
    pub fn c_compiler(self) -> Result<String> {
        if self.is_host() {
            apt::install(&["gcc", "libc6-dev"])?;
        } else {
            let gcc = format!("gcc-{self}-linux-gnu").replace('_', "-");
            apt::install(&[&gcc, &format!("libc6-dev-{}-cross", self.debian())])?;
        }
        Ok(format!("{self}-linux-gnu-gcc"))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Aarch64 => "aarch64",
            Self::X86_64 => "x86_64",
        })
    }
}
