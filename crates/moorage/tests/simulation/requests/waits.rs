//! That readers and parts wait for no more than they must. No other thread may take a step meanwhile.

use moorage::{Access, Error, Result, Stream};

use super::batches::{End, Members};
use super::{Client, Piece};

/// Lends the batch if that needs no wait, and takes it back.
fn try_to_lend(members: &mut Members) -> Result<()> {
    let (_loan, ticket) = members.batch().try_lend(Access::LOCAL)?;
    // SAFETY: nobody was told of the loan.
    unsafe { ticket.complete() };
    Ok(())
}

/// A key that an injected failure has left behind makes a loan busy too, but not for this cause.
const WOULD_WAIT: Error = Error::Busy("unfinished work on the buffer");

impl Client<'_> {
    fn can_judge_waits(&self) -> bool {
        self.is_alone && !self.host.may_quarantine()
    }

    /// Once the streams are idle, a batch is busy exactly if a loan that conflicts with it is out.
    pub(super) fn check_busy(&mut self) -> Option<()> {
        let mut members = self.can_judge_waits().then(|| self.pick_members(|_| true))??;
        assert!(self.host.finish_all());
        match (try_to_lend(&mut members), members.earlier().is_empty()) {
            (Err(cause), is_free) if cause == WOULD_WAIT => {
                assert!(!is_free, "a batch waits for nothing of its own")
            }
            (outcome, is_free) => {
                let is_lent = self.judge(&members.pools(), outcome).is_some();
                assert!(
                    is_free || !is_lent,
                    "a batch was lent during a loan that conflicts with it"
                );
            }
        }
        self.shelve(members.into_pieces());
        Some(())
    }

    /// A reader or a part gets on while another of the same block is behind a stall.
    pub(super) fn check_apart(&mut self) -> Option<()> {
        let piece = self.can_judge_waits().then(|| self.pick(|_| true))??;
        let (stream, splits) = (self.stream(), piece.can_split() && self.random.bool());
        let mut whole = Members::of(piece);
        self.make_way(&mut whole);
        if self.random.bool() {
            whole.reads.append(&mut whole.writes);
        }
        if !self.one_in(4) {
            self.launch_on(&mut whole, &stream, End::Drop);
        }
        let piece = whole.into_pieces().next()?;
        let pair: [Piece; 2] = match splits {
            true => piece.split_at(1),
            false => {
                let frozen = piece.into_frozen();
                [frozen.share()?, frozen]
            }
        };
        let [mut stalled, mut free] = pair.map(Members::of);
        if self.random.bool() {
            self.launch_on(&mut free, &stream, End::Drop);
        }
        let overtook = self.overtake(&mut stalled, &mut free, &stream);
        self.shelve(stalled.into_pieces().chain(free.into_pieces()));
        overtook
    }

    fn overtake(&mut self, stalled: &mut Members, free: &mut Members, on: &Stream) -> Option<()> {
        let sim = self.host.sim();
        let (_stall, other) = (sim.stall(on), sim.stream().unwrap());
        self.launch_on(stalled, on, End::Drop)?;
        self.launch_on(free, &other, End::Drop)?;
        assert!(sim.finish(&other), "a stream waits for another reader or part");
        let lent = try_to_lend(free);
        assert!(lent != Err(WOULD_WAIT), "a loan waits for another reader or part");
        self.judge(&free.pools(), lent)
    }
}
