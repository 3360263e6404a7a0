//! `moorage.Descriptor` and `moorage.ListDescriptor`.

use std::collections::BTreeMap;

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::arguments::{Bytes, Size, converted, items, name_of_access, name_of_device};
use crate::error::OrRaise;

type Pickled<'py> = (Bound<'py, PyAny>, (Vec<u8>,));

/// What a peer needs to reach a range of memory. It owns nothing. Send `to_bytes()`, or pickle it.
#[pyclass(frozen, eq, module = "moorage")]
#[derive(PartialEq)]
pub(crate) struct Descriptor(pub(crate) moorage::Descriptor);

#[pymethods]
impl Descriptor {
    /// Reads the wire form, which is the same in Rust and C.
    #[classmethod]
    fn from_bytes(class: &Bound<'_, PyType>, data: Bytes) -> PyResult<Self> {
        moorage::Descriptor::from_bytes(data.as_slice()).map(Self).or_raise(class.py())
    }

    /// The wire form, which every later release reads.
    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    /// Where the range starts, in the process that has it.
    #[getter]
    fn address(&self) -> u64 {
        self.0.address().0
    }

    /// The bytes in the range.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }

    /// The memory's device, as its own process names it.
    #[getter]
    fn device(&self) -> String {
        name_of_device(self.0.memory_type())
    }

    /// The memory's kind.
    #[getter]
    fn kind(&self) -> String {
        self.0.memory_type().kind.to_string()
    }

    /// What the peer may do.
    #[getter]
    fn access(&self) -> &'static str {
        name_of_access(self.0.access())
    }

    /// A number that differs whenever the keys may, as after a sleep.
    #[getter]
    fn generation(&self) -> u64 {
        self.0.generation()
    }

    /// Its keys, by the names of their domains.
    #[getter]
    fn keys(&self) -> BTreeMap<&str, &[u8]> {
        self.0.domains().filter_map(|name| Some((name, self.0.key(name)?))).collect()
    }

    /// The descriptor of `nbytes` at `offset`.
    fn part(&self, py: Python<'_>, offset: Size, nbytes: Size) -> PyResult<Self> {
        self.0.part(offset.0, nbytes.0).map(Self).or_raise(py)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Pickled<'py>> {
        Ok((py.get_type::<Self>().getattr("from_bytes")?, (self.to_bytes(),)))
    }

    fn __repr__(&self) -> String {
        let (len, memory) = (self.nbytes(), self.0.memory_type());
        format!("<moorage.Descriptor of {len} bytes of {memory} memory, for {}>", self.0.access())
    }
}

/// The descriptors of a batch, in order, with each key named once. Send `to_bytes()`, or pickle it.
#[pyclass(frozen, eq, sequence, module = "moorage")]
#[derive(PartialEq)]
pub(crate) struct ListDescriptor(pub(crate) moorage::ListDescriptor);

#[pymethods]
impl ListDescriptor {
    /// Reads the wire form, which is the same in Rust and C.
    #[classmethod]
    fn from_bytes(class: &Bound<'_, PyType>, data: Bytes) -> PyResult<Self> {
        moorage::ListDescriptor::from_bytes(data.as_slice()).map(Self).or_raise(class.py())
    }

    /// The wire form, which every later release reads.
    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    /// What the peer may do.
    #[getter]
    fn access(&self) -> &'static str {
        name_of_access(self.0.access())
    }

    /// A descriptor for each registration that it names. Only the entries in them are on loan.
    #[getter]
    fn groups(&self) -> Vec<Descriptor> {
        self.0.groups().iter().cloned().map(Descriptor).collect()
    }

    /// The address, the bytes and the place in `groups` of each range.
    #[getter]
    fn entries(&self) -> Vec<(u64, usize, usize)> {
        self.0.entries().iter().map(|entry| (entry.address.0, entry.len, entry.group)).collect()
    }

    /// The list of the entries at `indices`, in that order.
    fn select(&self, py: Python<'_>, indices: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut failure = Ok(());
        let indices = items(indices)?.map_while(|it| it.map_err(|error| failure = Err(error)).ok());
        let selected = self.0.select(indices);
        failure.and_then(|()| selected.map(Self).or_raise(py))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__(&self, #[pyo3(from_py_with = converted)] index: isize) -> PyResult<Descriptor> {
        let place = usize::try_from(index).ok().or_else(|| self.0.len().checked_add_signed(index));
        let missing =
            || PyIndexError::new_err(format!("a list of {} has no entry {index}", self.0.len()));
        place.and_then(|place| self.0.describe_entry(place)).map(Descriptor).ok_or_else(missing)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Pickled<'py>> {
        Ok((py.get_type::<Self>().getattr("from_bytes")?, (self.to_bytes(),)))
    }

    fn __repr__(&self) -> String {
        format!("<moorage.ListDescriptor of {} ranges, for {}>", self.0.len(), self.0.access())
    }
}
