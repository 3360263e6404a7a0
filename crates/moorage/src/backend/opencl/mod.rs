//! The opencl backend.
