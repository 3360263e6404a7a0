//! Preparing each block of a block pool once.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use super::CLASS;
use crate::error::Result;
use crate::memory::Address;
use crate::pool::buffer::Buffer;
use crate::region::Region;
use crate::sync::lock;

type Initialise = dyn Fn(&mut Buffer) -> Result<()> + Send + Sync;

pub(super) struct Initialiser {
    initialise: Box<Initialise>,
    prepared: Mutex<Prepared>,
}

#[derive(Default)]
struct Prepared {
    /// The prepared blocks of each segment, by the address of its record. The weak reference keeps a
    /// later segment from getting that address, so a trimmed block is prepared again.
    segments: HashMap<usize, (Weak<Region>, HashSet<Address>)>,
    /// The count at which the segments that are gone are next forgotten.
    sweep_at: usize,
}

impl Prepared {
    fn in_segment(&mut self, segment: &Arc<Region>) -> &mut HashSet<Address> {
        if self.segments.len() >= self.sweep_at {
            self.segments.retain(|_, (segment, _)| segment.strong_count() > 0);
            self.sweep_at = 2 * self.segments.len() + 2;
        }
        let known = self.segments.entry(Arc::as_ptr(segment).addr());
        &mut known.or_insert_with(|| (Arc::downgrade(segment), HashSet::new())).1
    }
}

impl Initialiser {
    pub(super) fn new(
        initialise: impl Fn(&mut Buffer) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { initialise: Box::new(initialise), prepared: Mutex::default() }
    }

    /// Runs the initialiser if the block is new. From then on thread caches may take the block.
    pub(super) fn prepare(&self, block: &mut Buffer) -> Result<()> {
        let (address, Some(segment)) = (block.address(), block.lease.region.as_ref()) else {
            return Ok(());
        };
        if !lock(&self.prepared).in_segment(segment).contains(&address) {
            let identity = Arc::downgrade(segment);
            (self.initialise)(block)?;
            // The initialiser could have swapped the buffer for another, or for a part of it.
            let segment =
                block.lease.region.as_ref().filter(|it| Arc::as_ptr(it) == identity.as_ptr());
            let Some(segment) =
                segment.filter(|_| block.address() == address && !block.lease.is_part())
            else {
                return Ok(());
            };
            lock(&self.prepared).in_segment(segment).insert(address);
        }
        block.lease.set_class(CLASS);
        Ok(())
    }
}
