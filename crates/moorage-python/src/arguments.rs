//! Sizes, times, rights and devices, as Python programs write them.

use std::time::Duration;

use moorage::memory::Vendor;
use moorage::{Access, ByteSize, Device, MemoryType};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString};

use crate::error::{OrRaise, invalid};
use crate::interpreter::running_python;

/// Converts an argument. That may run its Python code, such as `__index__` or `__fspath__`.
pub(crate) fn converted<'py, T: FromPyObjectOwned<'py>>(
    argument: &Bound<'py, PyAny>,
) -> PyResult<T> {
    running_python(|| argument.extract::<T>().map_err(Into::into))
}

/// Converts the items of an argument as they come. A `Vec` would first reserve as many as it claims to
/// have, and abort the process if it could not.
pub(crate) fn items<'py, T: FromPyObjectOwned<'py>>(
    argument: &Bound<'py, PyAny>,
) -> PyResult<impl Iterator<Item = PyResult<T>>> {
    if argument.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err("this takes a list, not a str"));
    }
    let mut items = running_python(|| argument.try_iter())?;
    let mut next = move || items.next().map(|item| converted(&item?)).transpose();
    Ok(std::iter::from_fn(move || running_python(&mut next).transpose()))
}

/// A count of bytes: an integer, or text such as "64MiB".
#[derive(Clone, Copy, Default)]
pub(crate) struct Size(pub(crate) usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    #[inline]
    fn extract(size: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match size.cast_exact::<PyString>() {
            Ok(text) => text.to_str()?.parse().map(|ByteSize(it)| Self(it)).or_raise(size.py()),
            Err(_) => count("size", &size).map(Self),
        }
    }
}

impl From<Size> for ByteSize {
    fn from(size: Size) -> Self {
        Self(size.0)
    }
}

/// Any integer that is not negative and fits an address.
#[inline]
pub(crate) fn count(what: &'static str, number: &Bound<'_, PyAny>) -> PyResult<usize> {
    let is_plain = number.is_exact_instance_of::<PyInt>();
    let extracted = if is_plain { number.extract() } else { converted(number) };
    extracted.or_else(|error: PyErr| match error.is_instance_of::<PyOverflowError>(number.py()) {
        true => {
            Err(invalid(what, format!("{number} is negative or too large"))).or_raise(number.py())
        }
        false => Err(error),
    })
}

/// A time in seconds, which may be infinite.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub(crate) Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(time: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match converted::<f64>(&time)? {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            other => {
                Err(invalid("time", format!("{other} is no count of seconds"))).or_raise(time.py())
            }
        }
    }
}

/// The choice that has this name.
pub(crate) fn choose<T: Copy>(
    what: &'static str,
    name: &str,
    choices: &[(&str, T)],
) -> moorage::Result<T> {
    let chosen = choices.iter().find(|(known, _)| *known == name).map(|&(_, choice)| choice);
    chosen.ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(known, _)| known).collect();
        invalid(what, format!("{name:?} is none of {}", names.join(", ")))
    })
}

fn named_rights() -> [(&'static str, Access); 5] {
    [
        ("all", Access::REMOTE_ALL),
        ("read-write", Access::REMOTE_READ | Access::REMOTE_WRITE),
        ("read", Access::REMOTE_READ),
        ("write", Access::REMOTE_WRITE),
        ("local", Access::LOCAL),
    ]
}

pub(crate) fn access_named(name: &str) -> moorage::Result<Access> {
    choose("access", name, &named_rights())
}

/// The widest name whose rights it has.
pub(crate) fn name_of_access(access: Access) -> &'static str {
    named_rights().iter().find(|(_, named)| access.contains(*named)).map_or("local", |it| it.0)
}

/// A device's name, or an object that prints as one, as a `torch.device` does.
pub(crate) struct DeviceName(String);

impl FromPyObject<'_, '_> for DeviceName {
    type Error = PyErr;

    fn extract(device: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let name = running_python(|| device.str())?.to_string();
        Ok(Self(if name == "cpu" { "host".into() } else { name }))
    }
}

/// With no name, the best device. It may start a driver.
pub(crate) fn open_device(name: Option<DeviceName>) -> moorage::Result<Device> {
    name.map_or_else(Device::best, |name| Device::open(&name.0))
}

/// The name under which the device of `memory` opens.
pub(crate) fn name_of_device(memory: MemoryType) -> String {
    match memory.vendor {
        Vendor::System | Vendor::Sim => memory.vendor.to_string(),
        vendor => format!("{vendor}:{}", memory.device),
    }
}

/// The bytes of any object with the buffer protocol.
pub(crate) struct Bytes(PyUntypedBuffer);

impl FromPyObject<'_, '_> for Bytes {
    type Error = PyErr;

    fn extract(data: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let view = running_python(|| PyUntypedBuffer::get(&data))?;
        match view.is_c_contiguous() {
            true => Ok(Self(view)),
            false => Err(invalid("data", "it is not contiguous")).or_raise(data.py()),
        }
    }
}

impl Bytes {
    pub(crate) fn as_slice(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the exporter keeps these bytes until the view is released. As with any call that
            // takes a buffer, the program does not write them meanwhile.
            len => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }
}
