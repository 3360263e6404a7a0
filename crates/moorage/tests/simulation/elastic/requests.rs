//! How the shelf and the base's program get the tenants' buffers, and what the audit then knows of them.

use std::sync::{Arc, Weak};

use moorage::backend::sim::{Sim, SimDomain};
use moorage::memory::Span;
use moorage::pool::BlockPool;
use moorage::{Error, Stream};

use super::actor::Actor;
use super::buffers::{Facts, Held, stamped_offsets};
use super::shape::Failures;
use super::world::{FIRST_TENANT, Tenant, World};
use crate::model::{Block, Model};
use crate::requests::{Client, Contents, Holdings, Host, Piece, Requests};
use crate::streams::Streams;

/// A tenant's block that the shelf, the base's program or the shadow pool has.
pub(super) struct Away {
    block: Weak<Block>,
    owner: usize,
    pub(super) span: Span,
    /// The bytes on each side that a graph may keep with it.
    pub(super) margin: usize,
}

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
        let block = self.world.send_away(owner, span);
        self.client().shelve([Piece::new(buffer, block, works, contents)]);
        Some(())
    }

    pub(super) fn grant_access(&mut self) -> Option<()> {
        let (pool, neighbour) = (&self.tenant().pool, &self.world.base.neighbour);
        let outcome = neighbour.admit(FIRST_TENANT + self.owner, |sim| pool.grant_access(sim));
        outcome.inspect_err(|cause| self.excuse(cause)).ok()
    }

    pub(super) fn unshelve(&mut self) -> Option<()> {
        let suits = |piece: &Piece| piece.block.pool >= FIRST_TENANT && piece.is_plain_block();
        let (buffer, block, works) = self.client().pick(suits)?.into_buffer();
        let facts = Facts { works, ..Facts::bare(block.pool - FIRST_TENANT, block.span) };
        self.world.held.lock().unwrap().push(Held { buffer, facts, graph: None });
        Some(())
    }
}

impl World {
    fn tenant_of(&self, pool: usize) -> Option<&Tenant> {
        self.tenants.get(pool.checked_sub(FIRST_TENANT)?)
    }

    /// The first claim on a tenant's block. The audit counts the block until the last has ended.
    pub(super) fn send_away(&self, owner: usize, span: Span) -> Arc<Block> {
        let block = Arc::new(Block { pool: FIRST_TENANT + owner, span, hold: None });
        self.away.lock().unwrap().push(Away {
            block: Arc::downgrade(&block),
            owner,
            span,
            margin: 0,
        });
        block
    }

    pub(super) fn for_each_away(&self, owner: usize, visit: impl FnMut(&mut Away)) {
        let mut away = self.away.lock().unwrap();
        away.retain(|it| it.block.strong_count() > 0);
        away.iter_mut().filter(|it| it.owner == owner).for_each(visit);
    }

    pub(super) fn away_blocks(&self, owner: usize) -> Vec<Span> {
        let mut blocks = Vec::new();
        self.for_each_away(owner, |it| blocks.push(it.span));
        blocks
    }

    pub(super) fn shelved(&self, owner: usize) -> Holdings {
        self.base.requests.holdings(FIRST_TENANT + owner)
    }
}

impl Host for World {
    fn sim(&self) -> &Sim {
        &self.sim
    }

    fn finish_all(&self) -> bool {
        self.base.finish_all()
    }

    fn model(&self) -> &Arc<Model> {
        &self.model
    }

    fn streams(&self) -> &Streams {
        &self.base.streams
    }

    fn requests(&self) -> &Requests {
        &self.base.requests
    }

    fn staging(&self) -> &BlockPool {
        self.base.staging()
    }

    fn has_bytes(&self) -> bool {
        self.shape.has_bytes
    }

    fn card(&self, pool: usize) -> Option<&SimDomain> {
        self.tenant_of(pool).map(|it| &it.required[0]).or(self.base.card(pool))
    }

    fn may_quarantine(&self) -> bool {
        self.shape.failures == Failures::Streams
    }

    #[track_caller]
    fn excuse(&self, cause: &Error) {
        assert!(self.damage() > Failures::None, "no failure was injected, yet: {cause}");
    }

    fn let_go(&self, claims: Vec<Arc<Block>>, give_back: Box<dyn FnOnce() + '_>) {
        self.base.let_go(claims, give_back);
    }

    fn allocate_of_tenant(
        &self,
        client: Client,
        stream: Option<&Stream>,
    ) -> Option<crate::actor::Held> {
        let Client { mut random, is_alone, .. } = client;
        let owner = random.usize(..self.tenants.len());
        let mut actor = Actor { world: self, random, owner, is_alone };
        let layout = actor.layout();
        let (buffer, works) = actor.request(layout, stream)?;
        Some(crate::actor::Held { block: self.send_away(owner, buffer.span()), buffer, works })
    }

    fn sleeps(&self, pool: usize) -> u64 {
        self.tenant_of(pool).map_or(0, |it| it.history().sleeps)
    }

    fn is_asleep(&self, pool: usize) -> bool {
        self.tenant_of(pool).is_some_and(|it| it.history().is_asleep)
    }

    fn discards(&self, pool: usize) -> u64 {
        self.tenant_of(pool).map_or(0, |it| it.history().discards)
    }
}
