//! The process that owns the memory: a cache, which a sleep discards, and weights, which it keeps.

use moorage::backend::{host::Host, ucx::Ucx};
use moorage::pool::{Contents, Loan};
use moorage::{Access, Buffer, ByteSize, Error, Kind, Pool};

use crate::clients::{Neighbour, Peer};
use crate::link::Link;
use crate::resident::Table;
use crate::{Result, contents, verify};

const BLOCK_LEN: usize = 1 << 20;
const MOST_BLOCKS: usize = 96;
const FEWEST_BLOCKS: usize = 32;
const SHARED_BLOCKS: usize = 8;
const WEIGHTS_LEN: usize = 16 << 20;
/// Blocks have the tags from 0 up, and after the sleep those from `MOST_BLOCKS` up.
const WEIGHTS_TAG: u8 = u8::MAX;

pub(crate) fn run(peer: &Link, neighbour: &Link) -> Result<()> {
    let (ucx, host) = (Ucx::open()?, Host::source(Kind::Host)?);
    let sleeper = Pool::builder(host.clone()).suspendable();
    // SAFETY: the two clients touch only what is on loan to them, and say when they are done.
    let (cache, model) = unsafe {
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let cache = sleeper.clone().shareable().expose(ucx.domain(), rights).build()?;
        (cache, sleeper.shareable().build()?)
    };
    // It has the weights during a sleep. Beside a GPU it would be of pinned memory.
    let store = Pool::builder(host).build()?;
    let (mut peer, neighbour) = (Peer::new(peer, &ucx, &cache)?, Neighbour(neighbour));
    let table = Table::start([&cache, &model, &store])?;

    let mut weights = model.alloc(WEIGHTS_LEN)?;
    weights.as_mut_slice()?.copy_from_slice(&contents(WEIGHTS_TAG, WEIGHTS_LEN));
    table.row("loaded")?;

    let blocks = (0..MOST_BLOCKS).map(|_| cache.alloc(BLOCK_LEN)).collect::<Result<_, _>>()?;
    let mut blocks = serve(&mut peer, blocks, 0)?;
    table.row("grown")?;

    let shared = (0..).zip(blocks.drain(..SHARED_BLOCKS));
    let loans = shared.map(|(tag, it)| neighbour.map(it, tag)).collect::<Result<Vec<_>>>()?;
    let old = loans[0].descriptor().clone();
    println!("  the neighbour has mapped {} blocks, and checked them in place", loans.len());
    let grown = table.row("shared")?;

    // A drop never calls the kernel. It is the new limit that gives the pages back.
    blocks.truncate(FEWEST_BLOCKS - SHARED_BLOCKS);
    cache.set_limit(ByteSize(FEWEST_BLOCKS * BLOCK_LEN))?;
    peer.tell_keys()?;
    let shrunk = table.row("shrunk")?;
    shrunk.check_fell(grown, (MOST_BLOCKS - FEWEST_BLOCKS) * BLOCK_LEN)?;

    // SAFETY: no slice of the cache is alive.
    match unsafe { cache.suspend_unchecked(Contents::Discard) } {
        Err(refusal @ Error::CannotSuspend(_)) => println!("  {refusal}"),
        other => return Err(format!("a sleep with mappings out gave {other:?}").into()),
    }
    neighbour.unmap_all()?;
    blocks.splice(..0, loans.into_iter().map(Loan::wait).collect::<Result<Vec<_>, _>>()?);
    (0..).zip(&blocks).try_for_each(|(tag, block)| verify(tag, block.as_slice()?))?;

    // SAFETY: no slice of either pool is alive, and none is made until both have woken.
    unsafe {
        cache.suspend_unchecked(Contents::Discard)?;
        model.suspend_unchecked(Contents::Keep { store: &store, stream: &Host::stream() })?;
    }
    peer.tell_keys()?;
    // The weights have only moved to the store, so what the machine gains is the cache.
    table.row("asleep")?.check_fell(shrunk, FEWEST_BLOCKS * BLOCK_LEN)?;

    model.resume()?;
    store.trim()?;
    cache.resume()?;
    peer.tell_keys()?;
    // The kernel backs the cache's pages when they are next touched.
    table.row("awake")?;

    if cache.is_current(&old) || peer.accepts(&old, 0)? {
        return Err("a descriptor from before the sleep passes for current".into());
    }
    println!("  both sides know that the descriptor of generation {} is stale", old.generation());

    // These are the same buffers at the same addresses, under new keys.
    let _blocks = serve(&mut peer, blocks, MOST_BLOCKS as u8)?;
    let _weights = neighbour.map(weights, WEIGHTS_TAG)?;
    neighbour.unmap_all()?;
    println!("  the neighbour has mapped the weights, and found them intact");
    table.row("serving")?;
    Ok(())
}

/// Gives each block the contents of its tag. We write every other one, for the peer to read, and the
/// peer writes the rest.
fn serve(peer: &mut Peer, blocks: Vec<Buffer>, first_tag: u8) -> Result<Vec<Buffer>> {
    let mut served = Vec::new();
    for (tag, mut block) in (first_tag..).zip(blocks) {
        if tag.is_multiple_of(2) {
            block.as_mut_slice()?.copy_from_slice(&contents(tag, BLOCK_LEN));
            block = peer.lend(block, Access::REMOTE_READ, tag)?;
        } else {
            block = peer.lend(block, Access::REMOTE_WRITE, tag)?;
            verify(tag, block.as_slice()?)?;
        }
        served.push(block);
    }
    println!("  the peer has read {0} blocks over UCX, and written {0}", served.len() / 2);
    Ok(served)
}
