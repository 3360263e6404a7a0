//! The integers that atomics and waits take, and what can be asked of them.

use bytemuck::Pod;

use crate::region::Width;

/// An integer of 32 or 64 bits, signed or unsigned.
pub trait Word: Pod + Ord + sealed::Bits {}

pub(super) mod sealed {
    use super::Width;

    pub trait Bits {
        const WIDTH: Width;

        fn to_bits(self) -> u64;

        /// Of 64 bits, a narrower word takes the low ones.
        fn from_bits(bits: u64) -> Self;
    }
}

macro_rules! words {
    ($($word:ty: $width:ident),*) => {$(
        impl Word for $word {}

        impl sealed::Bits for $word {
            const WIDTH: Width = Width::$width;

            #[inline]
            fn to_bits(self) -> u64 {
                self as u64
            }

            #[inline]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

words!(i32: Bits32, u32: Bits32, i64: Bits64, u64: Bits64, isize: Bits64, usize: Bits64);

/// How a word, on the left, must compare with a value. Signed words compare as signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    /// `==`
    Eq,
    /// `!=`
    Ne,
    /// `>`
    Gt,
    /// `>=`
    Ge,
    /// `<`
    Lt,
    /// `<=`
    Le,
}

impl Comparison {
    /// Whether `word` compares so with `value`.
    #[inline]
    pub fn holds<T: Ord>(self, word: T, value: T) -> bool {
        match self {
            Self::Eq => word == value,
            Self::Ne => word != value,
            Self::Gt => word > value,
            Self::Ge => word >= value,
            Self::Lt => word < value,
            Self::Le => word <= value,
        }
    }
}

/// What becomes of a signal word, atomically, once the data before it has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// It is replaced.
    Set(u64),
    /// It is added to, wrapping.
    Add(u64),
}
