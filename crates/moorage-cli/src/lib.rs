//! The `moorage` command. Its flags and JSON are its interface; this library is not one.

#[doc(hidden)]
pub mod trace;
