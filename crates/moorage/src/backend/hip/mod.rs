//! The hip backend.
