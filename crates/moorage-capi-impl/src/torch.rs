//! Entry points for PyTorch's `CUDAPluggableAllocator`, for use with `torch.cuda.MemPool`.
//!
//! PyTorch asks for whole segments and places tensors inside them itself.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use moorage::device::Transport;
use moorage::pool::Stats;
use moorage::region::Domains;
use moorage::stream::FenceSet;
use moorage::{Access, Address, Buffer, Device, Error, Ticket};

use crate::arguments::{create, handle, lock, offer};
use crate::descriptor::moorage_descriptor;
use crate::domain::access_of;
use crate::loan::moorage_ticket;
use crate::pool::{moorage_pool_options, moorage_stats, write_stats};
use crate::status::{Failure, Outcome, guard, invalid, moorage_status};
use crate::torch_pool::{TorchPool, open_gpu};

/// By device number. They last as long as the process, since tensors may.
static POOLS: Mutex<BTreeMap<c_int, Arc<TorchPool>>> = Mutex::new(BTreeMap::new());
/// By address.
static SEGMENTS: Mutex<BTreeMap<usize, Segment>> = Mutex::new(BTreeMap::new());

struct Segment {
    buffer: Buffer,
    pool: Arc<TorchPool>,
    /// Kept apart from the buffer, where fencing the stream would wait for them.
    tickets: FenceSet,
}

fn domains_from_environment(device: &Device) -> Outcome<Domains> {
    let names = std::env::var("MOORAGE_TORCH_DOMAINS").unwrap_or_default();
    names.split(',').filter(|name| !name.trim().is_empty()).try_fold(Domains::new(), |set, name| {
        // SAFETY: whoever sets the variable promises what `moorage_domains_require` asks.
        Ok(unsafe {
            set.expose(Arc::clone(&Transport::open(name, device)?.domain), Access::REMOTE_ALL)
        })
    })
}

fn pool_of(number: c_int) -> Outcome<Arc<TorchPool>> {
    let mut pools = lock(&POOLS);
    if let Some(known) = pools.get(&number) {
        return Ok(Arc::clone(known));
    }
    let device = open_gpu(number)?;
    let domains = domains_from_environment(&device)?;
    // SAFETY: the options may be null.
    let pool = unsafe { TorchPool::new(device, domains, std::ptr::null()) }?;
    Ok(Arc::clone(pools.entry(number).or_insert(Arc::new(pool))))
}

/// Makes no pool, since that would leave nothing to configure. A missing GPU is an error.
fn pool_if_made(number: c_int) -> Outcome<Option<Arc<TorchPool>>> {
    let known = lock(&POOLS).get(&number).cloned();
    if known.is_some() { Ok(known) } else { Ok(open_gpu(number).map(|_| None)?) }
}

/// The GPUs may share a budget, so one that runs out gets what the others keep.
fn alloc_segment(pool: &TorchPool, size: usize) -> moorage::Result<Buffer> {
    match pool.alloc(size) {
        Err(cause) if cause.is_exhaustion() => {
            let pools: Vec<_> = lock(&POOLS).values().cloned().collect();
            pools.iter().for_each(|it| _ = it.leave_finished_to_pool());
            pool.alloc(size)
        }
        outcome => outcome,
    }
}

/// Sets the options of a GPU's pool, once, before its first allocation. `options` may be null.
/// Without this call, the pool exposes its memory to the domains that MOORAGE_TORCH_DOMAINS lists,
/// such as "ucx,verbs", as moorage_domain_open gives them.
///
/// Each of PyTorch's segments is a driver allocation of its own, whatever the `step`. The exception
/// is mapped memory, which MOORAGE_GROWTH_PAGES or an alignment above 2 MiB asks for: every GPU
/// that can reach it is given access, but PyTorch cannot share it with another process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_torch_configure(
    device: c_int,
    options: *const moorage_pool_options,
) -> moorage_status {
    guard(|| {
        let mut pools = lock(&POOLS);
        if pools.contains_key(&device) {
            return Err(Failure(
                moorage_status::MOORAGE_BUSY,
                format!("device {device} already has its pool"),
            ));
        }
        // SAFETY: `options` is null or valid.
        let pool = unsafe { TorchPool::new(open_gpu(device)?, Domains::new(), options) }?;
        pools.insert(device, Arc::new(pool));
        Ok(())
    })
}

/// PyTorch's alloc_fn. It returns null on failure, and for a size of 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_torch_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    // PyTorch may use a segment on any stream, so it gets bytes with no work on them.
    let _ = stream;
    let mut address = std::ptr::null_mut();
    guard(|| {
        if size > 0 {
            let pool = pool_of(device)?;
            let buffer = alloc_segment(&pool, size)?;
            address = buffer.address().as_ptr::<c_void>();
            lock(&SEGMENTS)
                .insert(address.addr(), Segment { buffer, pool, tickets: FenceSet::default() });
        }
        Ok(())
    });
    address
}

/// PyTorch's free_fn. It waits up to 2 seconds for the work that `stream` has so far, and gives the
/// memory to the driver. If that work or a ticket is still out, a later free or trim does so. With
/// MOORAGE_TORCH_KEEP=1 it does not wait, and keeps the memory for a later allocation. If the
/// stream cannot be fenced, the memory is quarantined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_torch_free(
    address: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    // The address tells both.
    let _ = (size, device);
    guard(|| {
        if address.is_null() {
            return Ok(());
        }
        let segment = lock(&SEGMENTS).remove(&address.addr());
        let Segment { buffer, pool, tickets } =
            segment.ok_or(Error::UnknownAddress(Address::of(address)))?;
        // SAFETY: PyTorch passes a live stream of this device.
        Ok(unsafe { pool.free(buffer, tickets, stream as usize) }?)
    });
}

/// Describes `size` bytes at a tensor's data pointer for a peer. `ticket` may be null; if not, the
/// segment stays registered until it is completed. PyTorch can still give the bytes to another
/// tensor, so keep yours alive until the transfer ends.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_torch_descriptor(
    address: *const c_void,
    size: usize,
    access: u32,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    create(descriptor, || {
        let mut segments = lock(&SEGMENTS);
        let below = segments.range_mut(..=address.addr()).next_back();
        let (start, segment) =
            (below.filter(|(start, it)| address.addr() - **start < it.buffer.len())).ok_or_else(
                || invalid(format!("{address:p} is not in memory that PyTorch got from Moorage")),
            )?;
        let part =
            segment.buffer.describe(access_of(access)?)?.part(address.addr() - start, size)?;
        if ticket.is_some() {
            let (promised, fence) = Ticket::new();
            segment.tickets.insert(fence);
            offer(ticket, handle(moorage_ticket(promised)));
        }
        Ok(moorage_descriptor(part))
    })
}

/// Gives the driver what PyTorch has freed and the pool still holds. `released` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_torch_trim(
    device: c_int,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        offer(released, pool_if_made(device)?.map_or(Ok(0), |pool| pool.trim())?);
        Ok(())
    })
}

/// As moorage_pool_stats, for a GPU's pool. Its peak_live counts the segments that it keeps too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_torch_stats(
    device: c_int,
    stats: *mut moorage_stats,
) -> moorage_status {
    guard(|| {
        let figures = pool_if_made(device)?.map_or_else(Stats::default, |pool| pool.stats());
        // SAFETY: `stats` is null or has the size that it states.
        unsafe { write_stats(stats, figures) }
    })
}
