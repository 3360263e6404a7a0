//! The verbs backend.
