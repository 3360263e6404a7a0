//! Regions, descriptors and the registration cache, on the simulated device, the host and `shm`.

mod cache;
mod cache_failures;
mod cache_limits;
mod cache_mappings;
mod cache_threads;
mod descriptors;
mod keys;
mod range_loans;
mod sets;
mod support;
mod teardown;
mod watcher;
