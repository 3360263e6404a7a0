//! One-sided transfers.
