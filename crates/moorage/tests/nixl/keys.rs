//! What one agent knows of another's memory, as that is registered again and again.

use std::ffi::CString;
use std::fs;

use moorage::backend::nixl::{Nixl, NixlConnection};
use moorage::memory::Span;
use moorage::region::{Region, Transfer};
use moorage::{Access, Batch, Buffer, Descriptor, Error, ListDescriptor, Result};

use crate::harness::*;
use crate::raw;

/// Two agents in one process.
struct Agents {
    lender: Nixl,
    borrower: Nixl,
    connection: NixlConnection,
    /// What the connection calls the lender.
    alias: CString,
    /// The lender's, and not registered. It is never freed or written.
    memory: &'static [u8],
}

/// A registration of the lender's, all of which is on loan.
struct Lent {
    _region: Region,
    span: Span,
    descriptor: Descriptor,
}

impl Agents {
    fn new() -> Self {
        let [lender, borrower] = ["lender", "borrower"].map(|name| Nixl::open(name).unwrap());
        // SAFETY: the address is the lender's.
        let connection = unsafe { borrower.connect(&lender.address()) }.unwrap();
        // SAFETY: there is no descriptor.
        let alias = unsafe { connection.load(&[], LONG) }.unwrap().peer_name().into();
        Self { lender, borrower, connection, alias, memory: pattern(8 * BLOCK, 1).leak() }
    }

    fn lend(&self, offset: usize, len: usize) -> Lent {
        let span = Span::host(&self.memory[offset..][..len]);
        // SAFETY: the memory is never freed or written, so nothing has to wait for the loan.
        unsafe {
            let region = Region::borrow(span, &exposing(&self.lender)).unwrap();
            let (descriptor, ticket) = region.lend(Access::REMOTE_READ).unwrap();
            ticket.complete();
            Lent { _region: region, span, descriptor }
        }
    }

    /// Starts to read the first block of each descriptor.
    fn start(&self, descriptors: &[&Descriptor], blocks: &mut [Buffer]) -> Result<Transfer> {
        let list = ListDescriptor::from_descriptors(Access::REMOTE_READ, descriptors.to_vec())?;
        // SAFETY: the lender made the descriptors, and its memory can always be read.
        unsafe { Batch::new().write(blocks).get(&list.part_of_each(0, BLOCK)?, &self.connection) }
    }

    fn read(&self, descriptors: &[&Descriptor]) -> Result<()> {
        let mut blocks = acquire(&block_pool(&self.borrower), descriptors.len());
        self.start(descriptors, &mut blocks)?.wait_timeout(LONG)?;
        descriptors.iter().zip(&blocks).for_each(|(it, block)| self.verify(it, block));
        Ok(())
    }

    fn verify(&self, descriptor: &Descriptor, block: &Buffer) {
        let offset = descriptor.address().0 as usize - self.memory.as_ptr().addr();
        assert!(block.as_slice().unwrap() == &self.memory[offset..][..BLOCK]);
    }

    fn has_key(&self, span: Span) -> bool {
        raw::has_key(&self.borrower, &self.alias, span)
    }
}

#[test]
#[ignore = "needs NIXL"]
fn a_newer_key_replaces_an_older_one_which_is_then_refused() {
    isolated(TCP, || {
        let agents = Agents::new();
        let bystander = agents.lend(6 * BLOCK, BLOCK);
        let mut old = agents.lend(0, 4 * BLOCK);
        agents.read(&[&old.descriptor, &bystander.descriptor]).unwrap();
        // The same range, one inside it, one across its end, and one around that.
        for (offset, blocks) in [(0, 4), (1, 2), (2, 3), (0, 6)] {
            let (stale, span) = (old.descriptor.clone(), old.span);
            drop(old);
            old = agents.lend(offset * BLOCK, blocks * BLOCK);
            agents.read(&[&old.descriptor]).unwrap();
            assert!(!agents.has_key(bystander.span), "the agent kept its old keys");
            assert_eq!(agents.has_key(span), offset == 0);
            assert_fails_with(agents.read(&[&stale]), "it is stale");
            agents.read(&[&bystander.descriptor, &old.descriptor]).unwrap();
        }
    });
}

#[test]
#[ignore = "needs NIXL"]
fn a_stale_key_is_refused_in_a_list_with_its_successor_and_in_an_open_window() {
    isolated(TCP, || {
        let agents = Agents::new();
        let stale = agents.lend(0, BLOCK).descriptor;
        // SAFETY: the lender made the descriptor.
        let window = unsafe { stale.open(&agents.connection) }.unwrap();
        let new = agents.lend(0, BLOCK);
        assert_fails_with(agents.read(&[&stale, &new.descriptor]), "it is stale");
        // SAFETY: the bytes are never freed.
        assert_fails_with(unsafe { window.get(Span::host(vec![0; 8].leak()), 0) }, "it is stale");
        agents.read(&[&new.descriptor]).unwrap();
    });
}

