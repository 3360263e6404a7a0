//! Mapping shared loans, and copies on streams between those mappings and other buffers.

use moorage::Kind;
use moorage::share::Import;

use super::actor::Actor;
use super::buffers::{Facts, Held};
use super::loans::Transfer;
use super::shape::Failures;
use crate::model::Work;

impl Actor<'_> {
    /// Maps a loan as another process would, and finds the owner's bytes there.
    pub(super) fn import(&mut self) -> Option<()> {
        let (world, owner) = (self.world, self.owner);
        // Only the descriptor of a shared loan has a key beside the card's.
        let is_shared =
            |it: &Transfer| it.facts.owner == owner && it.lent.descriptor.domains().len() > 1;
        let mut transfer = self.pick(&world.transfers, is_shared)?;
        let source = world.sim.source(Kind::Device).unwrap();
        // SAFETY: a pool made the descriptor, and the peer writes only once the import is gone.
        let import = unsafe { Import::open(&transfer.lent.descriptor, &source) };
        transfer.import = import.inspect_err(|cause| self.excuse(cause)).ok();
        let imported = transfer
            .import
            .as_ref()
            .map(|it| world.check_stamp(&transfer.facts, it.span().address));
        world.transfers.lock().unwrap().push(transfer);
        imported
    }

    /// Gives `work` an import, what is known of its loan, and another buffer of that pool.
    pub(super) fn with_import(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Import, &mut Facts, &mut Held) -> Option<()>,
    ) -> Option<()> {
        let (world, owner) = (self.world, self.owner);
        // If a stream fails under a copy, its loan never ends.
        (world.shape.shareable && world.shape.failures < Failures::Streams).then_some(())?;
        let suits = |it: &Transfer| it.facts.owner == owner && it.import.is_some();
        let mut transfer = self.pick(&world.transfers, suits).or_else(|| {
            self.lend()?;
            self.import()?;
            self.pick(&world.transfers, suits)
        })?;
        let outcome = self.with_buffer(|this, held| {
            work(this, transfer.import.as_mut()?, &mut transfer.facts, held)
        });
        world.transfers.lock().unwrap().push(transfer);
        outcome
    }

    /// Copies the first byte, which a kernel on any stream must then find.
    pub(super) fn copy_from_import(
        &mut self,
        import: &mut Import,
        lent: &mut Facts,
        Held { buffer, facts, .. }: &mut Held,
    ) -> Option<()> {
        let (copying, checking, work) = (self.stream(), self.stream(), Work::default());
        self.if_awake(buffer.copy_from_import(0, import, 0..1, &copying))?;
        facts.stamp = None;
        let expected = lent.stamp.filter(|&it| self.has_lasted(it));
        let (sim, model) = (self.world.sim.clone(), self.world.model.clone());
        let (address, this) = (facts.span.address, work.clone());
        let kernel = move || {
            let mut found = [0];
            sim.read(address, &mut found).unwrap();
            let is_right = expected.is_none_or(|it| found == [it.byte]);
            model.require(is_right, "a copy from an import did not arrive");
            this.finish();
        };
        let _guard = self.if_awake(buffer.use_on(&checking))?;
        self.world.sim.enqueue(&checking, kernel).unwrap();
        facts.works.push(work);
        Some(())
    }

    /// Copies the first byte. If that outlasted the import, it would spoil the stamp that ends the loan.
    pub(super) fn copy_to_import(
        &mut self,
        import: &mut Import,
        lent: &mut Facts,
        held: &mut Held,
    ) -> Option<()> {
        let stream = self.stream();
        self.if_awake(held.buffer.copy_to_import(0..1, import, 0, &stream))?;
        lent.stamp = None;
        Some(())
    }
}
