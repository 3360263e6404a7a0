//! The life of a request. Any `.await` here may be its last, and nothing has to clean up after it.

use moorage::backend::{sim::Sim, ucx::Ucx};
use moorage::pool::BlockPool;
use moorage::region::Domains;
use moorage::{Access, Batch, Buffer, Error, Frozen, Kind, Stream};
use tokio::sync::OnceCell;

use crate::Result;
use crate::model::{self, BLOCK_LEN, PREFIX_BLOCKS, PREFIXES, REPLY_BLOCKS, Request};
use crate::remote::Decoders;

/// The blocks of each pool: all prefixes, and room for a few requests.
const QUOTA: usize = PREFIXES * PREFIX_BLOCKS + 160;

pub(crate) struct Store {
    pools: Pools,
    compute: Stream,
    offload: Stream,
    prefixes: [OnceCell<Prefix>; PREFIXES],
    decoders: Decoders,
}

pub(crate) struct Pools {
    gpu: Sim,
    device: BlockPool,
    pinned: BlockPool,
}

/// The blocks with which many prompts start. Kernels and decoders read them at the same time.
struct Prefix {
    on_device: Vec<Frozen>,
    on_host: Vec<Frozen>,
}

impl Store {
    pub(crate) fn new(ucx: &Ucx, decoders: Decoders) -> Result<Self> {
        let gpu = Sim::builder().worker_thread().build()?;
        let blocks =
            |kind| gpu.source(kind).map(|it| BlockPool::builder(it, BLOCK_LEN).quota(QUOTA));
        // SAFETY: a decoder touches only what is on loan to it, and only until it answers.
        let exposed = unsafe { Domains::new().expose(ucx.domain(), Access::REMOTE_ALL) };
        let device = blocks(Kind::Device)?.build()?;
        let pinned = blocks(Kind::Pinned)?.domains(exposed).build()?;
        // One segment each, so that neighbours merge into one copy and a list has one key.
        device.warm_up(QUOTA).and_then(|()| pinned.warm_up(QUOTA))?;
        let (compute, offload, prefixes) = (gpu.stream()?, gpu.stream()?, Default::default());
        Ok(Self { pools: Pools { gpu, device, pinned }, compute, offload, prefixes, decoders })
    }

    pub(crate) async fn serve(&self, request: Request) -> Result<()> {
        let Pools { gpu, device, pinned } = &self.pools;
        let prefix = request.prefix();
        let prefix = self.prefixes[prefix].get_or_try_init(|| self.compute_prefix(prefix)).await?;

        let mut blocks = device.acquire_batch_async(request.blocks()).await?;
        {
            let step =
                Batch::new().read(&prefix.on_device).write(&mut blocks).use_on(&self.compute)?;
            model::launch_request(gpu, &self.compute, request, step.spans())?;
            step.finish()?;
        }

        // One batch for both, since a task that holds blocks must not wait for more of the same pool.
        let mut offloaded = pinned.acquire_batch_async(blocks.len() + REPLY_BLOCKS).await?;
        let mut reply = offloaded.split_off(blocks.len());
        Buffer::copy_batch(&mut offloaded, &blocks, &self.offload)?;
        drop(blocks);

        loop {
            let prompt = Batch::new().read(&prefix.on_host).read(&offloaded);
            let reply = Batch::new().write(&mut reply);
            match self.decoders.any()?.ask(request, prompt, reply).await {
                // That decoder has died, so another gets the request.
                Err(Error::Recalled) => continue,
                answered => break answered?,
            }
        }
        model::verify(&reply, request.reply())
    }

    async fn compute_prefix(&self, number: usize) -> Result<Prefix> {
        let Pools { gpu, device, pinned } = &self.pools;
        let mut on_device = device.acquire_batch_async(PREFIX_BLOCKS).await?;
        let mut on_host = pinned.acquire_batch_async(PREFIX_BLOCKS).await?;
        let step = Batch::new().write(&mut on_device).use_on(&self.compute)?;
        model::launch_prefix(gpu, &self.compute, number, step.spans())?;
        step.finish()?;
        Buffer::copy_batch(&mut on_host, &on_device, &self.offload)?;
        let freeze = |blocks: Vec<Buffer>| blocks.into_iter().map(Buffer::freeze).collect();
        Ok(Prefix { on_device: freeze(on_device), on_host: freeze(on_host) })
    }

    /// Drops the prefixes and the decoders, whatever they are doing.
    pub(crate) fn close(self) -> Pools {
        self.pools
    }
}

impl Pools {
    pub(crate) fn check_all_came_back(&self) -> Result<()> {
        for pool in [&self.device, &self.pinned] {
            let (all, stats) = (pool.acquire_batch(QUOTA)?, pool.stats());
            let (memory, registrations) = (pool.memory_type(), stats.registrations);
            println!(
                "all {} blocks of {memory} came back; registrations: {registrations}",
                all.len()
            );
        }
        match self.gpu.violations().first() {
            Some(violation) => Err(format!("the GPU was misused: {violation}").into()),
            None => Ok(()),
        }
    }
}
