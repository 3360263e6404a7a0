//! Arrays and shadow pools, on the simulated device and the host.

mod arrays;
mod failures;
mod shadow_model;
mod shadows;
mod support;
