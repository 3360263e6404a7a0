//! Making a pool from its options.

use std::path::PathBuf;
use std::sync::Arc;

use moorage::Kind;
use moorage::pool::{Growth, PoolBuilder};
use moorage_capi_impl::pool::moorage_pool;
use pyo3::prelude::*;

use super::{Budget, Pool};
use crate::arguments::{DeviceName, Seconds, Size, choose, converted, items, open_device};
use crate::buffer::unseen::GpuMemory;
use crate::domain::{Wanted, open_domains, pinned_as};
use crate::fork::Origin;
use crate::interpreter::blocking;

const KINDS: [(&str, Kind); 4] = [
    ("host", Kind::Host),
    ("pinned", Kind::Pinned),
    ("device", Kind::Device),
    ("managed", Kind::Managed),
];
const GROWTHS: [(&str, Growth); 3] = [
    ("pages", Growth::Pages),
    ("segments", Growth::Segments),
    ("pass-through", Growth::PassThrough),
];

/// Applies an option that was given.
fn with<T>(
    builder: PoolBuilder,
    option: Option<T>,
    apply: impl Fn(PoolBuilder, T) -> PoolBuilder,
) -> PoolBuilder {
    option.into_iter().fold(builder, apply)
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (
        device = None, *, kind = None, limit = None, budget = None, domains = None, suspendable = false,
        shareable = false, for_nccl = false, alignment = None, growth = None, step = None,
        patience = None, ticket_patience = None, trace = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new(
        py: Python<'_>,
        device: Option<DeviceName>,
        kind: Option<&str>,
        limit: Option<Size>,
        budget: Option<&Budget>,
        domains: Option<&Bound<'_, PyAny>>,
        suspendable: bool,
        shareable: bool,
        for_nccl: bool,
        alignment: Option<Size>,
        growth: Option<&str>,
        step: Option<Size>,
        patience: Option<Seconds>,
        ticket_patience: Option<Seconds>,
        #[pyo3(from_py_with = converted)] trace: Option<PathBuf>,
    ) -> PyResult<Self> {
        let domains: Vec<Wanted> = domains.map_or(Ok(Vec::new()), |all| items(all)?.collect())?;
        let patience = patience.map(|it| it.0);
        let (pool, gpu_memory) = blocking(py, || {
            let device = open_device(device)?;
            let kind =
                kind.map_or(Ok(device.native_kind()), |name| choose("kind", name, &KINDS))?;
            let growth = growth.map(|name| choose("growth", name, &GROWTHS)).transpose()?;
            let source = device.source(kind)?;
            let gpu_memory =
                GpuMemory(GpuMemory::of(source.memory_type()).0.or(pinned_as(&domains, &device)?));
            let mut builder = moorage::Pool::builder(source);
            builder = builder.domains(open_domains(domains, &device)?);
            builder = with(builder, limit.map(Into::into), PoolBuilder::limit);
            builder = with(builder, budget, |it, budget| it.budget(&budget.0));
            builder = with(builder, suspendable.then_some(()), |it, ()| it.suspendable());
            // SAFETY: the program's promise, in the docstring.
            builder = with(builder, shareable.then_some(()), |it, ()| unsafe { it.shareable() });
            builder = with(builder, for_nccl.then_some(()), |it, ()| it.for_nccl());
            builder = with(builder, alignment.map(|it| it.0), PoolBuilder::alignment);
            builder = with(builder, growth, PoolBuilder::growth);
            builder = with(builder, step.map(Into::into), PoolBuilder::step);
            builder = with(builder, patience, PoolBuilder::patience);
            builder = with(builder, ticket_patience.map(|it| it.0), PoolBuilder::ticket_patience);
            Ok((with(builder, trace, PoolBuilder::trace).build()?, gpu_memory))
        })?;
        let wakefulness = suspendable.then(Arc::default);
        Ok(Self {
            handle: Box::new(moorage_pool::from(pool)).into(),
            wakefulness,
            gpu_memory,
            origin: Origin::here(shareable),
            patience,
        })
    }

    /// Another handle of a pool that PyTorch's shim made, which cannot sleep.
    #[staticmethod]
    fn _of_shim(c_handle: usize) -> Self {
        // SAFETY: `moorage.torch` passes a pool that the shim never destroys.
        let pool = unsafe { &*std::ptr::with_exposed_provenance::<moorage_pool>(c_handle) };
        let handle = Box::new(moorage_pool::from(pool.as_ref().clone()));
        Self {
            handle: handle.into(),
            wakefulness: None,
            gpu_memory: GpuMemory::of(pool.as_ref().memory_type()),
            origin: Origin::here(false),
            patience: None,
        }
    }
}
