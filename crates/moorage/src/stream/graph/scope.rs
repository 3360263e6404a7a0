//! How a stream learns that it is capturing: from its user, and from the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::capture::{Capture, Track};
use super::pool::GraphPool;
use crate::error::{Error, Result};
use crate::stream::mode::Mode;
use crate::stream::stream::CAPTURING;
use crate::stream::{Fence, Point, State, Stream, Timeline};
use crate::sync::lock;

/// The capture scopes of all streams.
static OPEN_SCOPES: AtomicUsize = AtomicUsize::new(0);

#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) fn is_any_scope_open() -> bool {
    OPEN_SCOPES.load(Ordering::SeqCst) > 0
}

/// What is known of one stream's captures. The numbers are those of [`Mode::serial`].
#[derive(Debug, Default)]
pub(in crate::stream) struct Captures {
    current: Option<Track>,
    /// The open scopes that have a graph pool. The latest decides.
    pools: Vec<(u32, GraphPool)>,
    /// The captures whose graphs may still live, for the guards that span them.
    noticed: Vec<(u32, Arc<Capture>)>,
    /// The open scope in which no capture has been noticed yet, or 0.
    unseen_so_far: u32,
    /// The latest scope that ended with none noticed, or 0.
    unseen: u32,
}

/// While this lives, its stream may capture a graph. See [`Stream::capture_scope`].
#[derive(Debug)]
#[must_use = "the scope ends when it is dropped"]
pub struct CaptureScope {
    stream: Stream,
    serial: u32,
}

impl Stream {
    /// Allows a graph capture on this stream while the scope lives. Calls the driver. On a HIP
    /// stream that Moorage made, it blocks until the earlier work is over.
    ///
    /// Begin and end the capture through the driver, inside the scope. A buffer that is used
    /// during the capture is then held until the graph is released. A foreign stream needs no
    /// scope, since each of its uses asks the driver. Nor does a kept one, unless its captures are
    /// [reported](Self::report_captures).
    pub fn capture_scope(&self) -> Result<CaptureScope> {
        self.scope_in(None)
    }

    pub(super) fn scope_in(&self, pool: Option<&GraphPool>) -> Result<CaptureScope> {
        self.check()?;
        self.timeline.origin.check()?;
        let mut captures = lock(&self.timeline.captures);
        let serial = self.timeline.add_to_mode(Mode::SCOPE + Mode::SERIAL).serial();
        captures.pools.extend(pool.map(|pool| (serial, pool.clone())));
        drop(captures);
        OPEN_SCOPES.fetch_add(1, Ordering::SeqCst);
        let scope = CaptureScope { stream: self.clone(), serial };
        match self.ask_capture()? {
            Some(track) => check_pool(&track.capture, pool)?,
            None => {
                self.prepare_for_capture()?;
                lock(&self.timeline.captures).unseen_so_far = serial;
            }
        }
        Ok(scope)
    }

    /// No event can be recorded once a capture begins, so earlier fences get theirs now.
    fn prepare_for_capture(&self) -> Result<()> {
        let epoch = self.timeline.close(self.queue())?;
        if self.queue().captures_hide_events() {
            Fence::from(Point { timeline: Arc::clone(&self.timeline), epoch }).wait()?;
        }
        Ok(())
    }

    /// Makes later work on this stream wait for the work that `other` has so far.
    ///
    /// If `other` is capturing a graph, this stream joins that capture, and the wait is an edge of the
    /// graph. Before the capture ends, have `other` wait for this stream in the same way.
    ///
    /// # Errors
    ///
    /// The driver's, as when the two streams are in different captures.
    pub fn wait_for_stream(&self, other: &Stream) -> Result<()> {
        self.check()?;
        other.check()?;
        let Some(theirs) = other.ask_capture()? else { return self.wait(&other.fence()?) };
        if self.ask_capture()?.is_none() {
            self.prepare_for_capture()?;
        }
        let point = theirs.close(other.queue());
        let closed = theirs.capture.add_edge(&point, self.queue())?;
        if let Some(ours) = self.ask_capture()? {
            ours.timeline.order.note_wait(&point.timeline, closed);
        }
        Ok(())
    }

    /// Whether it is capturing a graph. It asks the driver only where a use would.
    pub fn is_capturing(&self) -> Result<bool> {
        self.check()?;
        Ok(self.capture()?.is_some())
    }

