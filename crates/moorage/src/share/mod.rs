//! Mapping a loan into another process on the same machine.

mod exporter;

pub(crate) use exporter::Exporter;
