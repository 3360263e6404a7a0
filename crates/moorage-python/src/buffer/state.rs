//! What a buffer holds, and the checks before a call may touch it.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;

use moorage::share::Import;
use moorage::stream::FenceSet;
use moorage::{Batch, Error, Fence, Stream};
use pyo3::Python;

use super::Buffer;
use super::unseen::{self, GpuMemory};
use crate::error::invalid;
use crate::pool::{Awake, Wakefulness};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Touch {
    Read,
    Write,
}

/// Which views it has had, and so what GPU work may be on it unseen.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Exposure {
    None,
    /// The CPU's views of a GPU's pinned memory, which may be in a copy. Reuse waits for the whole GPU.
    ToCopies,
    /// A GPU's views. Every later call waits for the whole GPU too.
    ToKernels,
}

pub(super) enum Memory {
    Own(moorage::Buffer),
    Imported(Box<Import>),
}

pub(super) struct State {
    /// `None` once it is freed.
    pub(super) memory: Option<Memory>,
    pub(super) is_frozen: bool,
    pub(super) exposure: Exposure,
    /// Whether it has given a view that never says when it ends.
    pub(super) has_endless_view: bool,
    /// The uses that have not ended: one that writes, or any number that read.
    pub(super) open_uses: Option<(Touch, usize)>,
    /// The ends of the loans that only read.
    pub(super) read_loans: FenceSet,
}

/// A buffer that one call has to itself.
pub(super) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    gpu_memory: GpuMemory,
    pub(super) awake: Option<Awake>,
}

impl Memory {
    pub(super) fn hold_until(&mut self, fence: Fence) {
        match self {
            Self::Own(buffer) => buffer.hold_until(fence),
            Self::Imported(import) => import.hold_until(fence),
        }
    }

    pub(super) fn hold_for_stream(&mut self, stream: &Stream) -> moorage::Result<()> {
        match self {
            // Memory that is asleep has no work.
            Self::Own(buffer) => match buffer.hold_for_stream(stream) {
                Err(Error::Suspended) => Ok(()),
                held => held,
            },
            Self::Imported(import) => stream.fence().map(|fence| import.hold_until(fence)),
        }
    }

    /// Call it with the interpreter.
    pub(super) fn release(self, exposure: Exposure, gpu_memory: GpuMemory) {
        match self {
            Self::Own(_) if exposure == Exposure::None => {}
            Self::Own(buffer) => unseen::drop_later(buffer, gpu_memory),
            Self::Imported(mut import) => {
                let unmap = move || {
                    if exposure != Exposure::None {
                        let ends = gpu_memory.fences_for_drop();
                        ends.into_iter().for_each(|end| import.hold_until(end));
                    }
                };
                Python::try_attach(|py| py.detach(unmap));
            }
        }
    }
}

impl State {
    #[inline]
    pub(super) fn new(memory: Memory) -> Self {
        let (exposure, read_loans) = (Exposure::None, FenceSet::default());
        Self {
            memory: Some(memory),
            is_frozen: false,
            exposure,
            has_endless_view: false,
            open_uses: None,
            read_loans,
        }
    }

    pub(super) fn memory(&mut self) -> moorage::Result<&mut Memory> {
        self.memory.as_mut().ok_or_else(|| invalid("buffer", "it has been freed"))
    }

    pub(super) fn own(&mut self) -> moorage::Result<&mut moorage::Buffer> {
        match self.memory()? {
            Memory::Own(buffer) => Ok(buffer),
            Memory::Imported(_) => {
                Err(Error::Unsupported("an imported buffer can only be viewed and copied".into()))
            }
        }
    }

    pub(super) fn check_no_use_conflicts(&self, touch: Touch) -> moorage::Result<()> {
        match (self.open_uses, touch) {
            (None, _) | (Some((Touch::Read, _)), Touch::Read) => Ok(()),
            _ => Err(Error::Busy("a use that has not ended")),
        }
    }

    /// The most that a new view may do. Writing would conflict with the loans and the uses that read.
    pub(super) fn touch_of_view(&self) -> Touch {
        let is_read_only = self.is_frozen
            || matches!(self.open_uses, Some((Touch::Read, _)))
            || self.read_loans.unfinished().next().is_some();
        if is_read_only { Touch::Read } else { Touch::Write }
    }
}

