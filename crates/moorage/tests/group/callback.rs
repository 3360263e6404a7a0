//! A group over the user's own all-gather.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use moorage::Error;
use moorage::symmetric::{CallbackGroup, Group};

use crate::contract;
use crate::ranks::{LONG, in_processes};
use crate::support::{SHORT, assert_invalid};

#[test]
fn it_keeps_the_contract() {
    in_processes(&[3], |inner| {
        let group = wrap(inner.rank(), 3, move |mine, all, patience| {
            assert!(!mine.is_empty());
            inner.all_gather(mine, all, patience)
        });
        contract::check(&group.unwrap());
    });
}

#[test]
fn the_first_failure_stands() {
    let group = wrap(0, 2, |_, _, patience| {
        Err(Error::Timeout { what: "the store", after: patience.timeout })
    });
    let (group, first) = (group.unwrap(), Err(Error::Timeout { what: "the store", after: SHORT }));
    assert_eq!(group.barrier(SHORT.into()), first);
    assert_eq!(group.barrier(LONG.into()), first);
}

#[test]
fn a_callback_that_panicked_is_not_called_again() {
    let group = wrap(0, 1, |_, _, _| panic!("the callback's own fault")).unwrap();
    catch_unwind(AssertUnwindSafe(|| group.barrier(LONG.into()))).unwrap_err();
    assert!(matches!(group.barrier(LONG.into()), Err(Error::Busy(_))));
}

#[test]
fn mistakes_are_explained() {
    let idle = |rank| wrap(rank, 2, |_, _, _| Ok(()));
    assert_invalid(idle(2), "2 is not below");
    assert_invalid(idle(1).unwrap().all_gather(&[1], &mut [0; 3], LONG.into()), "3 bytes");
    assert_invalid(idle(1).unwrap().all_gather(&[1], &mut [0; 2], LONG.into()), "in their place");
    let files =
        idle(0).unwrap().exchange_files(std::io::stderr().as_fd(), &mut |_, _| {}, LONG.into());
    assert!(matches!(files, Err(Error::Unsupported(_))));
}

fn wrap(
    rank: usize,
    size: usize,
    all_gather: impl FnMut(&[u8], &mut [u8], moorage::symmetric::Patience<'_>) -> moorage::Result<()>
    + Send
    + 'static,
) -> moorage::Result<CallbackGroup> {
    // SAFETY: no heap is built on these groups.
    unsafe { CallbackGroup::new(rank, size, all_gather) }
}