#[test]
#[ignore = "needs NIXL"]
fn loaded_keys_serve_our_own_requests_and_keep_a_replacement_waiting() {
    isolated(TCP, || {
        let agents = Agents::new();
        let (kept, old) = (agents.lend(0, BLOCK), agents.lend(BLOCK, BLOCK));
        let mut blocks = acquire(&block_pool(&agents.borrower), 2);
        let load = |descriptors: &[Descriptor]| {
            // SAFETY: the lender made them, and the result is kept during our request.
            unsafe { agents.connection.load(descriptors, SHORT) }
        };
        let keys = load(&[kept.descriptor.clone(), old.descriptor.clone()]).unwrap();
        drop(old);
        let new = agents.lend(BLOCK, BLOCK);
        let queued = agents.start(&[&new.descriptor], &mut blocks[1..]).unwrap();
        assert!(matches!(queued.wait_timeout(SHORT), Err(Error::Timeout { .. })));
        assert_fails_with(load(std::slice::from_ref(&new.descriptor)), "replacing a NIXL key");

        let peer = keys.peer_name();
        // SAFETY: the block is ours, and the lender's memory can always be read.
        unsafe { raw::read(&agents.borrower, peer, blocks[0].span(), kept.span) };
        agents.verify(&kept.descriptor, &blocks[0]);
        drop(keys);
        queued.wait_timeout(LONG).unwrap();
        agents.verify(&new.descriptor, &blocks[1]);
    });
}

#[test]
#[ignore = "needs NIXL"]
fn metadata_that_the_owner_loaded_outlasts_a_replacement_and_the_connection() {
    isolated(TCP, || {
        let agents = Agents::new();
        let kept = agents.lend(0, BLOCK);
        raw::load_all_of(&agents.borrower, &agents.lender);
        (0..2).for_each(|_| agents.read(&[&agents.lend(BLOCK, BLOCK).descriptor]).unwrap());
        drop(agents.connection);
        let block = block_pool(&agents.borrower).acquire().unwrap();
        // SAFETY: the block is ours, and the lender's memory can always be read.
        unsafe { raw::read(&agents.borrower, c"lender", block.span(), kept.span) };
        assert!(block.as_slice().unwrap() == &agents.memory[..BLOCK]);
    });
}

#[test]
#[ignore = "needs NIXL"]
fn replacing_keys_beside_transfers_loses_no_bytes_and_no_sockets() {
    isolated(TCP, || {
        let agents = Agents::new();
        let (steady, pool) = (agents.lend(0, BLOCK), block_pool(&agents.borrower));
        let files = || fs::read_dir("/proc/self/fd").unwrap().count();
        agents.read(&[&steady.descriptor]).unwrap();
        let before = files();
        for round in 0..50 {
            let (new, mut blocks) = (agents.lend(BLOCK + round, BLOCK), acquire(&pool, 33));
            fill(&mut blocks, 0);
            let (first, others) = blocks.split_at_mut(1);
            let earlier = agents.start(&[&steady.descriptor; 32], others).unwrap();
            agents.start(&[&new.descriptor], first).unwrap().wait_timeout(LONG).unwrap();
            earlier.wait_timeout(LONG).unwrap();
            agents.verify(&new.descriptor, &first[0]);
            others.iter().for_each(|block| agents.verify(&steady.descriptor, block));
        }
        assert_eq!(files(), before);
    });
}

#[test]
#[ignore = "needs NIXL"]
fn an_agent_has_a_bounded_number_of_keys_and_none_once_it_disconnects() {
    const MOST: usize = 16_384;
    isolated(TCP, || {
        let agents = Agents::new();
        let load = |at: usize| {
            let lent = agents.lend(at, 1);
            let descriptors = std::slice::from_ref(&lent.descriptor);
            // SAFETY: the lender made the descriptor.
            drop(unsafe { agents.connection.load(descriptors, LONG) }.unwrap());
            lent.span
        };
        let spans: Vec<_> = (0..MOST).map(load).collect();
        assert!(agents.has_key(spans[0]) && agents.has_key(spans[MOST - 1]));
        let last = load(MOST);
        assert!(agents.has_key(last) && !agents.has_key(spans[0]));

        let Agents { borrower, connection, alias, .. } = agents;
        drop(connection);
        assert!(!raw::has_key(&borrower, &alias, last));
    });
}
