//! The addresses that the driver knows, and reaching the bytes behind them.

use std::any::Any;
use std::os::fd::OwnedFd;

use moorage::Address;

use crate::peers::peers_of;
use crate::settings::rocm;
use crate::state::{SIM, State};
use crate::status::*;

/// The call that made a block, which decides the call that ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    Device,
    Pool,
    /// Pool memory whose free is queued.
    Freeing,
    Managed,
    Pinned,
    Registered,
    /// The address at which GPUs see pinned memory, where that is not the CPU's.
    Alias,
    Mapped,
    Opened,
}

impl Sort {
    pub(crate) fn is_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Registered | Self::Alias)
    }

    fn is_cpu_accessible(self) -> bool {
        self.is_host() || self == Self::Managed
    }
}

/// An allocation, a registration or a mapping.
pub(crate) struct Block {
    pub(crate) sort: Sort,
    pub(crate) len: usize,
    pub(crate) gpu: usize,
    pub(crate) id: usize,
    /// Where its bytes are: in the simulated device, unless the CPU can reach them.
    pub(crate) bytes: Address,
    /// One bit for each GPU whose kernels may touch it, beside the [peers](peers_of) of its sort.
    pub(crate) access: u8,
    /// Those of them that may only read it.
    pub(crate) read_only: u8,
    /// The start of its [`Sort::Alias`], if it has one.
    pub(crate) alias: Option<usize>,
    pub(crate) sync_memops: bool,
    /// The file that holds its bytes, once it has an IPC handle.
    pub(crate) file: Option<OwnedFd>,
    /// What keeps its addresses and its bytes.
    pub(crate) owners: Vec<Box<dyn Any + Send>>,
}

impl State {
    pub(crate) fn add_block(
        &mut self,
        sort: Sort,
        gpu: usize,
        (start, len): (usize, usize),
        bytes: Address,
        owner: impl Any + Send,
    ) -> usize {
        let access = match sort {
            Sort::Mapped => 0,
            _ if sort.is_cpu_accessible() => u8::MAX,
            _ => 1 << gpu,
        };
        let (id, owners) = (self.handle(), vec![Box::new(owner) as _]);
        let (read_only, alias, sync_memops, file) = Default::default();
        let block = Block {
            sort,
            len,
            gpu,
            id,
            bytes,
            access,
            read_only,
            alias,
            sync_memops,
            file,
            owners,
        };
        self.blocks.insert(start, block);
        start
    }

    /// Ends the block that starts at `start`, if it is one of `sorts`.
    pub(crate) fn remove_block(&mut self, start: usize, sorts: &[Sort]) -> Outcome {
        let found = self.blocks.get(&start).is_some_and(|block| sorts.contains(&block.sort));
        require(found, INVALID_VALUE)?;
        if let Some(alias) = self.blocks.remove(&start).and_then(|block| block.alias) {
            self.blocks.remove(&alias);
        }
        Ok(())
    }

    /// The block around an address, after its start.
    pub(crate) fn block(&self, address: usize) -> Option<(usize, &Block)> {
        let (&start, block) = self.blocks.range(..=address).next_back()?;
        (address - start < block.len).then_some((start, block))
    }

    pub(crate) fn meets_block(&self, start: usize, len: usize) -> bool {
        let last = self.blocks.range(..start.saturating_add(len)).next_back();
        last.is_some_and(|(at, block)| at + block.len > start)
    }

    /// The parts of a range, each with its block and its offset there. Only mappings join up.
    pub(crate) fn parts(&self, start: usize, len: usize) -> Outcome<Vec<(&Block, usize, usize)>> {
        let (mut at, end) = (start, start.checked_add(len).ok_or(INVALID_VALUE)?);
        let mut parts = Vec::new();
        while at < end {
            let (base, block) = self.block(at).ok_or(INVALID_VALUE)?;
            let count = end.min(base + block.len) - at;
            require(count == len || block.sort == Sort::Mapped, INVALID_VALUE)?;
            parts.push((block, at - base, count));
            at += count;
        }
        Ok(parts)
    }

    /// Checks that a kernel on one of `gpus`, as bits, may touch each part of a range.
    pub(crate) fn check_access(&self, gpus: u8, start: usize, len: usize) -> Outcome {
        let is_open = |it: &Block| (it.access | peers_of(it)) & gpus != 0 && it.alias.is_none();
        require(self.parts(start, len)?.iter().all(|(block, ..)| is_open(block)), INVALID_VALUE)
    }

    /// Checks that no part of a range is mapped for `gpu` to read only.
    pub(crate) fn check_writable(&self, gpu: usize, start: usize, len: usize) -> Outcome {
        let parts = self.parts(start, len)?;
        require(parts.iter().all(|(block, ..)| block.read_only & 1 << gpu == 0), INVALID_VALUE)
    }

    /// Checks that `gpu` may fill a range.
    pub(crate) fn check_fill(&self, gpu: usize, start: usize, len: usize) -> Outcome {
        self.check_writable(gpu, start, len)?;
        let spans_mappings = self.parts(start, len)?.len() > 1;
        require(!spans_mappings || rocm().is_none_or(|it| it >= (6, 3)), INVALID_VALUE)?;
        self.check_access(1 << gpu, start, len)
    }

    /// Checks that `gpu` may copy from or to a range. A copy crosses between GPUs where a kernel
    /// cannot, but not into a mapping without rights. A peer copy checks each end for its own GPU.
    pub(crate) fn check_copy(&self, gpu: usize, start: usize, len: usize) -> Outcome {
        let is_open = |block: &Block| block.sort != Sort::Mapped || block.access & 1 << gpu != 0;
        require(self.parts(start, len)?.iter().all(|(block, ..)| is_open(block)), INVALID_VALUE)
    }

    /// For work that was checked when it was enqueued.
    fn parts_still_there(&self, start: usize, len: usize) -> Vec<(&Block, usize, usize)> {
        self.parts(start, len).unwrap_or_else(|_| {
            crash(format!("queued work touched {len} bytes at {start:#x} after they were freed"))
        })
    }

    pub(crate) fn read(&self, start: usize, mut bytes: &mut [u8]) {
        for (block, offset, count) in self.parts_still_there(start, bytes.len()) {
            let (part, rest) = bytes.split_at_mut(count);
            let from = block.bytes.offset(offset);
            if block.sort.is_cpu_accessible() {
                // SAFETY: the block is live, and whoever enqueued the work lets it read there.
                unsafe { part.as_mut_ptr().copy_from(from.as_ptr(), count) };
            } else {
                SIM.read(from, part).unwrap_or_else(|error| crash(error));
            }
            bytes = rest;
        }
    }

    pub(crate) fn write(&self, start: usize, mut bytes: &[u8]) {
        for (block, offset, count) in self.parts_still_there(start, bytes.len()) {
            let (part, rest) = bytes.split_at(count);
            let to = block.bytes.offset(offset);
            // SAFETY: the block is live, and whoever enqueued the work lets it write there.
            unsafe {
                if block.sort.is_cpu_accessible() {
                    to.as_ptr::<u8>().copy_from(part.as_ptr(), count);
                } else {
                    SIM.write(to, part).unwrap_or_else(|error| crash(error));
                }
            }
            bytes = rest;
        }
    }
}
