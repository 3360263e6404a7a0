//! The steps on frozen buffers, parts and batches, in a world whose pools sleep.

use std::sync::Arc;

use moorage::Error;
use moorage::backend::sim::{Sim, SimDomain};

use super::actor::Actor;
use super::buffers::{Facts, Held, stamped_offsets};
use super::shape::Failures;
use super::world::World;
use crate::model::{Block, Model};
use crate::requests::{Client, Contents, Host, Piece, Requests};
use crate::streams::Streams;

impl<'a> Actor<'a> {
    pub(super) fn client(&mut self) -> Client<'a> {
        Client { host: self.world, random: self.random.fork(), is_alone: self.is_alone }
    }

    pub(super) fn shelve(&mut self) -> Option<()> {
        let Held { buffer, facts: Facts { owner, span, works, stamp, .. }, .. } =
            self.pick_buffer(|held| held.graph.is_none() && held.facts.given.is_none())?;
        let contents = stamp.map_or_else(Contents::default, |stamp| Contents {
            samples: stamped_offsets(span).map(|offset| (offset, stamp.byte)).collect(),
            discards: stamp.discards,
        });
        let block = Arc::new(Block { pool: owner, span, hold: None });
        self.client().shelve([Piece::new(buffer, block, works, contents)]);
        Some(())
    }

    pub(super) fn unshelve(&mut self) -> Option<()> {
        let (buffer, block, works) = self.client().pick(Piece::is_plain_block)?.into_buffer();
        let facts = Facts { works, ..Facts::bare(block.pool, block.span) };
        self.world.held.lock().unwrap().push(Held { buffer, facts, graph: None });
        Some(())
    }
}

impl Host for World {
    fn sim(&self) -> &Sim {
        &self.sim
    }

    fn model(&self) -> &Arc<Model> {
        &self.model
    }

    fn streams(&self) -> &Streams {
        &self.streams
    }

    fn requests(&self) -> &Requests {
        &self.requests
    }

    fn has_bytes(&self) -> bool {
        self.shape.has_bytes
    }

    fn card(&self, pool: usize) -> Option<&SimDomain> {
        Some(&self.tenants[pool].required[0])
    }

    fn may_quarantine(&self) -> bool {
        self.shape.failures == Failures::Streams
    }

    #[track_caller]
    fn excuse(&self, cause: &Error) {
        assert!(self.damage() > Failures::None, "no failure was injected, yet: {cause}");
    }

    fn let_go(&self, _: Vec<Arc<Block>>, give_back: Box<dyn FnOnce() + '_>) {
        give_back();
    }

    fn is_asleep(&self, pool: usize) -> bool {
        self.tenants[pool].history().is_asleep
    }

    fn discards(&self, pool: usize) -> u64 {
        self.tenants[pool].history().discards
    }
}
