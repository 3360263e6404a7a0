//! Memory that other processes map: loans of shareable pools, and the parts of a job's ranks.

pub mod import;
pub mod ranks;
