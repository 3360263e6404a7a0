//! Registrations and their keys.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::calls::{Call, exhausted, refusal};
use super::cover::Cover;
use super::device::Device;
use super::domain::SimDomainBuilder;
use super::memory::unique_id;
use super::transfers::Transfers;
use crate::backend::ending::Ending;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::region::{Access, Domain, Registration};
use crate::sync::lock;

/// A key is this, the process id and a unique id, so that another process's is never taken.
const MAGIC: [u8; 4] = *b"simk";
const KEY_LEN: usize = 16;

/// What a live key allows.
#[derive(Debug)]
pub(super) struct Grant {
    pub(super) span: Span,
    pub(super) access: Access,
    /// The device that must object if the span is released.
    pub(super) keeper: Arc<Device>,
}

/// The state of one domain. Clones are the same one.
#[derive(Clone, Debug)]
pub(super) struct Card(Arc<State>);

#[derive(Debug)]
pub(super) struct State {
    settings: SimDomainBuilder,
    /// Held during every transfer, so that none outlasts its key. Taken before a device's locks.
    pub(super) keys: Mutex<BTreeMap<u64, Grant>>,
    /// The spans of `keys`, kept only by an exclusive domain. Changed under the lock of `keys`.
    taken: Mutex<Cover>,
    pub(super) refused: Mutex<Cover>,
    /// Taken before `keys`.
    pub(super) transfers: Mutex<Transfers>,
}

impl Deref for Card {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl Card {
    pub(super) fn new(settings: SimDomainBuilder, refused: Cover) -> Self {
        let (keys, taken, transfers) = Default::default();
        Self(Arc::new(State { settings, keys, taken, refused: Mutex::new(refused), transfers }))
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.settings.device
    }

    pub(super) fn check_supports(&self, memory: MemoryType) -> Result<()> {
        if self.supports(memory) {
            return Ok(());
        }
        Err(Error::Unsupported(format!("domain {} cannot register {memory} memory", self.name())))
    }

    pub(super) fn grant(&self, key: u64, span: Span, access: Access) -> Result<()> {
        let (Span { address, len, memory }, call) = (span, Call::Register);
        let SimDomainBuilder { max_keys, max_registration, .. } = self.settings;
        self.check_supports(memory)?;
        if len == 0 || len > max_registration {
            let reason = format!("it has {len} bytes, not 1 to {max_registration}");
            return Err(Error::invalid("registration", reason));
        }
        if lock(&self.refused).meets(span) {
            let detail = format!("{len} bytes at {address} overlap a refused range");
            return Err(refusal(call.name(), libc::EFAULT, detail));
        }
        let keeper = self.device().keeper(memory);
        if keeper.reaches(memory) {
            let checked = lock(&keeper.memory).check(span);
            checked.map_err(|misuse| self.device().violation(call.name(), misuse))?;
        }
        let mut keys = lock(&self.keys);
        if keys.len() >= max_keys {
            return Err(exhausted(
                call,
                len,
                format_args!("all {max_keys} keys are in use; raise `max_keys`"),
            ));
        }
        if self.settings.exclusive {
            let mut taken = lock(&self.taken);
            if taken.meets(span) {
                let detail = format!("some of {len} bytes at {address} are already registered");
                return Err(refusal(call.name(), libc::EEXIST, detail));
            }
            taken.add(span);
        }
        lock(&keeper.memory).registered.add(span);
        keys.insert(key, Grant { span, access, keeper });
        self.device().live_keys.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn revoke(&self, key: u64) -> Option<Span> {
        let mut keys = lock(&self.keys);
        let Grant { span, keeper, .. } = keys.remove(&key)?;
        lock(&self.taken).remove(span);
        lock(&keeper.memory).registered.remove(span);
        self.device().live_keys.fetch_sub(1, Ordering::Relaxed);
        Some(span)
    }
}

// SAFETY: registering touches no bytes, and a transfer holds `keys` from its check to its end.
unsafe impl Domain for Card {
    fn name(&self) -> &str {
        &self.settings.name
    }

    fn supports(&self, memory: MemoryType) -> bool {
        self.settings.kinds.as_ref().is_none_or(|kinds| kinds.contains(&memory.kind))
    }

    fn max_registration(&self) -> usize {
        self.settings.max_registration
    }

    fn allows_overlap(&self) -> bool {
        !self.settings.exclusive
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        self.device().enter(Call::Register, span.len)?;
        let key = unique_id();
        self.grant(key, span, access)?;
        Ok(Box::new(SimRegistration::new(self, key, false)))
    }

    fn is_alive(&self) -> bool {
        self.device().is_alive()
    }
}

#[derive(Debug)]
pub(super) struct SimRegistration {
    card: Card,
    key: u64,
    packed: [u8; KEY_LEN],
    adopted: bool,
    ending: Ending,
}

impl SimRegistration {
    pub(super) fn new(card: &Card, key: u64, adopted: bool) -> Self {
        Self { card: card.clone(), key, packed: pack(key), adopted, ending: Ending::default() }
    }

    fn end(&self) -> Result<()> {
        let device = self.card.device();
        device.enter(Call::Deregister, 0)?;
        if self.adopted {
            let misuse = "an adopted registration ends only with its allocation";
            return Err(device.violation(Call::Deregister.name(), misuse));
        }
        let span = self.card.revoke(self.key);
        if let (Some(span), Some(callback)) = (span, &self.card.settings.on_deregister) {
            callback(span);
        }
        Ok(())
    }
}

impl Registration for SimRegistration {
    fn key(&self) -> &[u8] {
        &self.packed
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        !self.adopted
    }

    fn revoke(&self) -> Result<()> {
        self.ending.once(|| self.end())
    }
}

fn pack(key: u64) -> [u8; KEY_LEN] {
    let mut packed = [0; KEY_LEN];
    packed[..4].copy_from_slice(&MAGIC);
    packed[4..8].copy_from_slice(&std::process::id().to_le_bytes());
    packed[8..].copy_from_slice(&key.to_le_bytes());
    packed
}

pub(super) fn unpack(packed: &[u8]) -> Result<u64> {
    let key = packed.last_chunk().map(|&id| u64::from_le_bytes(id));
    key.filter(|&key| pack(key) == packed)
        .ok_or_else(|| Error::invalid("key", "no simulated domain of this process made it"))
}
