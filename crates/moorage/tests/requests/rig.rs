//! A simulated device with two streams and a card, and the pools that the tests share.

use moorage::backend::sim::{Call, Sim};
use moorage::memory::Span;
use moorage::pool::{BlockPool, BlockPoolBuilder, Growth, PoolBuilder};
use moorage::region::Domains;
use moorage::{Access, Buffer, Descriptor, Kind, Result, Stream};

use crate::support::*;

pub(crate) const BLOCK: usize = 4 * KIB;
pub(crate) const READ: Access = Access::REMOTE_READ;
pub(crate) const WRITE: Access = Access::REMOTE_WRITE;

pub(crate) struct Rig {
    pub(crate) sim: Sim,
    pub(crate) compute: Stream,
    pub(crate) other: Stream,
}

impl Rig {
    pub(crate) fn new() -> Self {
        let sim = Sim::new();
        Self { compute: sim.stream().unwrap(), other: sim.stream().unwrap(), sim }
    }

    fn domains(&self) -> Domains {
        // SAFETY: the tests touch only what is on loan.
        unsafe { Domains::new().expose(self.sim.domain().domain(), Access::REMOTE_ALL) }
    }

    /// Device memory that peers can reach, and whose plain guards are lazy.
    pub(crate) fn pool(&self, growth: Growth) -> PoolBuilder {
        on_device(&self.sim, growth).domains(self.domains()).lazy_fences()
    }

    /// As [`pool`](Self::pool), in segments of this many blocks.
    pub(crate) fn blocks(&self, kind: Kind, per_segment: usize) -> BlockPoolBuilder {
        let builder = BlockPool::builder(self.sim.source(kind).unwrap(), BLOCK);
        builder.blocks_per_segment(per_segment).domains(self.domains()).lazy_fences()
    }

    /// Enqueues a kernel that sets every byte, under a plain guard.
    pub(crate) fn write(&self, buffer: &mut Buffer, byte: u8, stream: &Stream) -> Result<()> {
        let guard = buffer.use_on(stream)?;
        self.enqueue_write(&[guard.span()], byte, stream)
    }

    pub(crate) fn enqueue_write(&self, spans: &[Span], byte: u8, stream: &Stream) -> Result<()> {
        let (sim, spans) = (self.sim.clone(), spans.to_vec());
        // SAFETY: the caller's guard keeps the bytes for the stream.
        let write = move |it: &Span| unsafe { sim.write(it.address, &vec![byte; it.len]) }.unwrap();
        self.sim.enqueue(stream, move || spans.iter().for_each(&write))
    }

    /// Enqueues a kernel that fails the stream unless it finds `byte`.
    pub(crate) fn expect(&self, buffer: &Buffer, byte: u8, stream: &Stream) -> Result<()> {
        let guard = buffer.read_on(stream)?;
        self.enqueue_check(&[guard.span()], byte, stream)
    }

    pub(crate) fn enqueue_check(&self, spans: &[Span], byte: u8, stream: &Stream) -> Result<()> {
        let (sim, spans) = (self.sim.clone(), spans.to_vec());
        let check = move |span: &Span| {
            let mut bytes = vec![0; span.len];
            sim.read(span.address, &mut bytes).unwrap();
            assert!(bytes.iter().all(|&found| found == byte), "a kernel found {}", bytes[0]);
        };
        self.sim.enqueue(stream, move || spans.iter().for_each(&check))
    }

    /// Whether a peer finds only `byte` there.
    pub(crate) fn peer_finds(&self, descriptor: &Descriptor, byte: u8) -> Result<bool> {
        let mut bytes = vec![!byte; descriptor.len()];
        // SAFETY: the descriptor is the domain's own, and the bytes outlive the flush.
        unsafe {
            let window = descriptor.open(&*self.sim.domain().rma())?;
            window.get(Span::host(&raw mut bytes[..]), 0)?;
            window.flush(PATIENTLY)?;
        }
        Ok(bytes.iter().all(|&found| found == byte))
    }

    /// How many calls of each of these kinds `work` makes.
    pub(crate) fn count<const N: usize>(
        &self,
        kinds: [Call; N],
        work: impl FnOnce() -> Result<()>,
    ) -> Result<[usize; N]> {
        let before = self.sim.calls();
        work().map(|()| kinds.map(|call| self.sim.calls().of(call) - before.of(call)))
    }
}

/// Blocks in the order of their addresses.
pub(crate) fn take(pool: &BlockPool, count: usize) -> Vec<Buffer> {
    let mut blocks: Vec<_> = (0..count).map(|_| pool.acquire().unwrap()).collect();
    blocks.sort_by_key(Buffer::address);
    blocks
}
