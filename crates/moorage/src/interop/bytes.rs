//! A buffer as `Bytes`.

use ::bytes::Bytes;

use crate::error::Rejected;
use crate::pool::Buffer;

/// The CPU can reach it, and no work can write it any more.
struct Settled(Buffer);

impl AsRef<[u8]> for Settled {
    fn as_ref(&self) -> &[u8] {
        self.0.as_slice().unwrap_or_default()
    }
}

impl Buffer {
    /// Waits as [`as_slice`](Self::as_slice) does, and shares the bytes without copying them. The
    /// buffer goes back to its pool with the last clone.
    pub fn into_bytes(self) -> Result<Bytes, Rejected<Buffer>> {
        match self.as_slice() {
            Ok(_) => Ok(Bytes::from_owner(Settled(self))),
            Err(cause) => Err(Rejected { value: self, cause }),
        }
    }
}
