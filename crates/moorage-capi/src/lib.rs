//! Moorage's C API. The rules that hold for all of it are at the top of `include/moorage.h`.

#![expect(non_camel_case_types, reason = "these are the names in C")]
#![expect(clippy::missing_safety_doc, reason = "the comments go to C, where every call is unsafe")]

pub mod block_pool;
pub mod buffer;
pub mod descriptor;
pub mod device;
pub mod domain;
pub mod group;
pub mod heap;
pub mod loan;
pub mod pool;
pub mod range;
pub mod region;
pub mod shadow;
pub mod status;
pub mod torch;

mod arguments;
