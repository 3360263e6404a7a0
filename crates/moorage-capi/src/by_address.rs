//! The buffers that C knows only by their addresses.

use std::collections::BTreeMap;
use std::sync::Mutex;

use moorage::{Address, Buffer};

use crate::arguments::lock;
use crate::pool::moorage_pool;

#[derive(Debug, Default)]
pub(crate) struct ByAddress(pub(crate) Mutex<BTreeMap<Address, Buffer>>);

impl moorage_pool {
    /// Runs `work` on the buffer from `moorage_pool_malloc` in which `address` lies, if there is one.
    /// Its release waits meanwhile.
    pub(crate) fn with_buffer_at<R>(
        &self,
        address: Address,
        work: impl FnOnce(&mut Buffer) -> R,
    ) -> Option<R> {
        let mut buffers = lock(&self.by_address.0);
        let (start, buffer) = buffers.range_mut(..=address).next_back()?;
        (address.0 - start.0 < buffer.len()).then(|| work(buffer))
    }
}
