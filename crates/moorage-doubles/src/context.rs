//! The GPU that is current on a thread: CUDA's stack of contexts, and HIP's one number.

use std::cell::Cell;

use crate::device::gpu_numbered;
use crate::entry::{Out, entries};
use crate::settings::is_cuda;
use crate::state::{State, state};
use crate::status::*;

const FIRST_CONTEXT: usize = 0xC000_0000;
/// A context's handle is [`FIRST_CONTEXT`] plus its GPU, this bit if it is green, and a multiple of
/// 16 unless it is the primary one.
const GREEN: usize = 8;
const DEEPEST: usize = 16;
const MAP_HOST: u32 = 8;

/// A GPU's primary context.
#[derive(Default)]
pub(crate) struct Primary {
    references: usize,
    flags: u32,
    /// Whether any thread has made it current, which HIP remembers.
    was_chosen: bool,
}

// These have no destructors, so that another thread-local's destructor may call the driver.
thread_local! {
    static STACK: Cell<[usize; DEEPEST]> = const { Cell::new([0; DEEPEST]) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static HIP_DEVICE: Cell<usize> = const { Cell::new(0) };
}

pub(crate) fn context_of(gpu: usize) -> usize {
    FIRST_CONTEXT + gpu
}

pub(crate) fn gpu_of(context: usize) -> Outcome<usize> {
    let number = context.checked_sub(FIRST_CONTEXT).map(|it| (it % GREEN) as i32);
    number.and_then(|it| gpu_numbered(it).ok()).ok_or(INVALID_CONTEXT)
}

pub(crate) fn is_green(context: usize) -> bool {
    context & GREEN != 0
}

fn top() -> Option<usize> {
    DEPTH.get().checked_sub(1).map(|top| STACK.get()[top])
}

fn push(context: usize) -> Outcome {
    gpu_of(context)?;
    let mut stack = STACK.get();
    let slot = stack.get_mut(DEPTH.get());
    *slot.unwrap_or_else(|| crash("contexts are pushed and never popped")) = context;
    STACK.set(stack);
    DEPTH.set(DEPTH.get() + 1);
    Ok(())
}

fn pop() -> Option<usize> {
    top().inspect(|_| DEPTH.set(DEPTH.get() - 1))
}

impl State {
    /// The current GPU.
    pub(crate) fn current(&self) -> Outcome<usize> {
        gpu_of(self.current_context()?)
    }

    pub(crate) fn current_context(&self) -> Outcome<usize> {
        if !is_cuda() {
            return Ok(context_of(HIP_DEVICE.get()));
        }
        let context = top().ok_or(INVALID_CONTEXT)?;
        require(self.contexts[gpu_of(context)?].references > 0, CONTEXT_DESTROYED).map(|()| context)
    }
}

entries! {
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        let gpu = gpu_numbered(device)?;
        state().contexts[gpu].references += 1;
        context.set(context_of(gpu))
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let references = &mut state().contexts[gpu_numbered(device)?].references;
        *references = references.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        Ok(())
    }

    fn cuCtxCreate_v2(context: Out<usize>, _flags: u32, device: i32) {
        let created = context_of(gpu_numbered(device)?) + state().handle();
        push(created).and(context.set(created))
    }

    fn cuDeviceGetDevResource(device: i32, resource: Out<u32>, sort: u32) {
        gpu_numbered(device).and(resource.set(sort))
    }

    fn cuDevResourceGenerateDesc(description: Out<usize>, resources: Option<&u32>, count: u32) {
        require(resources.is_some() && count > 0, INVALID_VALUE)?;
        description.set(state().handle())
    }

    fn cuGreenCtxCreate(green: Out<usize>, _description: usize, device: i32, _flags: u32) {
        green.set(context_of(gpu_numbered(device)?) + GREEN + state().handle())
    }

    fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) {
        state().current()?;
        require(target == 0 && matches!(scope, 100 | 200), INVALID_VALUE)
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        push(context)
    }

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        context.offer(pop().ok_or(INVALID_CONTEXT)?);
        Ok(())
    }

    fn cuCtxSetCurrent(context: usize) {
        let context = (context != 0).then(|| gpu_of(context).and(Ok(context))).transpose()?;
        pop();
        context.map_or(Ok(()), push)
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        context.set(top().unwrap_or(0))
    }

    fn cuCtxGetDevice | hipGetDevice(device: Out<i32>) {
        device.set(state().current()? as i32)
    }

    fn hipSetDevice(device: i32) {
        let gpu = gpu_numbered(device)?;
        state().contexts[gpu].was_chosen = true;
        HIP_DEVICE.set(gpu);
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState | hipDevicePrimaryCtxGetState(
        device: i32,
        flags: Out<u32>,
        active: Out<i32>,
    ) {
        let (gpu, state) = (gpu_numbered(device)?, state());
        let primary = &state.contexts[gpu];
        let has_streams = state.streams.values().any(|line| line.gpu == gpu);
        flags.set(primary.flags)?;
        active.set((primary.references > 0 || primary.was_chosen || has_streams).into())
    }

    fn cuCtxGetFlags(flags: Out<u32>) {
        let state = state();
        flags.set(state.contexts[state.current()?].flags | MAP_HOST)
    }

    fn cuCtxSetFlags(flags: u32) {
        let mut state = state();
        let gpu = state.current()?;
        require(flags & MAP_HOST == 0, INVALID_VALUE)?;
        state.contexts[gpu].flags = flags;
        Ok(())
    }
}
