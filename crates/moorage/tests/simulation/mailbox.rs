//! Buffers on their way from one thread to another, which know them by their addresses alone.

use std::sync::{Arc, Mutex};

use moorage::memory::Span;
use moorage::pool::{ByAddress, Warm};

use crate::actor::{Actor, Held};
use crate::model::{Block, Work};
use crate::world::World;

#[derive(Default)]
pub(crate) struct Mailbox {
    buffers: ByAddress,
    letters: Mutex<Vec<Letter>>,
}

/// All of a [`Held`] but its buffer.
struct Letter {
    span: Span,
    works: Vec<Work>,
    block: Arc<Block>,
}

impl Mailbox {
    fn take(&self, random: &mut fastrand::Rng) -> Option<Held> {
        let Letter { span, works, block } = self.letters.lock().unwrap().pop()?;
        if random.bool() {
            let inner = span.address.offset(random.usize(..span.len));
            assert_eq!(self.buffers.with_buffer_around(inner, |it| it.span()), Some(span));
        }
        let buffer = Warm::get().remove(&self.buffers, span.address);
        let buffer = buffer.or_else(|| self.buffers.remove(span.address)).unwrap();
        assert!(buffer.span() == span && self.buffers.remove(span.address).is_none());
        Some(Held { buffer, works, block })
    }

    pub(crate) fn empty(&self, world: &World) {
        let mut random = fastrand::Rng::with_seed(0);
        std::iter::from_fn(|| self.take(&mut random)).for_each(|held| held.drop_in(world));
    }
}

impl Actor<'_> {
    pub(crate) fn send(&mut self) -> Option<()> {
        let (Held { buffer, works, block }, mailbox) = (self.pick()?, &self.world.mailbox);
        let span = buffer.span();
        let left = match self.random.bool() {
            true => Warm::get().insert(&mailbox.buffers, buffer),
            false => Some(buffer),
        };
        left.into_iter().for_each(|buffer| mailbox.buffers.insert(buffer));
        mailbox.letters.lock().unwrap().push(Letter { span, works, block });
        Some(())
    }

    pub(crate) fn receive(&mut self) -> Option<()> {
        let held = self.world.mailbox.take(&mut self.random)?;
        self.held.push(held);
        Some(())
    }
}
