//! A pool's list of its loans. Only a census reads it.

use std::collections::HashMap;
use std::time::Instant;

use super::Engine;
use crate::pool::census::OpenLoan;
use crate::stream::{Fence, State};

#[derive(Default)]
pub(super) struct LoanBook {
    /// The oldest first. A loan does not report its end here, so some may be over.
    entries: Vec<Entry>,
    /// The count at which those are next forgotten.
    sweep_at: usize,
}

struct Entry {
    ticket: Fence,
    /// Where it ends, if other processes may map it for longer than its ticket lasts.
    end: Option<Fence>,
    bytes: usize,
    since: Instant,
}

impl LoanBook {
    fn sweep(&mut self) {
        self.entries
            .retain(|entry| entry.end.as_ref().unwrap_or(&entry.ticket).state() == State::Pending);
        self.sweep_at = 2 * self.entries.len() + 8;
    }
}

impl Engine {
    /// Notes that `bytes` are lent under `ticket` until `end`. Constant time on average.
    pub(in crate::pool) fn note_loan(&self, ticket: &Fence, end: &Fence, bytes: usize) {
        let end = (!end.is_ticket_of(ticket)).then(|| end.clone());
        let Ok(mut book) = self.loans.lock() else { return };
        if let Some(last) = book.entries.last_mut()
            && last.ticket.is_ticket_of(ticket)
            && last.end.is_none()
            && end.is_none()
        {
            last.bytes = last.bytes.saturating_add(bytes);
            return;
        }
        if book.entries.len() >= book.sweep_at {
            book.sweep();
        }
        book.entries.push(Entry { ticket: ticket.clone(), end, bytes, since: Instant::now() });
    }

    pub(super) fn open_loans(&self) -> Vec<OpenLoan> {
        let Ok(mut book) = self.loans.lock() else { return Vec::new() };
        book.sweep();
        // A loan has several entries if its ranges end apart, or if another loan came between them.
        let (mut loans, mut places, now) = (Vec::new(), HashMap::new(), Instant::now());
        for Entry { ticket, bytes, since, .. } in &book.entries {
            let place = *places.entry(ticket.ticket_address()).or_insert(loans.len());
            if place == loans.len() {
                let (age, is_left_to_peer) = (now.duration_since(*since), ticket.is_stranded());
                loans.push(OpenLoan { bytes: 0, age, is_left_to_peer });
            }
            loans[place].bytes = loans[place].bytes.saturating_add(*bytes);
        }
        loans
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::backend::host::Host;
    use crate::{Kind, Pool, Ticket};

    #[test]
    fn loans_that_are_over_do_not_pile_up() {
        let builder = Pool::builder(Host::source(Kind::Host).unwrap());
        let pages = builder.pages().unwrap();
        let (engine, _open) = builder.open(pages, false).unwrap();
        for _ in 0..1000 {
            let (ticket, fence) = Ticket::new();
            engine.note_loan(&fence, &fence, 1);
            // SAFETY: there was no transfer.
            unsafe { ticket.complete() };
        }
        assert!(engine.loans.lock().unwrap().entries.len() < 20);
    }
}
