//! An array that grows while other threads read it.

use std::sync::OnceLock;

/// Enough for any index below 2^32.
const CHUNKS: usize = 32;

/// Entries that never move, so that finding one takes no lock.
///
/// The first `FIRST` are inline. Chunk `k` has those from `FIRST << k` up to twice that.
pub(super) struct Table<T, const FIRST: usize> {
    first: [T; FIRST],
    chunks: [OnceLock<Box<[T]>>; CHUNKS],
}

impl<T: Default, const FIRST: usize> Default for Table<T, FIRST> {
    fn default() -> Self {
        Self { first: std::array::from_fn(|_| T::default()), chunks: Default::default() }
    }
}

impl<T: Default, const FIRST: usize> Table<T, FIRST> {
    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        self.first.get(index).or_else(|| {
            let chunk = (index / FIRST).checked_ilog2()? as usize;
            self.chunks.get(chunk)?.get()?.get(index - (FIRST << chunk))
        })
    }

    /// The entry at `index`, whose chunk is made if it is missing.
    pub(super) fn get_or_extend(&self, index: usize) -> &T {
        self.first.get(index).unwrap_or_else(|| {
            let chunk = (index / FIRST).ilog2() as usize;
            let start = FIRST << chunk;
            &self.chunks[chunk].get_or_init(|| (0..start).map(|_| T::default()).collect())
                [index - start]
        })
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = T> {
        let rest = self.chunks.into_iter().filter_map(OnceLock::into_inner).flatten();
        self.first.into_iter().chain(rest)
    }
}
