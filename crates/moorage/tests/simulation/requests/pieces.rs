//! What the model knows of a piece, and the steps that change only who has it.

use std::sync::{Arc, Mutex, MutexGuard};

use moorage::memory::Span;
use moorage::{Buffer, Error, Frozen};

use super::{Client, Contents, Host};
use crate::actor::range_of;
use crate::model::{Block, Work};

pub(crate) struct Piece {
    pub(super) handle: Handle,
    pub(crate) block: Arc<Block>,
    /// The holders of a frozen buffer share them.
    facts: Arc<Mutex<Facts>>,
}

pub(super) enum Handle {
    Own(Buffer),
    Frozen(Frozen),
}

#[derive(Clone, Default)]
pub(super) struct Facts {
    /// What may still touch it, under this owner or earlier ones.
    pub(super) works: Vec<Work>,
    /// What it holds once that is done.
    pub(super) contents: Contents,
    pub(super) may_have_forgotten_guard: bool,
    /// Those of a frozen buffer, but for one. A holder comes and goes under the lock of these facts.
    other_holders: usize,
}

impl Piece {
    pub(crate) fn new(buffer: Buffer, block: Arc<Block>, works: Vec<Work>, has: Contents) -> Self {
        Self::own(buffer, block, Facts { works, contents: has, ..Facts::default() })
    }

    pub(super) fn own(buffer: Buffer, block: Arc<Block>, facts: Facts) -> Self {
        Self { handle: Handle::Own(buffer), block, facts: Arc::new(Mutex::new(facts)) }
    }

    /// Call it only if it is not frozen, as also the next two.
    pub(super) fn into_own(self) -> (Buffer, Arc<Block>, Facts) {
        let facts = self.facts().clone();
        let Handle::Own(buffer) = self.handle else { panic!("it is frozen") };
        (buffer, self.block, facts)
    }

    pub(crate) fn into_buffer(self) -> (Buffer, Arc<Block>, Vec<Work>) {
        let (buffer, block, facts) = self.into_own();
        (buffer, block, facts.works)
    }

    pub(super) fn buffer_mut(&mut self) -> &mut Buffer {
        let Handle::Own(buffer) = &mut self.handle else { panic!("it is frozen") };
        buffer
    }

    pub(super) fn buffer(&self) -> &Buffer {
        match &self.handle {
            Handle::Own(buffer) => buffer,
            Handle::Frozen(frozen) => frozen,
        }
    }

    pub(super) fn span(&self) -> Span {
        self.buffer().span()
    }

    pub(super) fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap()
    }

    pub(super) fn is_own(&self) -> bool {
        matches!(self.handle, Handle::Own(_))
    }

    pub(super) fn can_split(&self) -> bool {
        self.is_own() && self.span().len > 1
    }

    /// Whether a world's own steps can have it, which know of no loan that leaves a buffer with its owner.
    pub(crate) fn is_plain(&self) -> bool {
        self.is_own() && !self.earlier(true).iter().any(|work| work.bars_reuse)
    }

    pub(crate) fn is_plain_block(&self) -> bool {
        self.is_plain() && self.span() == self.block.span && !self.may_have_guard()
    }

    pub(crate) fn may_have_guard(&self) -> bool {
        self.facts().may_have_forgotten_guard
    }

    /// The unfinished work that a write must follow, or else a read.
    pub(super) fn earlier(&self, writes: bool) -> Vec<Work> {
        let works = &mut self.facts().works;
        works.retain(|work| !work.is_done());
        works.iter().filter(|work| writes || !work.only_reads).cloned().collect()
    }

    pub(super) fn expected(&self, host: &dyn Host) -> Contents {
        self.facts().contents.as_of(host, self.block.pool)
    }

    pub(super) fn into_frozen(self) -> Self {
        match self.handle {
            Handle::Own(buffer) => Self { handle: Handle::Frozen(buffer.freeze()), ..self },
            Handle::Frozen(_) => self,
        }
    }

    /// Another holder, if it is frozen.
    pub(super) fn share(&self) -> Option<Self> {
        let (Handle::Frozen(frozen), mut facts) = (&self.handle, self.facts()) else { return None };
        facts.other_holders += 1;
        let handle = Handle::Frozen(frozen.clone());
        Some(Self { handle, block: self.block.clone(), facts: self.facts.clone() })
    }

    pub(super) fn split(self, len: usize) -> Vec<Self> {
        self.cut(|buffer| buffer.split(len).unwrap())
    }

    pub(super) fn split_at(self, offset: usize) -> [Self; 2] {
        let parts = self.cut(|buffer| <[_; 2]>::from(buffer.split_at(offset).unwrap()).into());
        assert_eq!(parts[0].span().len, offset);
        parts.try_into().ok().unwrap()
    }

    fn cut(self, cut: impl FnOnce(Buffer) -> Vec<Buffer>) -> Vec<Self> {
        let (buffer, block, facts) = self.into_own();
        let (whole, mut offset, mut pieces) = (buffer.span(), 0, Vec::new());
        for part in cut(buffer) {
            assert_eq!(Ok(part.span()), whole.part(offset, part.len()));
            let contents = facts.contents.part(offset..offset + part.len());
            offset += part.len();
            pieces.push(Self::own(part, block.clone(), Facts { contents, ..facts.clone() }));
        }
        assert_eq!(offset, whole.len);
        pieces
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.block, &next.block) && range_of(self.span()).end == next.span().address.0
    }

    pub(super) fn drop_in(self, host: &dyn Host) {
        let (range, mut facts) = (range_of(self.span()), self.facts.lock().unwrap());
        match facts.other_holders {
            0 => host.model().release(range, facts.works.clone()),
            _ => facts.other_holders -= 1,
        }
        host.let_go(vec![self.block], Box::new(|| drop(self.handle)));
    }
}

