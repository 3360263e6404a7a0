//! A queue that does its work at once.

use std::sync::Arc;

use crate::error::Result;
use crate::memory::{MemoryType, Span};
use crate::stream::{Event, Ownership, Queue};

#[derive(Debug)]
pub(crate) struct HostQueue;

// SAFETY: each call does its work on the given spans before it returns, so work is in call order
// and is over before any event exists.
unsafe impl Queue for HostQueue {
    fn device_name(&self) -> String {
        "host".into()
    }

    fn ownership(&self) -> Ownership {
        Ownership::Synchronous
    }

    fn raw(&self) -> usize {
        0
    }

    fn reaches(&self, memory: MemoryType) -> bool {
        memory.is_cpu_accessible()
    }

    unsafe fn fill(&self, target: Span, value: u8) -> Result<()> {
        // SAFETY: the caller gives a valid span that the CPU reaches and nothing else touches.
        unsafe { target.address.as_ptr::<u8>().write_bytes(value, target.len) };
        Ok(())
    }

    unsafe fn copy(&self, target: Span, source: Span) -> Result<()> {
        let (to, from) = (target.address.as_ptr::<u8>(), source.address.as_ptr());
        // SAFETY: as for `fill`, and the spans have one length and do not overlap.
        unsafe { to.copy_from_nonoverlapping(from, target.len) };
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(Done))
    }

    fn wait_event(&self, _: &dyn Event) -> Result<bool> {
        Ok(false)
    }
}

#[derive(Debug)]
struct Done;

// SAFETY: the queue's work is over before it records.
unsafe impl Event for Done {
    fn query(&self) -> Result<bool> {
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_over_on_return_and_stays_within_its_spans() {
        let mut bytes = [0u8; 8];
        let all = Span::host(&raw mut bytes[..]);
        let part = |offset| all.part(offset, 2).unwrap();
        // SAFETY: the parts are disjoint, and within an array that nothing else uses.
        unsafe {
            HostQueue.fill(part(1), 7).unwrap();
            HostQueue.copy(part(5), part(2)).unwrap();
        }
        assert_eq!(bytes, [0, 7, 7, 0, 0, 7, 0, 0]);
    }
}
