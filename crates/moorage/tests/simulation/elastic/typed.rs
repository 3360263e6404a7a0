//! Arrays and shadow objects in the tenants' pools.

use std::sync::Arc;

use moorage::Pool;
use moorage::memory::Span;
use moorage::typed::{Array, Shadow, ShadowPool};

use super::actor::Actor;
use super::buffers::{Facts, Held, Stamp};
use super::world::World;
use crate::actor::range_of;
use crate::model::Block;

const MOST_OBJECTS: usize = 6;
const SLAB_LEN: usize = 64 << 10;
/// Objects of these lengths fill a slab exactly.
const OBJECT_LENS: [usize; 2] = [64, 8192];

/// The objects are in the first tenant.
pub(super) struct Shadows {
    pool: ShadowPool,
    objects: Vec<Object>,
}

struct Object {
    shadow: Shadow<[u8]>,
    slab: Arc<Block>,
    /// Every byte of its device half, unless a failure has left that open.
    stamp: Option<Stamp>,
}

impl Shadows {
    pub(super) fn new(device: &Pool, host: &Pool) -> Self {
        Self { pool: ShadowPool::new(device.clone(), host.clone()).unwrap(), objects: Vec::new() }
    }

    pub(super) fn drop_in(self, world: &World) {
        let slabs = self.objects.into_iter().filter_map(|object| Arc::into_inner(object.slab));
        slabs.for_each(|slab| world.model.release(range_of(slab.span), Vec::new()));
    }
}

impl Actor<'_> {
    /// Whether what was written with this stamp must still be there.
    pub(super) fn has_lasted(&self, stamp: Stamp) -> bool {
        self.world.shape.has_bytes && stamp.discards == self.tenant().history().discards
    }

    /// Makes an array, resizes and reads it, and keeps it as a buffer.
    pub(super) fn make_array(&mut self) -> Option<()> {
        let (world, stamp) = (self.world, self.new_stamp());
        let mut elements = vec![u32::from(stamp.byte); self.random.usize(1..2000)];
        let (stream, len) = (self.stream(), self.random.usize(1..2000));
        let mut array =
            self.if_awake(Array::from_slice(&self.tenant().pool, &elements, &stream))?;
        let [resizing, reading] = [self.stream(), self.stream()];
        self.if_awake(array.resize(len, &resizing))?;
        let found = self.if_awake(array.to_vec(&reading))?;
        elements.resize(len, 0);
        assert!(found == elements || !self.has_lasted(stamp), "an array lost its elements");
        let buffer = array.into_buffer();
        let facts = Facts::bare(self.owner, buffer.span());
        assert!(world.model.acquire(facts.range()).is_empty(), "an array overtook earlier work");
        world.held.lock().unwrap().push(Held { buffer, facts, graph: None });
        Some(())
    }

    pub(super) fn with_shadows(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Shadows) -> Option<()>,
    ) -> Option<()> {
        self.owner = 0;
        work(self, self.world.shadows.lock().unwrap().as_mut()?)
    }

    pub(super) fn add_object(&mut self, Shadows { pool, objects }: &mut Shadows) -> Option<()> {
        let len = self.random.choice(OBJECT_LENS).filter(|_| objects.len() < MOST_OBJECTS)?;
        let (stream, stamp) = (self.stream(), Some(Stamp { byte: 0, ..self.new_stamp() }));
        let shadow = self.if_awake(pool.alloc_bytes(len, 8, &stream))?;
        let (address, memory) = (shadow.address(), self.tenant().pool.memory_type());
        assert!(
            objects.iter().all(|it| it.shadow.address() != address),
            "two objects share a slot"
        );
        let neighbour = objects.iter().find(|it| range_of(it.slab.span).contains(&address.0));
        let slab = neighbour.map(|it| it.slab.clone()).unwrap_or_else(|| {
            // The first object of a slab lies at its start.
            let span = Span { address, len: SLAB_LEN, memory };
            let works = self.world.model.acquire(range_of(span));
            assert!(works.iter().all(|work| !work.bars_reuse), "a slab was reused too early");
            self.world.send_away(self.owner, span)
        });
        objects.push(Object { shadow, slab, stamp });
        Some(())
    }

    pub(super) fn edit_object(&mut self, Shadows { pool, objects }: &mut Shadows) -> Option<()> {
        let (object, stamp) = (self.random.choice(objects)?, self.new_stamp());
        let (stream, twin) = (self.stream(), pool.twin_mut(object.shadow.address()));
        twin.inspect_err(|cause| self.excuse(cause)).ok()?.fill(stamp.byte);
        object.stamp = None;
        self.if_awake(pool.upload(object.shadow, &stream))?;
        object.stamp = Some(stamp);
        Some(())
    }

    /// Finds the last edit on the device, and then frees the object.
    pub(super) fn free_object(&mut self, Shadows { pool, objects }: &mut Shadows) -> Option<()> {
        let (place, model) = (self.random.choice(0..objects.len())?, &self.world.model);
        let (Object { shadow, slab, stamp }, stream) = (&objects[place], self.stream());
        self.if_awake(pool.download(*shadow, &stream))?;
        let twin = pool.twin(shadow.address()).inspect_err(|cause| self.excuse(cause)).ok()?;
        let expected = stamp.filter(|&it| self.has_lasted(it));
        assert!(
            expected.is_none_or(|it| twin == vec![it.byte; twin.len()]),
            "an object lost its bytes"
        );
        let is_last = objects.iter().filter(|it| Arc::ptr_eq(&it.slab, slab)).count() == 1;
        let vacated = is_last.then(|| range_of(slab.span));
        vacated.iter().for_each(|slab| model.release(slab.clone(), Vec::new()));
        let freed = self.if_awake(pool.free(*shadow, &stream));
        match freed {
            Some(()) => drop(objects.swap_remove(place)),
            None => vacated.into_iter().for_each(|slab| _ = model.acquire(slab)),
        }
        freed
    }
}
