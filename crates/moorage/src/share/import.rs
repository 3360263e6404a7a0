//! Another process's loan, mapped into this one.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::connection::Connection;
use super::protocol::{Key, Wanted};
use crate::error::{Error, Result};
use crate::memory::{Mapped, MemoryType, Source, Span, Vendor};
use crate::region::{Access, Descriptor};
use crate::stream::{Fence, Reading, Stream, Uses, Writing};
use crate::sync::interrupt::uninterrupted;
use crate::sync::racy_copy;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The bytes of a loan from a [shareable](crate::pool::PoolBuilder::shareable) pool, mapped with no
/// copy. The owner does not get its buffer back while this lives.
///
/// It gives no slice, since another process may write the bytes. Copy with [`read`](Self::read) and
/// [`write`](Self::write), on a stream with [`Buffer::copy_from_import`](crate::Buffer::copy_from_import)
/// and its kin, or use the [`span`](Self::span) in place.
///
/// Dropping it blocks: it waits for its work on streams, unmaps, and gives the owner up to a second to
/// take note. If one of those streams has failed, or the import is never dropped, as across an `exec`,
/// the owner counts the mapping until this process ends. A forked child does not have the mapping, and
/// may only drop the import.
pub struct Import {
    span: Span,
    access: Access,
    uses: Uses,
    held: ManuallyDrop<Held>,
}

/// Its fields are dropped in this order.
struct Held {
    mapping: Box<dyn Mapped>,
    connection: Connection,
    source: Arc<dyn Source>,
}

