//! The shm backend.
