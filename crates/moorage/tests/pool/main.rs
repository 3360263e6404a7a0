//! Pools, buffers, loans and block pools, on the simulated device and the host.

mod bad_input;
mod budget;
mod capture;
mod footprint;
mod forgetting;
mod pressure;
mod process;
mod reuse;
mod support;
mod teardown;
