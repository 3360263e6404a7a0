//! The mpi backend.
