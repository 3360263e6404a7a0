//! The allocator against a model, against bad input, and against its own past placements.

mod golden;
mod model;
mod refusals;
mod reshaping;
mod shapes;
