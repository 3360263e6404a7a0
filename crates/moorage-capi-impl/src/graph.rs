//! Graph captures and launches.

use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::stream::{CaptureScope, GraphPool, LaunchGuard};
use moorage::{Error, Stream};

use crate::arguments::{create, offer, required};
use crate::buffer_handle::BufferMut;
use crate::status::{destroy, guard, invalid, moorage_status};
use crate::stream::fence::{moorage_fence, offer_fence};
use crate::stream_handle::StreamRef;

/// While this lives, its stream may capture a graph.
#[derive(Debug)]
pub struct moorage_capture_scope {
    _scope: CaptureScope,
}

/// Graphs that never run at the same time, and so share the memory of their temporaries.
#[derive(Debug)]
pub struct moorage_graph_pool(GraphPool);

/// While this lives, one stream may launch the graphs of a graph pool.
#[derive(Debug)]
pub struct moorage_launch {
    /// It borrows from `lenders`, and so comes before it.
    guard: LaunchGuard<'static>,
    /// Not a box, since moving one would assert that nothing borrows from it.
    lenders: Arc<(GraphPool, Stream)>,
}

/// Lets the stream capture a graph until the scope is destroyed. Begin and end the capture through
/// the driver, inside the scope. A buffer that is used during it is held until the graph and its
/// executables are destroyed.
///
/// Without a scope the capture goes unseen. The pool then reuses the bytes of the graph's freed buffers,
/// and a launch overwrites unrelated buffers.
///
/// A wrapped stream needs no scope, and nor does a kept one unless its captures are reported. On a
/// HIP stream that Moorage made, this waits for the earlier work.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_capture_scope(
    stream: StreamRef,
    scope: Option<&mut MaybeUninit<*mut moorage_capture_scope>>,
) -> moorage_status {
    create(scope, || Ok(moorage_capture_scope { _scope: stream.required()?.capture_scope()? }))
}

/// Ends a scope. End its capture first.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_capture_scope_destroy(scope: Option<Box<moorage_capture_scope>>) {
    destroy(scope);
}

/// Makes a graph pool with no graphs.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_graph_pool_create(
    graphs: Option<&mut MaybeUninit<*mut moorage_graph_pool>>,
) -> moorage_status {
    create(graphs, || Ok(moorage_graph_pool(GraphPool::new())))
}

/// Ends a graph pool's handle. Its memory is free once all its graphs are destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_graph_pool_destroy(graphs: Option<Box<moorage_graph_pool>>) {
    destroy(graphs);
}

/// As moorage_stream_capture_scope, and the graphs that are captured in the scope are this pool's. A
/// launch of one may overwrite what another left in a buffer that was allocated during its capture.
/// Call it for every stream of a capture, before that begins.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_graph_pool_capture_on(
    graphs: Option<&moorage_graph_pool>,
    stream: StreamRef,
    scope: Option<&mut MaybeUninit<*mut moorage_capture_scope>>,
) -> moorage_status {
    create(scope, || {
        let _scope = required(graphs, "graphs")?.0.capture_on(stream.required()?)?;
        Ok(moorage_capture_scope { _scope })
    })
}

/// Makes a temporary of an earlier graph one of the graph that `stream` is capturing, if both are of one
/// graph pool, and says whether it did. Once it is freed, this graph's later steps may have its bytes. So
/// launch the earlier graph before each launch of this one. `is_passed` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_pass_to_capture(
    mut buffer: BufferMut,
    stream: StreamRef,
    is_passed: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    guard(|| {
        offer(is_passed, buffer.writable("buffer")?.pass_to_capture(stream.required()?)?);
        Ok(())
    })
}

/// Orders `stream` after the pool's earlier launches, and after the conflicting uses of its graphs'
/// buffers. Launch graphs through the driver, and then call moorage_launch_finish. Until then, a
/// conflicting use by another stream or by the CPU returns MOORAGE_BUSY. So does this call, while
/// another stream has such a use or launch open.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_graph_pool_launch_on(
    graphs: Option<&moorage_graph_pool>,
    stream: StreamRef,
    launch: Option<&mut MaybeUninit<*mut moorage_launch>>,
) -> moorage_status {
    create(launch, || {
        let lenders = Arc::new((required(graphs, "graphs")?.0.clone(), stream.required()?.clone()));
        // SAFETY: the pair stays where it is until the guard, which is dropped first, has ended.
        let (graphs, stream) = unsafe { &*Arc::as_ptr(&lenders) };
        Ok(moorage_launch { guard: graphs.launch_on(stream)?, lenders })
    })
}

/// Fences what was launched, with an event, and sets `*launch` to null. `fence` may be null. If the
/// stream has failed, the launch is over all the same, and the graphs' buffers report the failure.
/// A launch on a per-thread stream stays yours unless this is that thread.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_launch_finish(
    launch: Option<&mut Option<Box<moorage_launch>>>,
    fence: Option<&mut MaybeUninit<*mut moorage_fence>>,
) -> moorage_status {
    guard(|| {
        let place = required(launch, "launch")?;
        if place.as_ref().is_some_and(|launch| !launch.lenders.1.is_for_this_thread()) {
            return Err(Error::WrongThread.into());
        }
        let launch = place.take().ok_or_else(|| invalid("the launch has ended, or never began"))?;
        let moorage_launch { guard, lenders: _lenders } = *launch;
        offer_fence(fence, guard.finish()?);
        Ok(())
    })
}
