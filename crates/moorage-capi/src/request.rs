//! Frozen buffers, parts and batches.