impl Buffer {
    /// Locks it with no check on what the caller will do. Call it inside `blocking`.
    pub(super) fn lock_unchecked(&self) -> moorage::Result<Locked<'_>> {
        let state = self.origin.lock(&self.state)?;
        let awake = Wakefulness::stay_awake(&self.wakefulness)?;
        Ok(Locked { state, gpu_memory: self.gpu_memory, awake })
    }

    pub(super) fn lock(&self, touch: Touch) -> moorage::Result<Locked<'_>> {
        let locked = self.lock_unchecked()?;
        locked.check_allows(touch).map(|()| locked)
    }
}

/// Locks several, and gives them in the same order. It takes them by address, so that two calls cannot
/// wait for each other.
pub(super) fn lock_all<'a>(buffers: &[&'a Buffer]) -> moorage::Result<Vec<Locked<'a>>> {
    let mut places: Vec<_> = (0..buffers.len()).collect();
    places.sort_unstable_by_key(|&place| std::ptr::from_ref(buffers[place]));
    if places.windows(2).any(|pair| std::ptr::eq(buffers[pair[0]], buffers[pair[1]])) {
        return Err(invalid("buffers", "one of them is given twice"));
    }
    let locked = places.into_iter().map(|place| Ok((place, buffers[place].lock_unchecked()?)));
    let mut locked = locked.collect::<moorage::Result<Vec<_>>>()?;
    locked.sort_unstable_by_key(|&(place, _)| place);
    Ok(locked.into_iter().map(|(_, locked)| locked).collect())
}

/// Locks several once nothing is left that `stream`, or else the CPU, would have to block for. `touch_of`
/// gets each one's place. No lock is held meanwhile, since whoever completes a ticket may need one first.
pub(super) fn lock_when_ready<'a>(
    buffers: &[&'a Buffer],
    stream: Option<&Stream>,
    touch_of: impl Fn(usize, &Locked) -> moorage::Result<Touch>,
) -> moorage::Result<Vec<Locked<'a>>> {
    let mut is_first_round = true;
    loop {
        let (mut locked, mut in_the_way) = (lock_all(buffers)?, FenceSet::default());
        for (place, buffer) in locked.iter_mut().enumerate() {
            let touch = touch_of(place, buffer)?;
            if is_first_round {
                buffer.note_unseen_work(stream)?;
            }
            let earlier = buffer.earlier_work(touch)?;
            in_the_way.extend(earlier.unfinished().filter(|it| stream.is_none() || it.is_ticket()));
        }
        if in_the_way.unfinished().next().is_none() {
            return Ok(locked);
        }
        drop(locked);
        in_the_way.unfinished().try_for_each(|fence| fence.wait())?;
        is_first_round = false;
    }
}

impl Locked<'_> {
    pub(super) fn check_allows(&self, touch: Touch) -> moorage::Result<()> {
        if self.is_frozen && touch == Touch::Write {
            return Err(invalid("buffer", "it is frozen, or was imported only to be read"));
        }
        self.check_no_use_conflicts(touch)
    }

    /// Makes what `stream`, or else the CPU, does next follow the kernels on its views.
    pub(super) fn note_unseen_work(&mut self, stream: Option<&Stream>) -> moorage::Result<()> {
        // A fence of the whole GPU would spoil a capture.
        if self.exposure == Exposure::ToKernels
            && !stream.map_or(Ok(false), Stream::is_capturing)?
        {
            let (ends, memory) = (self.gpu_memory.fences()?, self.memory()?);
            ends.into_iter().for_each(|end| memory.hold_until(end));
        }
        Ok(())
    }

    /// The work that a `touch` must follow, as far as it has been noted.
    pub(super) fn earlier_work(&mut self, touch: Touch) -> moorage::Result<FenceSet> {
        match (self.memory()?, touch) {
            (Memory::Own(buffer), Touch::Read) => Batch::new().read([&*buffer]).earlier_work(),
            (Memory::Own(buffer), Touch::Write) => Batch::new().write([buffer]).earlier_work(),
            (Memory::Imported(import), _) => import.wait().map(|()| FenceSet::default()),
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
