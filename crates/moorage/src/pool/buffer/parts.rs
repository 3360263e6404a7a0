//! Buffers that are parts of one block.

use super::Buffer;
use crate::error::{Error, Rejected};

/// A part costs a few hundred bytes of the host's memory.
const MOST_PARTS: usize = 1 << 20;

impl Buffer {
    /// Splits it into parts of `len` bytes, of which the last may be shorter.
    ///
    /// A part is a buffer like any other. It waits for the work so far, and from now on only for its
    /// own, since each of its uses ends with an event. The block goes back to the pool when all its
    /// parts are dropped. This call may record events.
    ///
    /// Keys that the buffer [gave out](Self::registration) last only until its work so far is over, as if
    /// it were dropped. Ask the parts for theirs.
    ///
    /// ```
    /// use moorage::{Buffer, Kind, Pool, backend::sim::Sim};
    ///
    /// let gpu = Sim::new();
    /// let (pool, stream) = (Pool::builder(gpu.source(Kind::Pinned)?).build()?, gpu.stream()?);
    /// let mut layers = pool.alloc(2 * 4096)?.split(4096)?;
    /// layers[0].fill(1, &stream)?;
    /// let stall = gpu.stall(&stream);
    /// layers[1].fill(2, &stream)?;
    /// assert_eq!(layers[0].as_slice()?[0], 1); // Layer 1 is not written yet.
    /// drop(stall);
    /// assert_eq!(Buffer::join(layers)?.as_slice()?[4096], 2);
    /// # Ok::<(), moorage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `len` is 0, or would make more than a million parts.
    pub fn split(self, len: usize) -> Result<Vec<Buffer>, Rejected<Buffer>> {
        let whole = self.len();
        let reason = match len {
            0 => "it cannot be 0".into(),
            _ if whole.div_ceil(len) > MOST_PARTS => {
                format!("{len} would make more than {MOST_PARTS} parts of {whole} bytes")
            }
            _ => {
                let starts = (0..whole.max(1)).step_by(len);
                let ranges = starts.map(|start| start..start + len.min(whole - start));
                return Ok(self.lease.split(ranges).into_iter().map(Self::new).collect());
            }
        };
        Err(Rejected { value: self, cause: Error::invalid("length of a part", reason) })
    }

    /// Splits it into the part before `offset` and the rest, as [`split`](Self::split) does.
    pub fn split_at(self, offset: usize) -> Result<(Buffer, Buffer), Rejected<Buffer>> {
        let len = self.len();
        if offset > len {
            return Err(Rejected {
                value: self,
                cause: Error::OutOfBounds { offset, len: 0, bound: len },
            });
        }
        let mut parts = self.lease.split([0..offset, offset..len].into_iter());
        Ok((Self::new(parts.remove(0)), Self::new(parts.remove(0))))
    }

    /// Makes neighbouring parts one buffer again, which waits for the work on all of them. It does not
    /// block. As with [`split`](Self::split), ask the result for its keys anew.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless they are parts of one block, in order and with none missing between.
    pub fn join(parts: Vec<Buffer>) -> Result<Buffer, Rejected<Vec<Buffer>>> {
        let refuse =
            |value, reason| Err(Rejected { value, cause: Error::invalid("parts", reason) });
        let is_apart = |pair: &[Self]| !pair[0].lease.is_followed_by(&pair[1].lease);
        if let Some(at) = parts.windows(2).position(is_apart) {
            let next = at + 1;
            return refuse(
                parts,
                format!("number {next} is not the part that follows number {at}"),
            );
        }
        let mut leases = parts.into_iter().map(|part| part.lease);
        match leases.next() {
            Some(first) => Ok(Self::new(first.join(leases))),
            None => refuse(Vec::new(), "there are none".into()),
        }
    }
}
