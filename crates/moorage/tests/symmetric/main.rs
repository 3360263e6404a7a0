//! The symmetric heap, over `shm`, simulated device memory and a simulated network.

mod access;
mod agreement;
mod allocation;
mod device;
mod direct;
mod existing;
mod exposure;
mod growth;
mod network;
mod processes;
mod progress;
#[path = "../group/ranks.rs"]
mod ranks;
mod sizes;
mod stalls;
mod support;
mod threads;
mod views;
mod word_checks;
mod words;
