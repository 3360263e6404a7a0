//! The simulated device, against what its documentation promises.

mod calls;
mod capture;
mod domains;
mod memory;
mod pages;
mod rma;
mod scale;
mod sharing;
mod streams;
mod support;
mod violations;
mod workers;
