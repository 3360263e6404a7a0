//! Graph captures and launches.
