//! Graph pools whose launches must not overlap, because one writes a buffer that the other has too.

use std::sync::{Arc, Mutex};

use super::pool::Launches;
use crate::error::{Error, Result};
use crate::stream::{Fence, FenceSet, Stream};
use crate::sync::lock;

/// The links of one graph pool. Its lock comes before that of any pool's launches.
#[derive(Debug, Default)]
pub(super) struct Links(Mutex<Vec<Link>>);

#[derive(Debug)]
struct Link {
    /// The other pool's launches, which may still run when its last handle is gone.
    launches: Arc<Mutex<Launches>>,
    /// The graphs in conflict, of this pool and of the other. The link ends with either set.
    graphs: [FenceSet; 2],
}

impl Links {
    pub(super) fn add(&self, launches: &Arc<Mutex<Launches>>, graphs: [&FenceSet; 2]) {
        let mut links = lock(&self.0);
        forget_ended(&mut links);
        match links.iter_mut().find(|link| Arc::ptr_eq(&link.launches, launches)) {
            Some(link) => {
                link.graphs
                    .iter_mut()
                    .zip(graphs)
                    .for_each(|(all, it)| all.extend(it.unfinished()));
            }
            None => links
                .push(Link { launches: Arc::clone(launches), graphs: graphs.map(FenceSet::clone) }),
        }
    }

    /// Adds the fences of the other pools' launches, for a launch on `stream`.
    ///
    /// The caller's guard is open already. So of two that race, at least one sees the other.
    pub(super) fn launches(&self, stream: &Stream, fences: &mut Vec<Fence>) -> Result<()> {
        let mut links = lock(&self.0);
        forget_ended(&mut links);
        let added = links.iter().try_for_each(|it| lock(&it.launches).add_to(fences, Some(stream)));
        added.or(Err(Error::Busy(
            "a launch guard of a graph pool with the same buffer, on another stream",
        )))
    }
}

fn forget_ended(links: &mut Vec<Link>) {
    links.retain_mut(|link| link.graphs.iter_mut().all(|it| it.next_unfinished().is_some()));
}
