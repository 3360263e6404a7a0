//! The gpu backend.
