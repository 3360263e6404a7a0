//! The drivers and transports that Moorage runs on.
