//! The `moorage` command, as a user runs it.

mod commands;
mod comparison;
mod holders;
mod job;
mod limits;
mod ooms;
mod outputs;
mod profiles;
mod replay;
mod snapshots;
mod support;
mod tables;
