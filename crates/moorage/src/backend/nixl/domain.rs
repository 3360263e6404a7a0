//! Registering memory with an agent.

use std::sync::Arc;

use super::NAME;
use super::metadata::Metadata;
use super::place::{Place, kind_and_device};
use super::shared::{Shared, State};
use super::wire::Key;
use crate::backend::ending::Ending;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::region::{Access, Domain, Registration};

#[derive(Debug)]
pub(super) struct NixlDomain(pub(super) Arc<Shared>);

// SAFETY: registering leaves the bytes alone, and the name is a constant. A place is deregistered only
// when no job of ours uses it, and from then on a peer's unsafe put or get is no longer allowed.
unsafe impl Domain for NixlDomain {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, memory: MemoryType) -> bool {
        kind_and_device(memory).is_ok()
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        if span.len == 0 || span.address.0 == 0 {
            return Err(Error::invalid("span", "it is empty, or starts at address 0"));
        }
        if access.contains(Access::REMOTE_ATOMIC) {
            return Err(super::no_atomics());
        }
        let (place, agent_id) = (Place::of(span)?, self.0.address.id);
        // SAFETY: the caller vouches that the span is mapped.
        let (serial, metadata) = self.0.with(|state| unsafe { register(state, place) })?;
        let key = Key { agent_id, serial, place, metadata }.to_bytes();
        let (shared, ending) = (self.0.clone(), Ending::default());
        Ok(Box::new(NixlRegistration { shared, place, serial, key, ending }))
    }
}

/// Gives the new registration's serial and metadata.
///
/// # Safety
///
/// The place is mapped until it is deregistered.
unsafe fn register(state: &mut State, place: Place) -> Result<(u64, Metadata)> {
    if let Some((other, _)) = state.registered.overlapping(place).next() {
        return Err(Error::Unsupported(format!(
            "NIXL finds registrations by address, and this one would overlap that of {} bytes at {:#x}",
            other.len, other.start
        )));
    }
    // Places sort by their kind first, and there are two kinds.
    let ends = [state.registered.0.first_key_value(), state.registered.0.last_key_value()];
    let has_registered = ends.into_iter().flatten().any(|(other, _)| other.kind == place.kind);
    // SAFETY: the caller's promise.
    unsafe { state.agent.register(place, has_registered) }?;
    let metadata = state.agent.metadata(Some(place)).inspect_err(|_| {
        // SAFETY: no request knows the place yet.
        let _ = unsafe { state.agent.deregister(place) };
    })?;
    let serial = state.next_number();
    state.registered.0.insert(place, serial);
    Ok((serial, metadata))
}

#[derive(Debug)]
struct NixlRegistration {
    shared: Arc<Shared>,
    place: Place,
    serial: u64,
    key: Vec<u8>,
    ending: Ending,
}

impl NixlRegistration {
    fn end(&self, state: &mut State) -> Result<()> {
        if state.peers.values().any(|peer| peer.uses_registration(self.serial)) {
            return Err(Error::Busy("a NIXL transfer"));
        }
        // SAFETY: no job uses it, and whoever posts a request of their own keeps its memory.
        unsafe { state.agent.deregister(self.place) }?;
        state.registered.0.remove(&self.place);
        Ok(())
    }
}

impl Registration for NixlRegistration {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> Result<()> {
        self.ending.once(|| self.shared.with(|state| self.end(state)))
    }
}
