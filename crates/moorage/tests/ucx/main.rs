//! The UCX backend, against the real library.
//!
//! UCX reads its settings from the environment, so each test runs again in a process of its own.

#![cfg(feature = "ucx")]

mod blocks;
mod deaths;
mod failure;
mod harness;
mod heap;
mod lifetime;
mod links;
mod lists;
mod loading;
mod memory;
mod overlap;
mod partner;
mod peers;
mod progress;
mod registered_pages;
#[path = "../uring/sleep.rs"]
mod sleep;
mod transfer;
mod wakeups;
#[path = "../symmetric/word_checks.rs"]
mod word_checks;
