//! Whole requests: frozen buffers, parts and batches.

pub mod batch;
pub mod batch_loan;
pub mod batch_use;
pub mod frozen;
pub mod handles;
pub mod parts;
