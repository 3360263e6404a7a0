//! The ucx backend.
