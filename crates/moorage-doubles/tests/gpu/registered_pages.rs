//! Pages with a domain: a card that takes dma-bufs, and the GPU's own pinning of host pages.

use std::fs::File;
use std::sync::{Arc, Mutex};

use moorage::backend::host::Host;
use moorage::memory::{Inspector, Span};
use moorage::pool::{Contents, Growth, PoolBuilder};
use moorage::region::{Domain, Registration};
use moorage::{Access, Buffer, Kind, MemoryType, Pool, Result};
use moorage_doubles::Double::{Cuda, Hip6, Hip7};

use crate::child::{on, on_all};
use crate::pools::pool;
use crate::quirks::{QUIRKS, by_pages};
use crate::rig::{Rig, ok};
use crate::sleep::{assert_filled, filled, suspend_into, suspendable};
use crate::{MIB, assert_says};

const SYNC_MEMOPS: u32 = 0x80;

/// Holds a dma-buf for as long as each key lives, as a card's driver does.
#[derive(Debug)]
struct Card {
    inspector: Arc<dyn Inspector>,
    allows_overlap: bool,
}

#[derive(Debug)]
struct Key {
    span: Span,
    dma_buf: Mutex<Option<File>>,
}

// SAFETY: it touches no bytes, and no peer can.
unsafe impl Domain for Card {
    fn name(&self) -> &str {
        "card"
    }

    fn supports(&self, memory: MemoryType) -> bool {
        memory.is_gpu()
    }

    fn allows_overlap(&self) -> bool {
        self.allows_overlap
    }

    unsafe fn register(&self, span: Span, _: Access) -> Result<Box<dyn Registration>> {
        let file = self.inspector.dma_buf(span)?.into();
        Ok(Box::new(Key { span, dma_buf: Mutex::new(Some(file)) }))
    }
}