    /// Its track, if it is capturing. The driver is asked only if the stream may be.
    pub(crate) fn capture(&self) -> Result<Option<Track>> {
        if self.timeline.mode().may_be_capturing() { self.ask_capture() } else { Ok(None) }
    }

    pub(crate) fn refuse_capture(&self) -> Result<()> {
        self.capture()?.map_or(Ok(()), |_| Err(CAPTURING))
    }

    /// Asks the driver, whatever the stream's mode.
    pub(in crate::stream) fn ask_capture(&self) -> Result<Option<Track>> {
        match self.live_queue()?.capture()? {
            None if !self.timeline.mode().has(Mode::CAPTURING) => Ok(None),
            graph => self.note_answer(graph.as_ref()),
        }
    }

    #[cold]
    fn note_answer(&self, graph: Option<&Fence>) -> Result<Option<Track>> {
        let (timeline, mut captures) = (&self.timeline, lock(&self.timeline.captures));
        let is_same = |track: &Track| graph.is_some_and(|it| it.is_ticket_of(&track.capture.graph));
        if let Some(track) = captures.current.as_ref().filter(|track| is_same(track)) {
            return Ok(Some(track.clone()));
        }
        let pool = captures.pools.last().map(|(_, pool)| pool);
        let capture = graph.map(|graph| Capture::of(graph, pool));
        capture.iter().try_for_each(|capture| check_pool(capture, pool))?;
        let track = capture.map(|capture| Track::new(capture, timeline));
        let ended = std::mem::replace(&mut captures.current, track.clone());
        timeline.set_flag(Mode::CAPTURING, track.is_some());
        captures.noticed.retain(|(_, capture)| capture.graph.state() != State::Passed);
        if let Some(Track { capture, .. }) = &track {
            let serial = timeline.add_to_mode(Mode::SERIAL).serial();
            captures.noticed.push((serial, Arc::clone(capture)));
            captures.unseen_so_far = 0;
        }
        drop(captures);
        ended.inspect(|track| track.capture.end());
        Ok(track)
    }
}

impl Timeline {
    /// The captures that may have begun on this stream since its mode had `serial`. `None` stands for
    /// one that nobody looked at, and whose graph is therefore unknown.
    pub(in crate::stream) fn captures_since(&self, serial: u32) -> Vec<Option<Arc<Capture>>> {
        if self.mode().serial() == serial || !self.origin.is_here() {
            return Vec::new();
        }
        let captures = lock(&self.captures);
        let noticed = captures.noticed.iter().rev().take_while(|(when, _)| *when > serial);
        let unseen = (captures.unseen.max(captures.unseen_so_far) > serial).then_some(None);
        noticed.map(|(_, capture)| Some(Arc::clone(capture))).chain(unseen).collect()
    }

    /// Lets go of the captures of a stream that is gone. Their graph pools have fences on this timeline,
    /// which would keep each other alive. To a forgotten guard, a graph that lives on is then unknown.
    pub(in crate::stream) fn forget_captures(&self) {
        let mut captures = lock(&self.captures);
        let living = captures.noticed.iter().filter(|(_, it)| it.graph.state() != State::Passed);
        let unseen = living.map(|&(when, _)| when).fold(captures.unseen, u32::max);
        let known = std::mem::replace(&mut *captures, Captures { unseen, ..Captures::default() });
        drop(captures);
        drop(known);
    }
}

/// A capture belongs to the pool of the first stream that noticed it.
fn check_pool(capture: &Capture, wanted: Option<&GraphPool>) -> Result<()> {
    if wanted.is_none_or(|wanted| capture.pool.as_ref().is_some_and(|it| it.is(wanted))) {
        return Ok(());
    }
    let reason = "its capture began outside this graph pool; call `capture_on` for every stream of a \
                  capture, before it begins";
    Err(Error::invalid("stream", reason))
}

impl Drop for CaptureScope {
    fn drop(&mut self) {
        OPEN_SCOPES.fetch_sub(1, Ordering::SeqCst);
        let timeline = &self.stream.timeline;
        if !timeline.origin.is_here() {
            return;
        }
        // Seeing the capture's end here spares the next use from asking.
        if timeline.mode().has(Mode::CAPTURING) && self.stream.check().is_ok() {
            let _ = self.stream.ask_capture();
        }
        let mut captures = lock(&timeline.captures);
        captures.pools.retain(|&(serial, _)| serial != self.serial);
        captures.unseen = captures.unseen.max(std::mem::take(&mut captures.unseen_so_far));
        timeline.add_to_mode(Mode::SCOPE.wrapping_neg());
    }
}
