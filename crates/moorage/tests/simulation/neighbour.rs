//! A second device, whose streams may use a pool's buffers once that pool has granted it access.

use std::collections::BTreeSet;
use std::sync::Mutex;

use moorage::backend::sim::Sim;
use moorage::{Error, Result, Stream};

use crate::actor::{Actor, MOST_HELD};
use crate::oracle::POOLS;

pub(crate) struct Neighbour {
    pub(crate) sim: Sim,
    streams: [Stream; 2],
    /// The pools' numbers. It is locked during a grant, so nobody sees one that is half made.
    granted: Mutex<BTreeSet<usize>>,
}

impl Neighbour {
    pub(crate) fn new() -> Self {
        let sim = Sim::new();
        let streams = [sim.stream(), sim.foreign_stream()].map(Result::unwrap);
        Self { sim, streams, granted: Mutex::default() }
    }

    pub(crate) fn admit(&self, pool: usize, grant: impl FnOnce(&Sim) -> Result<()>) -> Result<()> {
        let mut granted = self.granted.lock().unwrap();
        grant(&self.sim).map(|()| _ = granted.insert(pool))
    }

    fn is_admitted_to(&self, pool: usize) -> bool {
        self.granted.lock().unwrap().contains(&pool)
    }
}

impl<'a> Actor<'a> {
    fn stream_of_neighbour(&mut self) -> &'a Stream {
        &self.world.neighbour.streams[self.random.usize(..2)]
    }

    pub(crate) fn grant_access(&mut self) -> Option<()> {
        let (world, number) = (self.world, self.random.usize(..POOLS));
        let outcome = world.neighbour.admit(number, |sim| match world.pools.get(number) {
            Some(pool) => pool.grant_access(sim),
            None => world.blocks.grant_access(sim),
        });
        outcome.inspect_err(|cause| self.host.excuse(cause)).ok()
    }

    /// It may get bytes on which that stream still has work.
    pub(crate) fn allocate_for_neighbour(&mut self) -> Option<()> {
        let stream = (self.held.len() < MOST_HELD).then(|| self.stream_of_neighbour())?;
        let held = self.allocate_on(Some(stream))?;
        self.keep(held, Some(stream));
        Some(())
    }

    pub(crate) fn launch_on_neighbour(&mut self) -> Option<()> {
        let (neighbour, stream, mut held) =
            (&self.world.neighbour, self.stream_of_neighbour(), self.pick()?);
        let (pool, was_admitted) = (held.block.pool, neighbour.is_admitted_to(held.block.pool));
        let outcome = self.launch_kernel_on(&neighbour.sim, stream, &mut held);
        self.held.push(held);
        if let Err(Error::WrongDevice { .. }) = outcome {
            assert!(!was_admitted, "a device was refused after its grant");
            self.world.model.count("kernels that lacked a grant");
            return None;
        }
        self.client().judge(&[pool], outcome)?;
        assert!(neighbour.is_admitted_to(pool), "a device got in without a grant");
        Some(())
    }
}
