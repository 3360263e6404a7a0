//! The process that receives: it lends blocks out, and gets them back full.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use moorage::backend::{host::Host, ucx::Ucx};
use moorage::pool::{BlockPool, Loan};
use moorage::region::Domains;
use moorage::{Access, Buffer, Error, Kind, Rejected, Ticket};

use crate::link::Link;
use crate::{BLOCK_LEN, BLOCKS, LATE, PATIENCE, Result, contents};

pub(crate) fn run(link: Link) -> Result<()> {
    let ucx = Ucx::open()?;
    // SAFETY: `prefill` writes only to blocks that are on loan to it, and says when it is done.
    let domains = unsafe { Domains::new().expose(ucx.domain(), Access::REMOTE_WRITE) };
    let pool = BlockPool::builder(Host::source(Kind::Host)?, BLOCK_LEN)
        .domains(domains)
        .blocks_per_segment(BLOCKS.into())
        .quota(BLOCKS.into())
        .build()?;
    link.send(&ucx.address())?;

    let (tickets, issued) = mpsc::channel();
    let request = |id: u8, block: Buffer| -> Result<Loan> {
        let (loan, ticket) = block.lend(Access::REMOTE_WRITE)?;
        tickets.send((id, ticket))?;
        link.send(&[vec![id], loan.descriptor().to_bytes()].concat())?;
        Ok(loan)
    };
    thread::scope(|scope| {
        let listener = scope.spawn(|| complete_tickets(&link, &ucx, issued));
        let filled = fill_cache(&pool, request);
        link.finish();
        listener.join().map_err(|_| "the listener panicked")?.and(filled)
    })
}

fn fill_cache(pool: &BlockPool, request: impl Fn(u8, Buffer) -> Result<Loan>) -> Result<()> {
    let mut cache = Vec::new();
    for id in 0..BLOCKS {
        let loan = request(id, pool.acquire()?)?;
        let (address, timeout) = (loan.span().address, timeout_for(id));
        match loan.wait_timeout(timeout) {
            Ok(block) => {
                println!("block {id} arrived at {address}");
                cache.push((id, block));
            }
            Err(Rejected { value: loan, cause: Error::Timeout { .. } }) if id == LATE => {
                // The write may still come, so the pool will not reuse the block yet.
                drop(loan);
                println!("block {id} timed out; {address} stays out of use");
            }
            Err(rejected) => return Err(rejected.cause.into()),
        }
    }

    // The pool is at its quota, so this waits for the block whose loan was dropped.
    let mut spare = pool.acquire_timeout(PATIENCE)?;
    verify(LATE, &spare)?;
    println!("block {LATE} landed late; {} is free again", spare.address());
    spare.as_mut_slice()?.fill(0);
    cache.push((LATE, request(LATE, spare)?.wait_timeout(PATIENCE)?));

    cache.iter().try_for_each(|(id, block)| verify(*id, block))?;
    let registrations = pool.stats().registrations;
    println!("all {} blocks are intact; registrations with UCX: {registrations}", cache.len());
    Ok(())
}

/// Completes each loan's ticket when `prefill` reports that its write has ended. If `prefill` dies,
/// the remaining tickets are dropped, and their blocks are never reused.
fn complete_tickets(link: &Link, ucx: &Ucx, issued: Receiver<(u8, Ticket)>) -> Result<()> {
    let mut open = HashMap::new();
    while let Some(report) = link.receive(ucx)? {
        open.extend(issued.try_iter());
        let ticket = report.first().and_then(|id| open.remove(id));
        let ticket = ticket.ok_or("prefill reported a block that is not on loan")?;
        // SAFETY: `prefill` reports only after its flush, and then leaves the block alone.
        unsafe { ticket.complete() };
    }
    Ok(())
}

/// Short only where a timeout is planned, so that a busy machine tells the same story.
fn timeout_for(id: u8) -> Duration {
    if id == LATE { Duration::from_millis(100) } else { PATIENCE }
}

fn verify(id: u8, block: &Buffer) -> Result<()> {
    if block.as_slice()? != contents(id) {
        return Err(format!("block {id} at {} is corrupt", block.address()).into());
    }
    Ok(())
}
