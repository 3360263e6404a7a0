//! What peers may do to registered memory.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};

/// A set of remote rights. Local reading and writing is always allowed.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// No remote rights.
    pub const LOCAL: Self = Self(0);
    /// Peers may read.
    pub const REMOTE_READ: Self = Self(1);
    /// Peers may write.
    pub const REMOTE_WRITE: Self = Self(2);
    /// Peers may use atomic operations.
    pub const REMOTE_ATOMIC: Self = Self(4);
    /// All remote rights.
    pub const REMOTE_ALL: Self = Self(7);

    /// Whether it has every right of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The rights as the wire form has them: 1 to read, 2 to write, 4 for atomics.
    pub const fn bits(self) -> u8 {
        self.0
    }

    /// The reverse of [`bits`](Self::bits), unless other bits are set.
    pub fn from_bits(bits: u8) -> Option<Self> {
        Self::REMOTE_ALL.contains(Self(bits)).then_some(Self(bits))
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Access {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Access({self})")
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rights = [
            (Self::REMOTE_READ, "remote read"),
            (Self::REMOTE_WRITE, "remote write"),
            (Self::REMOTE_ATOMIC, "remote atomics"),
        ];
        let held: Vec<_> = rights.iter().filter(|r| self.contains(r.0)).map(|r| r.1).collect();
        if held.is_empty() { f.pad("local access") } else { f.pad(&held.join(" and ")) }
    }
}
