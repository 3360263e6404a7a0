//! The kinds of errors, also as `io::Error`s.

use std::io;

use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{ByteSize, Device, Error, ErrorKind, Result};

use crate::support::*;

#[test]
fn an_error_keeps_its_kind_and_its_text_as_an_io_error() -> Result<()> {
    let sim = Sim::new();
    let pool = on_pinned(&sim).limit(ByteSize::mib(4)).build()?;
    let on_gpu = on_device(&sim, Growth::Segments).build()?.alloc(1)?;
    let busy = filled(&pool, 1, 0, &sim.stream()?);
    // SAFETY: the host refuses every handle.
    let wrapped = unsafe { Device::host().foreign_stream(0) };
    let cases = [
        (pool.alloc(GIB).err(), ErrorKind::OutOfMemory, io::ErrorKind::OutOfMemory),
        (Device::open("abacus").err(), ErrorKind::Invalid, io::ErrorKind::InvalidInput),
        (on_gpu.as_slice().err(), ErrorKind::Unsupported, io::ErrorKind::Unsupported),
        (wrapped.err(), ErrorKind::Unsupported, io::ErrorKind::Unsupported),
        (busy.try_as_slice().err(), ErrorKind::Busy, io::ErrorKind::ResourceBusy),
        (Some(Error::Interrupted), ErrorKind::Interrupted, io::ErrorKind::Other),
    ];
    for (error, kind, io_kind) in cases {
        let error = error.unwrap();
        let converted = io::Error::from(error.clone());
        assert_eq!((error.kind(), converted.kind()), (kind, io_kind), "{error}");
        assert_eq!(converted.downcast::<Error>().unwrap(), error);
    }
    Ok(())
}
