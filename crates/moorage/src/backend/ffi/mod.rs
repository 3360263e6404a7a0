//! The ffi backend.
