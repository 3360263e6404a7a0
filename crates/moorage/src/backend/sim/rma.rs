//! One-sided transfers from a domain to itself.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::calls::{Call, refusal};
use super::device::Device;
use super::keys::{Card, Grant, unpack};
use super::memory::Checked;
use super::transfers;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, RemoteAddress, Span};
use crate::region::{
    Access, Atomic, Completion, Direction, Domain, ListDescriptor, Rma, Width, Window,
    forward_to_atomic,
};
use crate::stream::Ticket;
use crate::sync::lock;

/// The step of a copy from one device to another, which goes through the host.
const STAGING: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct LoopBack(pub(super) Arc<Card>);

impl LoopBack {
    fn window(&self, key: &[u8], address: RemoteAddress, len: usize) -> Result<SimWindow> {
        self.0.device().enter(Call::Open, 0)?;
        let key = unpack(key)?;
        let keys = lock(&self.0.keys);
        let Grant { span, keeper, .. } = authorise(&keys, key, Call::Open, Access::LOCAL)?;
        check_reaches(keeper, span.memory)?;
        let remote = span.part((address.0 as usize).wrapping_sub(span.address.0), len)?;
        Ok(SimWindow { card: Arc::clone(&self.0), key, remote, started: Mutex::default() })
    }

    /// An operation for each entry that has bytes.
    fn plan(&self, call: Call, list: &ListDescriptor, local: &[Span]) -> Result<Vec<Operation>> {
        let windows =
            list.open_groups(self.domain_name(), |key, at, len| self.window(key, at, len))?;
        let steps = list.steps(&windows, local);
        steps.map(|(window, local, offset)| window.plan(call, local, offset)).collect()
    }
}

// SAFETY: see `SimWindow`. A list's ticket is completed only once its operations are forgotten.
unsafe impl Rma for LoopBack {
    fn domain_name(&self) -> &str {
        self.0.name()
    }

    unsafe fn open(
        &self,
        key: &[u8],
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>> {
        Ok(Box::new(self.window(key, address, len)?))
    }

    fn progress(&self) -> Result<()> {
        transfers::progress(&self.0);
        Ok(())
    }

    unsafe fn transfer(
        &self,
        direction: Direction,
        list: &ListDescriptor,
        local: &[Span],
        ticket: Ticket,
    ) -> Result<Box<dyn Completion>> {
        let call = match direction {
            Direction::Get => Call::Get,
            Direction::Put => Call::Put,
        };
        match self.plan(call, list, local) {
            Ok(operations) => Ok(transfers::start(&self.0, operations, ticket)),
            Err(cause) => {
                // SAFETY: nothing was started.
                unsafe { ticket.complete() };
                Err(cause)
            }
        }
    }
}

/// One put or get that has been checked, and has not happened yet.
#[derive(Debug)]
pub(super) struct Operation {
    call: Call,
    key: u64,
    target: Span,
    source: Span,
}

impl Operation {
    pub(super) fn land(self, card: &Card) -> Result<()> {
        let Self { call, key, target, source } = self;
        let (device, keys) = (card.device(), lock(&card.keys));
        authorise(&keys, key, call, Access::LOCAL)?;
        // SAFETY: the key is live and stays so, and whoever started the operation vouches for
        // both ends until a flush succeeds or its ticket is completed.
        unsafe { copy(device, target, source) }.map_err(|why| device.violation(call.name(), why))
    }
}

#[derive(Debug)]
struct SimWindow {
    card: Arc<Card>,
    key: u64,
    remote: Span,
    /// Held throughout a flush, so that a second flush waits for the first.
    started: Mutex<Vec<Operation>>,
}

impl SimWindow {
    fn plan(&self, call: Call, local: Span, offset: usize) -> Result<Operation> {
        let device = self.card.device();
        device.enter(call, local.len)?;
        let remote = self.remote.part(offset, local.len)?;
        check_reaches(&device.keeper(local.memory), local.memory)?;
        let (right, target, source) = match call {
            Call::Put => (Access::REMOTE_WRITE, remote, local),
            _ => (Access::REMOTE_READ, local, remote),
        };
        authorise(&lock(&self.card.keys), self.key, call, right)?;
        Ok(Operation { call, key: self.key, target, source })
    }

    fn start(&self, call: Call, local: Span, offset: usize) -> Result<()> {
        self.plan(call, local, offset).map(|operation| lock(&self.started).push(operation))
    }
}

// SAFETY: local spans are touched only inside a flush, which forgets them.
unsafe impl Window for SimWindow {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        self.start(Call::Put, local, offset)
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        self.start(Call::Get, local, offset)
    }

    forward_to_atomic!();

    unsafe fn atomic(
        &self,
        offset: usize,
        width: Width,
        operation: Atomic,
        _: Duration,
    ) -> Result<u64> {
        let (device, call) = (self.card.device(), Call::Atomic);
        device.enter(call, 0)?;
        let word = self.remote.part(offset, width.bytes())?;
        if !word.address.0.is_multiple_of(word.len) {
            let reason = format!("{} is not a multiple of {}", word.address, word.len);
            return Err(Error::invalid("atomic address", reason));
        }
        let keys = lock(&self.card.keys);
        let grant = authorise(&keys, self.key, call, Access::REMOTE_ATOMIC)?;
        // SAFETY: the word is aligned and registered, and the caller vouches for its other users.
        let outcome = unsafe { lock(&grant.keeper.memory).update(word, width, operation) };
        outcome.map_err(|misuse| device.violation(call.name(), misuse))
    }

    fn flush(&self, _: Duration) -> Result<()> {
        self.card.device().enter(Call::Flush, 0)?;
        // As on a network card, the first failure discards the transfers behind it.
        lock(&self.started).drain(..).try_for_each(|operation| operation.land(&self.card))
    }
}

fn authorise(keys: &BTreeMap<u64, Grant>, key: u64, call: Call, right: Access) -> Result<&Grant> {
    let detail = match keys.get(&key) {
        Some(grant) if grant.access.contains(right) => return Ok(grant),
        Some(_) => "the key does not give that right",
        None => "the key is stale, or belongs to another domain",
    };
    Err(refusal(call.name(), libc::EACCES, detail))
}

fn check_reaches(keeper: &Device, memory: MemoryType) -> Result<()> {
    if keeper.reaches(memory) {
        return Ok(());
    }
    Err(Error::Unsupported(format!("a simulated transfer cannot reach {memory} memory")))
}

/// # Safety
///
/// As for [`Memory::copy`](super::memory::Memory::copy).
unsafe fn copy(device: &Arc<Device>, target: Span, source: Span) -> Checked<()> {
    let (to, from) = (device.keeper(target.memory), device.keeper(source.memory));
    if Arc::ptr_eq(&to, &from) {
        // SAFETY: the contract is the same.
        return unsafe { lock(&to.memory).copy(target, source) };
    }
    let mut staging = vec![0_u8; STAGING.min(source.len)];
    for offset in (0..source.len).step_by(STAGING) {
        let stage = Span::host(&raw mut staging[..STAGING.min(source.len - offset)]);
        let piece =
            |span: Span| Span { address: span.address.offset(offset), len: stage.len, ..span };
        // SAFETY: the staging bytes are ours alone, and the pieces lie in the caller's spans.
        unsafe {
            lock(&from.memory).copy(stage, piece(source))?;
            lock(&to.memory).copy(piece(target), stage)?;
        }
    }
    Ok(())
}
