//! Shareable pools, and imports of their loans by other processes.

mod descriptors;
mod host;
mod loans;
mod support;
