//! Many copies in one call.

use std::borrow::Borrow;
use std::sync::Arc;

use super::{Batch, Buffer};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::stream::{Beginning, Stream};

impl Buffer {
    /// Copies each of `sources` to the buffer at its place in `targets`, asynchronously.
    ///
    /// Pairs that are neighbours on both sides become one copy, whatever their order, and a driver that
    /// has batched copies gets one call. `stream` waits once for each other stream, and one event ends
    /// all of it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the counts differ, or the lengths of a pair; nothing is copied then. After
    /// the driver's error, any of the targets may have been written.
    pub fn copy_batch<'a, B: Borrow<Buffer> + 'a>(
        targets: impl IntoIterator<Item = &'a mut Buffer>,
        sources: impl IntoIterator<Item = &'a B>,
        stream: &Stream,
    ) -> Result<()> {
        let mut targets: Vec<_> = targets.into_iter().collect();
        let sources: Vec<&Buffer> = sources.into_iter().map(B::borrow).collect();
        if sources.len() != targets.len() {
            let reason = format!("there are {}, and {} targets", sources.len(), targets.len());
            return Err(Error::invalid("sources", reason));
        }
        for (at, (target, source)) in targets.iter_mut().zip(&sources).enumerate() {
            if source.len() != target.len() {
                let (from, to) = (source.len(), target.len());
                let reason = format!("number {at} has {from} bytes and its target {to}");
                return Err(Error::invalid("sources", reason));
            }
            source.check_copied_by(stream)?;
            target.check_copied_by(stream)?;
            target.lease.uses.check_takes_contents(stream)?;
        }
        let copies = merged(targets.iter().map(|target| &**target).zip(sources.iter().copied()))?;
        let beginning = Beginning::on(stream);
        let mut guard = Batch::new().write(targets).read(sources).begin(&beginning, true)?;
        let queue = stream.live_queue()?;
        // SAFETY: a target is borrowed exclusively, so it overlaps no other buffer here. The guard keeps
        // them all until the copies have finished.
        unsafe {
            match copies[..] {
                [_, _, ..] if !beginning.is_in_capture()? => queue.copy_batch(&copies),
                _ => copies.iter().try_for_each(|&(target, source)| queue.copy(target, source)),
            }
        }?;
        guard.end(true).check()
    }
}

/// Neighbouring buffers that one copy can cover. A driver refuses a copy across two of its allocations.
struct Run<'a> {
    first: &'a Buffer,
    span: Span,
    /// The end of its segment, once that has been looked up.
    limit: Option<u64>,
}

impl<'a> Run<'a> {
    fn of(first: &'a Buffer) -> Self {
        Self { first, span: first.span(), limit: None }
    }

    fn can_take(&mut self, next: &Buffer) -> Result<bool> {
        let engine = &self.first.lease.engine;
        if self.span.address.offset(self.span.len) != next.address()
            || !Arc::ptr_eq(engine, &next.lease.engine)
        {
            return Ok(false);
        }
        let limit = self.limit.map_or_else(|| engine.end_of_segment(self.span.address), Ok)?;
        Ok((next.address().0 as u64) < *self.limit.insert(limit))
    }
}

/// The fewest copies that do for `pairs`, each of a target and its source.
fn merged<'a>(pairs: impl Iterator<Item = (&'a Buffer, &'a Buffer)>) -> Result<Vec<(Span, Span)>> {
    let mut pairs: Vec<_> = pairs.filter(|(target, _)| !target.is_empty()).collect();
    pairs.sort_unstable_by_key(|(target, _)| target.address());
    let mut runs: Vec<(Run, Run)> = Vec::new();
    for (target, source) in pairs {
        if let Some((to, from)) = runs.last_mut()
            && from.can_take(source)?
            && to.can_take(target)?
        {
            to.span.len += target.len();
            from.span.len += source.len();
        } else {
            runs.push((Run::of(target), Run::of(source)));
        }
    }
    Ok(runs.into_iter().map(|(to, from)| (to.span, from.span)).collect())
}
