//! The `moorage` command, as a user runs it.

mod commands;
mod profiles;
mod replay;
mod snapshots;
mod support;
mod tables;