impl Client<'_> {
    pub(super) fn drop_any(&mut self) -> Option<()> {
        self.pick(|_| true).map(|piece| piece.drop_in(self.host))
    }

    pub(super) fn freeze(&mut self) -> Option<()> {
        let piece = self.pick(Piece::is_own)?;
        self.shelve([piece.into_frozen()]);
        Some(())
    }

    pub(super) fn share(&mut self) -> Option<()> {
        let piece = self.pick(|piece| !piece.is_own())?;
        self.shelve(piece.share().into_iter().chain([piece]));
        Some(())
    }

    pub(super) fn thaw(&mut self) -> Option<()> {
        let Piece { handle, block, facts } = self.pick(|piece| !piece.is_own())?;
        let (Handle::Frozen(frozen), known) = (handle, facts.lock().unwrap()) else { return None };
        assert_eq!(frozen.holders(), known.other_holders + 1);
        let handle = match frozen.thaw() {
            Ok(buffer) => {
                assert_eq!(known.other_holders, 0, "a buffer was thawed under other holders");
                Handle::Own(buffer)
            }
            Err(refused) => {
                assert!(known.other_holders > 0 && matches!(refused.cause, Error::Busy(_)));
                Handle::Frozen(refused.value)
            }
        };
        drop(known);
        let thawed = matches!(handle, Handle::Own(_)).then_some(());
        self.shelve([Piece { handle, block, facts }]);
        thawed
    }

    pub(super) fn split(&mut self) -> Option<()> {
        let piece = self.pick(Piece::can_split)?;
        let len = piece.span().len;
        let parts = match self.random.bool() {
            true => piece.split(self.random.usize(len.div_ceil(4)..=len)),
            false => piece.split_at(self.random.usize(1..len)).into(),
        };
        self.shelve(parts);
        Some(())
    }

    /// Joins a part with some or all of its neighbours, after trying them in the wrong order.
    pub(super) fn join(&mut self) -> Option<()> {
        let mut run = vec![self.pick(|piece| piece.is_own() && piece.span() != piece.block.span)?];
        let most = if self.random.bool() { 2 } else { usize::MAX };
        while run.len() < most
            && let Some(next) = self.pick(|it| {
                it.is_own() && (it.is_followed_by(&run[0]) || run[run.len() - 1].is_followed_by(it))
            })
        {
            run.push(next);
            run.sort_by_key(|piece| piece.span().address);
        }
        let (block, start) = (run[0].block.clone(), run[0].span().address);
        let (mut parts, mut all, mut len) = (Vec::new(), Facts::default(), 0);
        for (part, _, facts) in run.into_iter().map(Piece::into_own) {
            all.contents.append(len, &facts.contents);
            all.may_have_forgotten_guard |= facts.may_have_forgotten_guard;
            let is_new = |work: &Work| !all.works.iter().any(|known| known.is(work));
            let new: Vec<_> =
                facts.works.into_iter().filter(|it| !it.only_reads || is_new(it)).collect();
            all.works.retain(|known| !new.iter().any(|work| work.is(known)));
            all.works.extend(new);
            len += part.len();
            parts.push(part);
        }
        if parts.len() > 1 {
            parts.reverse();
            parts = Buffer::join(parts).unwrap_err().value;
            parts.reverse();
            let event = if len == block.span.len { "joins of all" } else { "joins of some" };
            self.host.model().count(event);
        }
        let joined = Buffer::join(parts).unwrap();
        assert_eq!((joined.address(), joined.len()), (start, len));
        self.shelve([Piece::own(joined, block, all)]);
        Some(())
    }
}
