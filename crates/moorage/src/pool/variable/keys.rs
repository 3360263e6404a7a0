//! Which keys a pool has, for an owner that must tell its peers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use super::Pool;
use crate::error::Result;
use crate::memory::Span;
use crate::pool::engine::Engine;
use crate::region::{Access, Descriptor, Keyring};

/// A run of a pool's memory that has one key in each domain: a segment, or some of its pages.
///
/// It is a copy, which keeps nothing registered.
#[derive(Clone, Debug)]
pub struct Extent {
    span: Span,
    keyring: Arc<Keyring>,
}

/// The extents that came and went between two calls of [`KeyWatch::changes`], the oldest first.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KeyChanges {
    /// Those that are new.
    pub added: Vec<Extent>,
    /// Those whose keys have ended. Peers should drop what they unpacked under their generations.
    pub removed: Vec<Extent>,
}

/// Tells which of a pool's keys came and went. It does not keep the pool alive, and costs it nothing.
pub struct KeyWatch {
    pool: Weak<Engine>,
    /// By generation.
    known: BTreeMap<u64, Extent>,
    changes_known: u64,
}

impl Pool {
    /// Whether a descriptor that this pool made still has keys that work. A sleep ends all keys, and a
    /// trim may end those that are not on loan. It calls no driver.
    ///
    /// That is not to say that the descriptor's loan is still out.
    pub fn is_current(&self, descriptor: &Descriptor) -> bool {
        self.engine.is_current(descriptor)
    }

    /// A watch whose first [`changes`](KeyWatch::changes) has all the keys that the pool then has.
    ///
    /// ```
    /// use moorage::{Kind, Pool, backend::sim::Sim};
    ///
    /// let gpu = Sim::new();
    /// let pool = Pool::builder(gpu.source(Kind::Device)?).require(gpu.domain().domain()).build()?;
    /// let (mut watch, buffer) = (pool.watch_keys(), pool.alloc(4096)?);
    /// let added = watch.changes().added;
    /// drop(buffer);
    /// pool.trim()?;
    /// assert_eq!(watch.changes().removed[0].generation(), added[0].generation());
    /// # Ok::<(), moorage::Error>(())
    /// ```
    pub fn watch_keys(&self) -> KeyWatch {
        KeyWatch { pool: Arc::downgrade(&self.engine), known: BTreeMap::new(), changes_known: 0 }
    }
}

impl KeyWatch {
    /// What has changed since the last call. It leaves out an extent that has come and gone since.
    /// Constant time if nothing has changed, and otherwise linear in the extents. It calls no driver.
    pub fn changes(&mut self) -> KeyChanges {
        let pool = self.pool.upgrade().filter(|pool| pool.is_here());
        let changes = pool.as_ref().map_or(u64::MAX, |pool| pool.extents().changes());
        if std::mem::replace(&mut self.changes_known, changes) == changes {
            return KeyChanges::default();
        }
        let (mut gone, mut added) = (std::mem::take(&mut self.known), Vec::new());
        for record in pool.iter().flat_map(|pool| pool.extents().all()) {
            let extent = Extent { span: record.span, keyring: Arc::clone(&record.keyring) };
            if gone.remove(&extent.generation()).is_none() {
                added.push(extent.clone());
            }
            self.known.insert(extent.generation(), extent);
        }
        KeyChanges { added, removed: gone.into_values().collect() }
    }
}

impl Extent {
    /// The [generation](Descriptor::generation) of every descriptor with its keys.
    pub fn generation(&self) -> u64 {
        self.keyring.generation
    }

    /// The bytes that its keys open.
    pub fn span(&self) -> Span {
        self.span
    }

    /// A descriptor of all of it, from which a peer can unpack the keys ahead of a loan.
    pub fn describe(&self, access: Access) -> Result<Descriptor> {
        self.keyring.describe(self.span, access)
    }
}

impl fmt::Debug for KeyWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyWatch").field("known", &self.known.len()).finish_non_exhaustive()
    }
}
