//! A pool's domains: those that are opened by name, and subclasses of `moorage.Domain`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use moorage::device::Transport;
use moorage::memory::Span;
use moorage::region::{Domain, Domains, Registration};
use moorage::{Access, Device, Error, Kind, MemoryType};
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyTypeError};
use pyo3::prelude::*;

use crate::arguments::{access_named, name_of_device};
use crate::error::OrRaise;
use crate::exit::call_or_hang;
use crate::interpreter::{ProgramObject, call_python, lock, note_raised, with_interpreter};

static HAS_PYTHON_DOMAINS: AtomicBool = AtomicBool::new(false);

/// Whether a call on any pool may wait for the interpreter. Native code that has the interpreter must
/// then let go of it first. PyTorch's shim asks this.
#[unsafe(no_mangle)]
extern "C" fn moorage_python_calls_back() -> bool {
    HAS_PYTHON_DOMAINS.load(Ordering::Relaxed)
}

/// An item of a pool's `domains`.
pub(crate) enum Wanted {
    Named(String),
    Written(Arc<PythonDomain>, Access),
}

impl FromPyObject<'_, '_> for Wanted {
    type Error = PyErr;

    fn extract(domain: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = domain.py();
        if let Ok(name) = domain.extract() {
            return Ok(Self::Named(name));
        }
        if !domain.is_instance(&py.import("moorage._domain")?.getattr("Domain")?)? {
            let given = domain.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "a domain is a name or a moorage.Domain, not {given}"
            )));
        }
        let access = access_named(&domain.getattr("access")?.extract::<String>()?).or_raise(py)?;
        let written = PythonDomain {
            name: domain.getattr("name")?.extract()?,
            allows_overlap: domain.getattr("allows_overlap")?.extract()?,
            object: Arc::new(domain.to_owned().into()),
        };
        HAS_PYTHON_DOMAINS.store(true, Ordering::Relaxed);
        Ok(Self::Written(Arc::new(written), access))
    }
}

/// It may start transports.
pub(crate) fn open_domains(wanted: Vec<Wanted>, device: &Device) -> moorage::Result<Domains> {
    wanted.into_iter().try_fold(Domains::new(), |set, wanted| {
        let (domain, access): (Arc<dyn Domain>, _) = match wanted {
            Wanted::Written(domain, access) => (domain, access),
            Wanted::Named(name) => {
                let transport = Transport::open(&name, device)?;
                let has_peers = transport.loopback.is_some() || transport.domain.name() == "verbs";
                let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
                (transport.domain, if has_peers { rights } else { Access::LOCAL })
            }
        };
        // SAFETY: the program's promise, in the docstring of `Domain`.
        Ok(unsafe { set.expose(domain, access) })
    })
}

/// The pinned memory that host memory becomes under a GPU's domain, if one is wanted.
pub(crate) fn pinned_as(wanted: &[Wanted], device: &Device) -> moorage::Result<Option<MemoryType>> {
    let mut names = wanted.iter().filter_map(|it| match it {
        Wanted::Named(name) => Some(name.trim().to_ascii_lowercase()),
        Wanted::Written(..) => None,
    });
    let Some(vendor) = names.find(|name| name == "cuda" || name == "hip") else { return Ok(None) };
    let gpu =
        if device.name().starts_with(&vendor) { device.clone() } else { Device::open(&vendor)? };
    Ok(Some(gpu.source(Kind::Pinned)?.memory_type()))
}

#[derive(Debug)]
pub(crate) struct PythonDomain {
    name: String,
    allows_overlap: bool,
    object: Arc<ProgramObject>,
}

#[derive(Debug)]
struct PythonRegistration {
    domain: Arc<ProgramObject>,
    /// What `register` returned, until it is deregistered.
    registration: Mutex<Option<Py<PyAny>>>,
    key: Vec<u8>,
}

/// Calls a method of a domain. Its exception becomes the cause of the one that the program gets.
fn call_back<T>(
    call: &'static str,
    requested: usize,
    method: impl FnOnce(Python<'_>) -> PyResult<T>,
) -> moorage::Result<T> {
    let outcome = with_interpreter(|py| {
        method(py).map_err(|raised| {
            let (detail, is_short) =
                (raised.to_string(), raised.is_instance_of::<PyMemoryError>(py));
            note_raised(raised);
            match is_short {
                true => Error::Exhausted { call, requested, detail },
                false => Error::Driver { call, code: -1, detail },
            }
        })
    });
    outcome.unwrap_or(Err(Error::ShutDown))
}

// SAFETY: the name is fixed here, and the docstring of `Domain` asks the rest of the program.
unsafe impl Domain for PythonDomain {
    fn name(&self) -> &str {
        &self.name
    }

    fn supports(&self, _: MemoryType) -> bool {
        true
    }

    fn allows_overlap(&self) -> bool {
        self.allows_overlap
    }

    unsafe fn register(&self, span: Span, _: Access) -> moorage::Result<Box<dyn Registration>> {
        let (registration, key) = call_back("register", span.len, |py| {
            let fields = (
                span.address.0,
                span.len,
                name_of_device(span.memory),
                span.memory.kind.to_string(),
            );
            let span = call_python(py, "moorage._records", "Span", fields)?;
            call_python(py, "moorage._domain", "register_with_key", (&**self.object, span))?
                .extract::<(Py<PyAny>, Vec<u8>)>()
        })?;
        let (domain, registration) = (Arc::clone(&self.object), Some(registration).into());
        Ok(Box::new(PythonRegistration { domain, registration, key }))
    }
}

impl Registration for PythonRegistration {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn deregister(self: Box<Self>) -> moorage::Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> moorage::Result<()> {
        let registration = &mut *lock(&self.registration);
        call_back("deregister", 0, |py| {
            let Some(live) = registration.as_ref() else { return Ok(()) };
            let deregister = || call_or_hang(&self.domain.bind(py).getattr("deregister")?, (live,));
            deregister().or_else(|raised| {
                if !raised.is_instance_of::<PyKeyboardInterrupt>(py) {
                    return Err(raised);
                }
                // Giving up would quarantine the memory. The program gets its Ctrl-C afterwards.
                let second_try = deregister();
                // SAFETY: it only sets a flag.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() };
                second_try
            })?;
            *registration = None;
            Ok(())
        })
    }
}
