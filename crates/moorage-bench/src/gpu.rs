//! A warm pool against the CUDA driver's own allocation calls.

use std::hint::black_box;

use anyhow::Result;
use cudarc::driver::{CudaContext, result};
use moorage::backend::cuda::Cuda;
use moorage::{Kind, Pool};

use crate::rounds::{Outcome, interleave, missing, time};

const LEN: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Alloc,
    AllocAsync,
    HostAlloc,
}

pub(crate) fn against(call: Call) -> Result<Outcome> {
    let gpu = Cuda::open(0).map_err(missing)?;
    let kind = if call == Call::HostAlloc { Kind::Pinned } else { Kind::Device };
    let (pool, stream) = (Pool::builder(gpu.source(kind)?).build()?, gpu.stream()?);
    let ours = |_| {
        black_box(pool.alloc_on(black_box(LEN), &stream)?.use_on(&stream)?.as_mut_ptr::<u8>());
        Ok(())
    };

    let context = CudaContext::new(0)?;
    let their_stream = context.new_stream()?;
    // A live block keeps the driver's pool from giving its memory back between rounds.
    let (_kept, on) = (their_stream.alloc_zeros::<u8>(LEN)?, their_stream.cu_stream());
    // SAFETY: the context is current, and each block is freed once and never touched.
    let theirs = |_| unsafe {
        Ok(match call {
            Call::Alloc => result::free_sync(result::malloc_sync(LEN)?),
            Call::AllocAsync => result::free_async(result::malloc_async(on, LEN)?, on),
            Call::HostAlloc => result::free_host(result::malloc_host(LEN, 0)?),
        }?)
    };
    let (name, pairs) = match call {
        Call::Alloc => ("cuMemAlloc", 200),
        Call::AllocAsync => ("cuMemAllocAsync", 2000),
        Call::HostAlloc => ("cuMemHostAlloc", 50),
    };
    let times =
        interleave([&mut || time(200_000, || (0..200_000).try_for_each(ours)), &mut || {
            their_stream.synchronize()?;
            time(pairs, || (0..pairs).try_for_each(theirs))
        }])?;
    Ok(Outcome::new(format!("{name} on {}", gpu.name()), times))
}
