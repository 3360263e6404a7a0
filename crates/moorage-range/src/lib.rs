//! Places ranges of offsets.
