//! A process that reads each prompt from the store, checks it, and writes a reply.

use moorage::backend::host::Host;
use moorage::pool::BlockPool;
use moorage::region::Domains;
use moorage::{Batch, Kind};
use rustix::process::{Signal, getpid, kill_process};

use crate::channel::{self, Job};
use crate::model::{self, BLOCK_LEN};
use crate::{Result, open_ucx};

pub(crate) const SOUND: &str = "sound";
/// The role of a decoder that is killed while it writes a reply.
pub(crate) const DOOMED: &str = "doomed";
const FATAL_JOB: usize = 10;

pub(crate) async fn run(is_doomed: bool) -> Result<()> {
    let (mut socket, ucx) = (channel::to_parent()?, open_ucx()?);
    let link = ucx.link()?;
    let store = channel::connect(&mut socket, &link).await?;
    let pool = BlockPool::builder(Host::source(Kind::Host)?, BLOCK_LEN)
        .domains(Domains::new().require(ucx.domain()))
        .build()?;

    for count in 1.. {
        let Some(Job { request, prompt, reply }) = Job::receive(&mut socket).await? else { break };

        let mut blocks = pool.acquire_batch_async(prompt.list.len()).await?;
        // SAFETY: the store made the list, and its loan lasts until we answer.
        unsafe { Batch::new().write(&mut blocks).get(&prompt.list, &*store) }?.await?;
        channel::answer(&mut socket, prompt.number).await?;
        model::verify(&blocks, request.prompt())?;

        blocks.truncate(reply.list.len());
        for (block, bytes) in blocks.iter_mut().zip(request.reply()) {
            block.as_mut_slice()?.copy_from_slice(&bytes);
        }
        // SAFETY: as above.
        let writing = unsafe { Batch::new().read(&blocks).put(&reply.list, &*store) }?;
        if is_doomed && count == FATAL_JOB {
            kill_process(getpid(), Signal::KILL)?;
        }
        writing.await?;
        channel::answer(&mut socket, reply.number).await?;
    }
    Ok(())
}
