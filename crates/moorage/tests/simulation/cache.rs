//! A registration cache that is too small, whose loans outlast their entries.

use std::sync::Mutex;
use std::time::Duration;

use moorage::backend::sim::{Sim, SimDomain};
use moorage::memory::Span;
use moorage::region::{Domains, RegistrationCache};
use moorage::{Access, Descriptor, Error, Ticket};

use crate::actor::Actor;

const MOST_ENTRIES: usize = 3;
const MOST_LOANS: usize = 4;
const PAGE: usize = 4096;

/// Someone else's memory, which is never unmapped.
static MESSAGES: [u8; 16 * PAGE] = [b'!'; _];

pub(crate) struct Cache {
    cache: RegistrationCache,
    /// Of its own, so that the cache takes no key from the pools.
    card: SimDomain,
    loans: Mutex<Vec<(Descriptor, Ticket)>>,
}

impl Cache {
    pub(crate) fn new(sim: &Sim) -> Self {
        let card = sim.domain_builder().build().unwrap();
        // SAFETY: the peer is this test, which only reads.
        let domains = unsafe { Domains::new().expose(card.domain(), Access::REMOTE_READ) };
        let cache = RegistrationCache::builder(domains).max_entries(MOST_ENTRIES);
        let cache = cache.soft_limits().build().unwrap();
        Self { cache, card, loans: Mutex::default() }
    }

    /// The peer reads as late as it can.
    fn end_loan(&self, (descriptor, ticket): (Descriptor, Ticket)) {
        let mut found = [0];
        // SAFETY: the ticket is still out, the byte outlives the window, and the read is flushed.
        unsafe {
            let window = descriptor.open(&*self.card.rma()).expect("a cached key went stale");
            window.get(Span::host(&raw mut found as *mut [u8]), descriptor.len() - 1).unwrap();
            window.flush(Duration::from_secs(60)).unwrap();
            ticket.complete();
        }
        assert_eq!(found, [MESSAGES[0]]);
    }

    pub(crate) fn clear(&self) {
        self.loans.lock().unwrap().drain(..).for_each(|loan| self.end_loan(loan));
        self.cache.clear();
    }
}

impl Actor<'_> {
    fn message(&mut self) -> Span {
        let start = self.random.usize(..MESSAGES.len() - 2 * PAGE);
        Span::host(&MESSAGES[start..][..self.random.usize(1..2 * PAGE)])
    }

    pub(crate) fn lend_cached(&mut self) -> Option<()> {
        let (this, span) = (&self.world.cache, self.message());
        // SAFETY: the memory is static.
        let lent = unsafe { this.cache.get(span) }.and_then(|it| it.lend(Access::REMOTE_READ));
        let lent = lent.inspect_err(|cause| self.host.excuse(cause)).ok()?;
        assert_eq!(lent.0.len(), span.len);
        let loans = &mut *this.loans.lock().unwrap();
        loans.push(lent);
        if loans.len() > MOST_LOANS {
            this.end_loan(loans.swap_remove(self.random.usize(..loans.len())));
        }
        Some(())
    }

    pub(crate) fn invalidate_cached(&mut self) -> Option<()> {
        let (this, span) = (&self.world.cache, self.message());
        // No loan begins or ends meanwhile.
        let loans = this.loans.lock().unwrap();
        let (start, end) = (span.address.0 as u64, (span.address.0 + span.len) as u64);
        let overlaps =
            |it: &Descriptor| it.address().0 < end && start < it.address().0 + it.len() as u64;
        match this.cache.try_invalidate(span) {
            Ok(()) => {
                assert!(!loans.iter().any(|(it, _)| overlaps(it)), "a key on loan was overlooked")
            }
            Err(Error::Busy(_)) => return None,
            Err(cause) => self.host.excuse(&cause),
        }
        Some(())
    }
}
