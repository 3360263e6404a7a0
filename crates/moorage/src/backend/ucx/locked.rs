//! The worker's state under its lock, with a GPU current where UCX needs one.
//!
//! Before 1.19, UCX's CUDA transports fail on a thread that has no context, and Moorage leaves none
//! behind. They make their streams in the first context that they meet, so the first GPU whose
//! memory a worker sees is current in all its later calls, on whichever thread.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;

use super::outcome::Delivery;
use super::worker::State;
use crate::backend::gpu::{CurrentGpu, make_current_for};
use crate::error::Result;
use crate::memory::MemoryType;

pub(super) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    current: Option<CurrentGpu>,
    /// It comes last, so that it drops after the lock is free.
    delivery: Delivery,
}

impl<'a> Locked<'a> {
    #[inline]
    pub(super) fn new(state: MutexGuard<'a, State>) -> Self {
        // If the driver has gone, the calls that needed it fail, and the others must still work.
        let current = state.gpu.and_then(|memory| make_current_for(memory).ok().flatten());
        Self { state, current, delivery: Delivery::default() }
    }

    /// Call it before UCX is given `memory`.
    #[inline]
    pub(super) fn prepare_for(&mut self, memory: MemoryType) -> Result<()> {
        if self.needs_context(memory) && self.state.gpu.is_none() {
            self.current = make_current_for(memory)?;
            self.state.gpu = Some(memory);
        }
        Ok(())
    }

    /// As [`prepare_for`](Self::prepare_for), and makes that memory's own GPU current for as long
    /// as the result lives: a registration takes the current GPU for its owner.
    pub(super) fn prepare_to_register(&mut self, memory: MemoryType) -> Result<Option<CurrentGpu>> {
        self.prepare_for(memory)?;
        if self.needs_context(memory) { make_current_for(memory) } else { Ok(None) }
    }

    #[inline]
    fn needs_context(&self, memory: MemoryType) -> bool {
        (memory.is_cuda() || memory.is_cuda_managed()) && self.context.api.version() < [1, 19, 0]
    }

    /// Lets go of the lock, and keeps the GPU current.
    pub(super) fn unlock(mut self) -> Option<CurrentGpu> {
        self.current.take()
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.state.peers.news.is_empty() {
            self.delivery.0 = std::mem::take(&mut self.state.peers.news);
        }
        // A driver that went to sleep before this work was started may not be told of it by UCX.
        let State { alarm, peers, .. } = &mut *self.state;
        if std::mem::take(&mut peers.has_new_work)
            && let Some(alarm) = alarm.as_mut().filter(|alarm| alarm.is_set)
        {
            alarm.ring();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
