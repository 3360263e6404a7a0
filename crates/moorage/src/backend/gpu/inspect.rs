//! Pointer queries and dma-bufs.

use std::os::fd::OwnedFd;

use super::context::Context;
use super::driver::Located;
use crate::error::{Error, Result, round_up};
use crate::memory::{Address, Inspected, Inspector, Kind, MemoryType, Span};

#[derive(Debug)]
pub(super) struct GpuInspector(pub(super) &'static Context);

impl Inspector for GpuInspector {
    fn inspect(&self, address: Address) -> Result<Option<Inspected>> {
        let Some(found) = self.0.call(|driver| driver.locate(address))? else { return Ok(None) };
        let offset = offset_in(&found, address).ok_or_else(|| {
            Error::Unsupported(format!("{} does not say what range holds {address}", self.0))
        })?;
        // Pinned memory need not belong to any one device.
        let device = u32::try_from(found.device).unwrap_or(self.0.ordinal);
        let memory = MemoryType::new(found.kind, self.0.vendor, device);
        let span = Span { address: Address(address.0 - offset), len: found.len, memory };
        Ok(Some(Inspected::new(span, found.id)))
    }

    fn dma_buf(&self, span: Span) -> Result<OwnedFd> {
        if span.memory.vendor != self.0.vendor || span.memory.kind != Kind::Device {
            return Err(self.0.lacks(&format!("dma-buf for {} memory", span.memory)));
        }
        let page = rustix::param::page_size();
        if span.len == 0 || !span.address.0.is_multiple_of(page) {
            let reason = format!("{} bytes at {} start no page", span.len, span.address);
            return Err(Error::invalid("dma-buf range", reason));
        }
        let len = round_up(span.len, page)?;
        self.0.call(|driver| {
            // This comes first because a card may reach the memory without a dma-buf too. Memory
            // that cannot take the setting is no less fit for the card.
            match driver.sync_memops(span.address) {
                Ok(()) | Err(Error::Unsupported(_)) => {}
                Err(cause) => return Err(cause),
            }
            if !self.0.facts.dma_buf {
                return Err(self.0.lacks("dma-buf support"));
            }
            driver.dma_buf(span.address, len)
        })
    }
}

/// How far `address` lies into its allocation, whichever side's view of the start the driver gave.
fn offset_in(found: &Located, address: Address) -> Option<usize> {
    [address, found.device_address]
        .into_iter()
        .filter_map(|view| view.0.checked_sub(found.start.0))
        .find(|&offset| offset < found.len && offset <= address.0)
}