impl Import {
    /// Maps the range of `descriptor`, which may be a [part](Descriptor::part) of its loan, for the
    /// device of `source`. It is read-only unless the descriptor allows writes or atomics.
    ///
    /// `source` supplies the same kind of memory as the owner's, and need not be shareable. Blocks
    /// until the owner's pool answers, for at most ten seconds. The import keeps one file descriptor
    /// open in each process. Opening GPU pages briefly takes one for each handle under them, so open
    /// a range that has too many in parts.
    ///
    /// # Safety
    ///
    /// The descriptor is a loan's, or a part of that, and unaltered. While a stream copies some of its
    /// bytes, no other import or transport writes those, or reads what the copy writes. No copy between
    /// the import and the buffer that lent it has the same bytes on both sides.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the loan has ended, or the descriptor is not of a shared loan of such
    /// memory. [`Error::Unavailable`] if the owner is gone or is another user, [`Error::Timeout`] if
    /// it is stopped, and [`Error::Exhausted`] if either process is out of file descriptors.
    pub unsafe fn open(descriptor: &Descriptor, source: &Arc<dyn Source>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::open_timeout(descriptor, source, DEFAULT_TIMEOUT) }
    }

    /// As [`open`](Self::open), but waits up to `timeout` for the owner.
    ///
    /// # Safety
    ///
    /// As for `open`.
    pub unsafe fn open_timeout(
        descriptor: &Descriptor,
        source: &Arc<dyn Source>,
        timeout: Duration,
    ) -> Result<Self> {
        let (key, memory) = (Key::of(descriptor)?, source.memory_type());
        check_maps(memory, descriptor.memory_type())?;
        if !source.is_alive() {
            return Err(Error::ShutDown);
        }
        let (len, access) = (descriptor.len(), descriptor.access());
        let wanted =
            Wanted { secret: key.secret, address: descriptor.address().0 as usize, len, access };
        let (connection, parts) = Connection::open(key, wanted, timeout)?;
        let writable =
            access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC);
        // SAFETY: the parts are one export of such memory, which its owner keeps while the connection
        // lives. That outlives the mapping.
        let mapping = unsafe { source.import(parts, writable) }?;
        let span = Span { address: mapping.address(), len, memory };
        let held = ManuallyDrop::new(Held { mapping, connection, source: Arc::clone(source) });
        Ok(Self { span, access, uses: Uses::default(), held })
    }

    /// The bytes, at their address in this process. Give the fence of your own work on them to
    /// [`hold_until`](Self::hold_until).
    pub fn span(&self) -> Span {
        self.span
    }

    /// How many bytes it has.
    #[expect(clippy::len_without_is_empty, reason = "an import is never empty")]
    pub fn len(&self) -> usize {
        self.span.len
    }

    /// What the descriptor allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Whether the owner's process or pool has ended. Host memory stays mapped all the same, with what
    /// it held. It makes a few system calls, and does not block.
    pub fn is_owner_gone(&self) -> bool {
        self.held.connection.is_owner_gone()
    }

    /// Fills `bytes` from `offset` with the CPU, after this import's work that may write. Bytes that
    /// someone writes meanwhile come out old or new.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the descriptor allows reads, and [`Error::OutOfBounds`] if the bytes
    /// pass the end. [`Error::NotCpuAccessible`] for device memory, which takes
    /// [`download`](Self::download).
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = by_cpu(self.part(Access::REMOTE_READ, offset, bytes.len())?)?;
        self.uses.settle_writes(Fence::wait)?;
        // SAFETY: the part is mapped and as long as `bytes`, which nothing else borrows.
        unsafe { racy_copy(bytes.as_mut_ptr(), from, bytes.len()) };
        Ok(())
    }

    /// Copies `bytes` to `offset` with the CPU, after all of this import's work.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the descriptor allows writes, and [`Error::OutOfBounds`] if the bytes
    /// pass the end. [`Error::NotCpuAccessible`] for device memory, which takes
    /// [`upload`](Self::upload).
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = by_cpu(self.part(Access::REMOTE_WRITE, offset, bytes.len())?)?;
        self.uses.settle_all(Fence::wait)?;
        // SAFETY: the part is writable and as long as `bytes`. Bytes on loan have no references.
        unsafe { racy_copy(target, bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// As [`read`](Self::read), for any memory: `stream` copies what the CPU cannot reach. Blocks.
    ///
    /// # Errors
    ///
    /// The rights and the bounds fail as in `read`. For device memory, [`Error::WrongDevice`] if
    /// `stream` cannot copy it, and [`Error::Busy`] while `stream` is capturing.
    pub fn download(&self, offset: usize, bytes: &mut [u8], stream: &Stream) -> Result<()> {
        if self.span.memory.is_cpu_accessible() {
            return self.read(offset, bytes);
        }
        let (from, reading) = self.copy_source_on(offset, bytes.len(), stream)?;
        // SAFETY: the use keeps the source for this stream.
        unsafe { stream.download(from, bytes) }?;
        reading.end_at(&stream.ending_in_the_past());
        Ok(())
    }

    /// As [`write`](Self::write), for any memory: `stream` copies what the CPU cannot reach. Blocks.
    pub fn upload(&mut self, offset: usize, bytes: &[u8], stream: &Stream) -> Result<()> {
        if self.span.memory.is_cpu_accessible() {
            return self.write(offset, bytes);
        }
        let (target, writing) = self.copy_target_on(offset, bytes.len(), stream)?;
        // SAFETY: the use keeps the target for this stream.
        unsafe { stream.upload(target, bytes) }?;
        writing.end_at(&stream.ending_in_the_past());
        Ok(())
    }

    /// Notes work that Moorage did not see and that ends with `fence`. Later copies, and the drop,
    /// come after it.
    pub fn hold_until(&mut self, fence: Fence) {
        self.uses.hold(fence);
    }

    /// Blocks until all its work has finished, after which other processes see what that wrote.
    pub fn wait(&mut self) -> Result<()> {
        self.held.connection.origin.check()?;
        self.uses.settle_all(Fence::wait)
    }

    /// Begins a copy from `len` bytes at `offset`.
    pub(crate) fn copy_source_on<'a>(
        &'a self,
        offset: usize,
        len: usize,
        stream: &'a Stream,
    ) -> Result<(Span, Reading<'a>)> {
        let part = self.part(Access::REMOTE_READ, offset, len)?;
        self.check_copied_by(stream)?;
        Ok((part, self.uses.read_on(stream, true)?))
    }

    /// Begins a copy to `len` bytes at `offset`.
    pub(crate) fn copy_target_on<'a>(
        &'a mut self,
        offset: usize,
        len: usize,
        stream: &'a Stream,
    ) -> Result<(Span, Writing<'a>)> {
        let part = self.part(Access::REMOTE_WRITE, offset, len)?;
        self.check_copied_by(stream)?;
        Ok((part, self.uses.write_on(stream, true)?))
    }

    fn check_copied_by(&self, stream: &Stream) -> Result<()> {
        stream.check_copies(self.span.memory)?;
        // The drop would have to wait until the graph is destroyed.
        stream.refuse_capture()
    }

    fn part(&self, needed: Access, offset: usize, len: usize) -> Result<Span> {
        self.held.connection.origin.check()?;
        if !self.access.contains(needed) {
            let reason = format!("this needs {needed}, and the loan is for {}", self.access);
            return Err(Error::invalid("access", reason));
        }
        self.span.part(offset, len)
    }
}

fn by_cpu(span: Span) -> Result<*mut u8> {
    let is_reached = span.memory.is_cpu_accessible();
    if is_reached { Ok(span.address.as_ptr()) } else { Err(Error::NotCpuAccessible(span.memory)) }
}

/// Checks that a source of `ours` can map `theirs`. Device numbers differ between processes.
fn check_maps(ours: MemoryType, theirs: MemoryType) -> Result<()> {
    if ours.vendor == theirs.vendor && (ours.kind == theirs.kind || ours.vendor == Vendor::System) {
        return Ok(());
    }
    let reason = format!("it supplies {ours} memory, and the descriptor is of {theirs} memory");
    Err(Error::invalid("source", reason))
}

impl Drop for Import {
    fn drop(&mut self) {
        let is_here = self.held.connection.origin.is_here();
        let mut settle = || uninterrupted(|| self.uses.settle_all(Fence::wait));
        if is_here && (!self.held.source.is_alive() || settle().is_err()) {
            // Work may still touch the bytes, so the owner must go on counting the mapping.
            return;
        }
        // SAFETY: this is the destructor, so the field is not read again.
        let held = unsafe { ManuallyDrop::take(&mut self.held) };
        if !is_here {
            // A forked child calls no driver.
            std::mem::forget((held.mapping, held.source));
        }
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Import").field(&self.span).field(&self.access).finish()
    }
}
