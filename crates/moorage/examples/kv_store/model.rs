//! A stand-in for a model: what each block should hold, and the kernels that put it there.

use moorage::backend::sim::Sim;
use moorage::memory::Span;
use moorage::{Buffer, Stream};

use crate::Result;

pub(crate) const BLOCK_LEN: usize = 16 << 10;
pub(crate) const PREFIXES: usize = 4;
pub(crate) const PREFIX_BLOCKS: usize = 16;
pub(crate) const REPLY_BLOCKS: usize = 8;

/// Everything about a request follows from its number, so that any process can check its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Request(pub(crate) u64);

#[derive(Clone, Copy)]
enum Section {
    Prefix,
    Own,
    Reply,
}

/// Bytes that no other block has.
fn noise(section: Section, owner: u64, index: usize) -> Vec<u8> {
    let mut bytes = vec![0; BLOCK_LEN];
    fastrand::Rng::with_seed((section as u64) << 60 | owner << 20 | index as u64).fill(&mut bytes);
    bytes
}

impl Request {
    pub(crate) fn prefix(self) -> usize {
        self.0 as usize % PREFIXES
    }

    /// The blocks that it has after its prefix.
    pub(crate) fn blocks(self) -> usize {
        fastrand::Rng::with_seed(self.0).usize(1..64)
    }

    /// Each of its own blocks depends on one of the prefix, as attention would make it.
    fn own_block(self, index: usize, mut of_prefix: Vec<u8>) -> Vec<u8> {
        of_prefix[..BLOCK_LEN / 2]
            .copy_from_slice(&noise(Section::Own, self.0, index)[..BLOCK_LEN / 2]);
        of_prefix.rotate_left(index * 101);
        of_prefix
    }

    /// The contents of its prefix, and then of its own blocks.
    pub(crate) fn prompt(self) -> impl Iterator<Item = Vec<u8>> {
        let prefix =
            move |index| noise(Section::Prefix, self.prefix() as u64, index % PREFIX_BLOCKS);
        let own = (0..self.blocks()).map(move |index| self.own_block(index, prefix(index)));
        (0..PREFIX_BLOCKS).map(prefix).chain(own)
    }

    pub(crate) fn reply(self) -> impl Iterator<Item = Vec<u8>> {
        (0..REPLY_BLOCKS).map(move |index| noise(Section::Reply, self.0, index))
    }
}

pub(crate) fn verify(blocks: &[Buffer], mut expected: impl Iterator<Item = Vec<u8>>) -> Result<()> {
    for block in blocks {
        if expected.next().as_deref() != Some(block.try_as_slice()?) {
            return Err(format!("the block at {} is corrupt", block.address()).into());
        }
    }
    expected.next().map_or(Ok(()), |_| Err("blocks are missing".into()))
}

/// Enqueues the kernel that writes a prefix to `blocks`, which a guard keeps for `stream`.
pub(crate) fn launch_prefix(
    gpu: &Sim,
    stream: &Stream,
    prefix: usize,
    blocks: &[Span],
) -> Result<()> {
    launch(gpu, stream, blocks, move |_, index| noise(Section::Prefix, prefix as u64, index))
}

/// Enqueues the kernel that reads the prefix with which `blocks` start, and writes the others.
pub(crate) fn launch_request(
    gpu: &Sim,
    stream: &Stream,
    request: Request,
    blocks: &[Span],
) -> Result<()> {
    let (prefix, own) = (blocks[..PREFIX_BLOCKS].to_vec(), &blocks[PREFIX_BLOCKS..]);
    launch(gpu, stream, own, move |gpu, index| {
        let mut bytes = vec![0; BLOCK_LEN];
        gpu.read(prefix[index % PREFIX_BLOCKS].address, &mut bytes).expect("a block is mapped");
        request.own_block(index, bytes)
    })
}

fn launch(
    gpu: &Sim,
    stream: &Stream,
    targets: &[Span],
    contents: impl Fn(&Sim, usize) -> Vec<u8> + Send + 'static,
) -> Result<()> {
    let (device, targets) = (gpu.clone(), targets.to_vec());
    let kernel = move || {
        for (index, target) in targets.iter().enumerate() {
            // SAFETY: the kernel was enqueued under a guard that lets it write the block.
            let written = unsafe { device.write(target.address, &contents(&device, index)) };
            written.expect("a block is mapped");
        }
    };
    Ok(gpu.enqueue(stream, kernel)?)
}
