//! Streams and fences.
