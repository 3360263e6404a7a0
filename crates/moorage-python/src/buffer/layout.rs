//! The shape and the element type of a buffer.

use std::ffi::CStr;

use moorage::Error;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::arguments::{choose, count};
use crate::error::{OrRaise, invalid};
use crate::interpreter::running_python;

/// As many as the buffer protocol allows.
const MOST_DIMENSIONS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Element {
    pub(super) size: u8,
    /// Its `DLDataTypeCode`.
    pub(super) dlpack_code: u8,
    /// Its letter in an array interface, where `V` is a type that NumPy lacks.
    letter: char,
    /// Its format in the buffer protocol, if that has one.
    pub(super) format: Option<&'static CStr>,
}

impl Element {
    /// Its name in an array interface, such as `<f4`.
    pub(super) fn typestr(self) -> String {
        let order = if cfg!(target_endian = "little") { '<' } else { '>' };
        format!("{}{}{}", if self.size == 1 { '|' } else { order }, self.letter, self.size)
    }
}

const fn common(size: u8, dlpack_code: u8, letter: char, format: &'static CStr) -> Element {
    Element { size, dlpack_code, letter, format: Some(format) }
}

const fn dlpack_only(size: u8, dlpack_code: u8) -> Element {
    Element { size, dlpack_code, letter: 'V', format: None }
}

const ELEMENTS: [(&str, Element); 23] = [
    ("uint8", common(1, 1, 'u', c"B")),
    ("uint16", common(2, 1, 'u', c"H")),
    ("uint32", common(4, 1, 'u', c"I")),
    ("uint64", common(8, 1, 'u', c"L")),
    ("int8", common(1, 0, 'i', c"b")),
    ("int16", common(2, 0, 'i', c"h")),
    ("int32", common(4, 0, 'i', c"i")),
    ("int64", common(8, 0, 'i', c"l")),
    ("bool", common(1, 6, 'b', c"?")),
    ("float16", common(2, 2, 'f', c"e")),
    ("float32", common(4, 2, 'f', c"f")),
    ("float64", common(8, 2, 'f', c"d")),
    ("complex64", common(8, 5, 'c', c"Zf")),
    ("complex128", common(16, 5, 'c', c"Zd")),
    ("bfloat16", dlpack_only(2, 4)),
    ("float8_e3m4", dlpack_only(1, 7)),
    ("float8_e4m3", dlpack_only(1, 8)),
    ("float8_e4m3b11fnuz", dlpack_only(1, 9)),
    ("float8_e4m3fn", dlpack_only(1, 10)),
    ("float8_e4m3fnuz", dlpack_only(1, 11)),
    ("float8_e5m2", dlpack_only(1, 12)),
    ("float8_e5m2fnuz", dlpack_only(1, 13)),
    ("float8_e8m0fnu", dlpack_only(1, 14)),
];

/// An array in C order. Its bytes, and each of its strides in bytes, fit an `isize`.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(super) dtype: String,
    pub(super) element: Element,
    pub(super) shape: Vec<isize>,
    /// In elements.
    pub(super) strides: Vec<isize>,
}

impl Layout {
    /// `shape` is an integer, or several.
    pub(crate) fn of(shape: &Bound<'_, PyAny>, dtype: &Bound<'_, PyAny>) -> PyResult<Box<Self>> {
        let lengths = running_python(|| match shape.try_iter() {
            Ok(lengths) => {
                lengths.take(MOST_DIMENSIONS + 1).map(|it| count("shape", &it?)).collect()
            }
            Err(error) if error.is_instance_of::<PyTypeError>(shape.py()) => {
                count("shape", shape).map(|length| vec![length])
            }
            Err(error) => Err(error),
        })?;
        Self::new(&lengths, name_of_dtype(dtype)?).map(Box::new).or_raise(shape.py())
    }

    /// As [`of`](Self::of), for as many elements as fill `nbytes`.
    pub(super) fn filling(nbytes: usize, dtype: &Bound<'_, PyAny>) -> PyResult<Box<Self>> {
        let name = name_of_dtype(dtype)?;
        let length = choose("dtype", &name, &ELEMENTS).map(|it| nbytes / usize::from(it.size));
        length.and_then(|it| Self::new(&[it], name)).map(Box::new).or_raise(dtype.py())
    }

    pub(super) fn of_bytes(len: usize) -> Self {
        let (dtype, element) = ELEMENTS[0];
        Self { dtype: dtype.into(), element, shape: vec![len as isize], strides: vec![1] }
    }

    fn new(lengths: &[usize], dtype: String) -> moorage::Result<Self> {
        let element = choose("dtype", &dtype, &ELEMENTS)?;
        if lengths.len() > MOST_DIMENSIONS {
            return Err(invalid("shape", format!("it has more than {MOST_DIMENSIONS} dimensions")));
        }
        let item_size = usize::from(element.size);
        let (mut strides, mut elements) = (vec![0; lengths.len()], 1_usize);
        for (stride, &length) in strides.iter_mut().zip(lengths).rev() {
            *stride = elements as isize;
            elements = elements.saturating_mul(length.max(1));
        }
        if isize::try_from(elements.saturating_mul(item_size)).is_err() {
            return Err(Error::Overflow { count: elements, item_size });
        }
        Ok(Self { dtype, element, shape: lengths.iter().map(|&it| it as isize).collect(), strides })
    }

    pub(crate) fn nbytes(&self) -> usize {
        self.shape.iter().product::<isize>() as usize * usize::from(self.element.size)
    }
}

/// NumPy's scalar types are classes. Its dtypes and PyTorch's print as their names.
fn name_of_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<String> {
    let name = dtype
        .cast::<PyType>()
        .map_or_else(|_| running_python(|| dtype.str()), |class| class.name())?
        .to_string();
    Ok(name.strip_prefix("torch.").unwrap_or(&name).into())
}