impl Registration for Key {
    fn key(&self) -> &[u8] {
        &[]
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> Result<()> {
        self.dma_buf.lock().unwrap().take();
        Ok(())
    }
}

pub(crate) fn with_card(rig: &Rig, allows_overlap: bool) -> PoolBuilder {
    suspendable(rig).require(Arc::new(Card { inspector: rig.gpu.inspector(), allows_overlap }))
}

pub(crate) fn key_span(buffer: &Buffer) -> Span {
    buffer.handle::<Key>().unwrap().span
}

#[track_caller]
fn assert_within_one_dma_buf(buffer: &Buffer) {
    let key = buffer.handle::<Key>().unwrap();
    let len = key.dma_buf.lock().unwrap().as_ref().unwrap().metadata().unwrap().len() as usize;
    let offset = buffer.address().0.checked_sub(key.span.address.0).unwrap();
    assert!(len == key.span.len && offset + buffer.len() <= len);
}

#[test]
fn a_dma_buf_covers_many_handles_and_keeps_none_from_a_trim() {
    on(&[Cuda], &[], |rig| {
        for allows_overlap in [true, false] {
            let pool = with_card(rig, allows_overlap).build().unwrap();
            let mut buffers = filled(rig, &pool, &[100, 9 * MIB, 70 * MIB, 3 * MIB, 21 * MIB]);
            buffers.iter_mut().for_each(|buffer| buffer.wait().unwrap());
            while let Some(last) = buffers.pop() {
                assert_within_one_dma_buf(&last);
                drop(last);
                pool.trim().unwrap();
                assert_eq!(rig.used(&rig.gpu), pool.reserved());
                assert_filled(rig, &buffers);
            }
            assert_eq!(rig.used(&rig.gpu), 0);
        }
    });
}

#[test]
fn no_dma_buf_keeps_memory_during_a_sleep() {
    on(&[Cuda], &[], |rig| {
        let store = pool(&rig.gpu, Kind::Pinned);
        for allows_overlap in [true, false] {
            let pool = with_card(rig, allows_overlap).build().unwrap();
            let buffers = filled(rig, &pool, &[100, 9 * MIB, 21 * MIB]);
            let before = buffers[1].handle::<Key>().unwrap();
            suspend_into(rig, &pool, &store).unwrap();
            assert!(rig.used(&rig.gpu) == 0 && before.dma_buf.lock().unwrap().is_none());
            pool.resume().unwrap();
            buffers.iter().for_each(assert_within_one_dma_buf);
            assert_filled(rig, &buffers);
        }
    });
}

#[test]
fn only_pages_with_a_domain_make_the_contexts_copies_synchronous() {
    on(&[Cuda], &[], |rig| {
        let is_synchronous = || {
            let mut flags = 0u32;
            rig.with(&rig.gpu, || ok!(rig, cuCtxGetFlags(&raw mut flags)));
            flags & SYNC_MEMOPS != 0
        };
        by_pages(rig).unwrap().alloc(MIB).unwrap();
        assert!(!is_synchronous());
        let pool = with_card(rig, true).build().unwrap();
        assert!(is_synchronous());
        pool.alloc(MIB).unwrap();
        assert_eq!(rig.calls(c"cuCtxSetFlags"), 1);
    });
}

fn assert_only_segments_take_a_card(rig: &Rig, reason: &str) {
    assert_says(with_card(rig, true).build(), &format!("{reason}; use `Growth::Segments`"));
    let card = Arc::new(Card { inspector: rig.gpu.inspector(), allows_overlap: true });
    let pool = Pool::builder(rig.gpu.source(Kind::Device).unwrap()).require(card).build().unwrap();
    assert_within_one_dma_buf(&pool.alloc(3 * MIB).unwrap());
}

#[test]
fn hip_says_why_its_pages_take_no_domain() {
    on(&[Hip6, Hip7], &[], |rig| {
        assert_only_segments_take_a_card(rig, "one page there, and a buffer may lie in several");
    });
}

#[test]
fn a_device_whose_trial_failed_says_so() {
    on(&[Cuda], &[(QUIRKS, "broken-rdma")], |rig| {
        assert_only_segments_take_a_card(rig, "a page that network cards may reach failed");
    });
}

#[test]
fn a_device_whose_cards_reach_no_pages_says_so() {
    on(&[Cuda], &[(QUIRKS, "no-mapped-rdma")], |rig| {
        assert_only_segments_take_a_card(rig, "reach only its plain allocations");
    });
}

#[test]
fn a_device_that_no_card_reaches_leaves_the_answer_to_the_domain() {
    on(&[Cuda], &[(QUIRKS, "no-rdma")], |rig| {
        assert_says(with_card(rig, true).build().unwrap().alloc(MIB), "no dma-buf support");
    });
}

#[test]
fn host_pages_are_pinned_except_while_they_sleep() {
    on_all(|rig| {
        let device = pool(&rig.gpu, Kind::Device);
        let builder = Pool::builder(Host::source(Kind::Host).unwrap()).growth(Growth::Pages);
        let pool = builder.require(rig.gpu.domain()).suspendable().build().unwrap();
        let (inspector, stream) = (rig.gpu.inspector(), rig.gpu.stream().unwrap());
        let mut buffers = [100, 3 * MIB, 5 * MIB].map(|len| pool.alloc(len).unwrap());
        let is_pinned = |buffer: &Buffer| {
            let found = inspector.inspect(buffer.address()).unwrap();
            let end = buffer.address().offset(buffer.len());
            found.is_some_and(|it| end <= it.span.address.offset(it.span.len))
        };
        assert!(buffers.iter().all(is_pinned));
        // SAFETY: there is no slice of the buffers.
        unsafe { pool.suspend_unchecked(Contents::Discard) }.unwrap();
        assert!(!buffers.iter().any(is_pinned));
        pool.resume().unwrap();
        assert!(buffers.iter().all(is_pinned));

        buffers[2].copy_from(&filled(rig, &device, &[5 * MIB])[0], &stream).unwrap();
        assert!(buffers[2].as_slice().unwrap() == vec![1; 5 * MIB]);
    });
}
