//! Which keys a pool has, for an owner that must tell its peers.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use moorage::pool::{Extent, KeyWatch};

use super::memory::moorage_span;
use crate::arguments::{create, give, handle, required};
use crate::buffer_handle::BufferRef;
use crate::descriptor::moorage_descriptor;
use crate::domain::access_of;
use crate::pool::moorage_pool;
use crate::status::{destroy, moorage_status};

/// Tells which of a pool's keys came and went. It does not keep the pool alive.
#[derive(Debug)]
pub struct moorage_key_watch {
    watch: KeyWatch,
    /// Changes that have not been handed out, each with whether its extent was removed.
    unread: VecDeque<(Extent, bool)>,
}

/// A run of a pool's memory that has one key in each domain: a segment, or some of its pages. It is a
/// copy, which keeps nothing registered.
#[derive(Debug)]
pub struct moorage_extent(Extent);

/// What a peer would need for MOORAGE_ACCESS rights, without lending or waiting. The keys last as
/// moorage_buffer_handle's do. Keep the buffer until the peer has finished.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_describe(
    buffer: BufferRef,
    access: u32,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || {
        Ok(moorage_descriptor(buffer.required("buffer")?.describe(access_of(access)?)?))
    })
}

/// Whether a descriptor that this pool made still has keys that work. A sleep ends all keys, and a trim
/// may end those that are not on loan.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_is_current(
    pool: Option<&moorage_pool>,
    descriptor: Option<&moorage_descriptor>,
    is_current: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(is_current, || {
        Ok(required(pool, "pool")?.pool.is_current(&required(descriptor, "descriptor")?.0))
    })
}

/// Makes a watch, whose first changes are all the keys that the pool then has.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_watch_keys(
    pool: Option<&moorage_pool>,
    watch: Option<&mut MaybeUninit<*mut moorage_key_watch>>,
) -> moorage_status {
    create(watch, || {
        let watch = required(pool, "pool")?.pool.watch_keys();
        Ok(moorage_key_watch { watch, unread: VecDeque::new() })
    })
}

/// The next extent that came or went, or null if nothing else has changed. If it was `removed`, peers
/// should drop what they unpacked under its generation. An extent's removal comes before the one that
/// replaces it. It calls no driver.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_key_watch_next(
    watch: Option<&mut moorage_key_watch>,
    extent: Option<&mut MaybeUninit<*mut moorage_extent>>,
    removed: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(extent, || {
        let (moorage_key_watch { watch, unread }, removed) =
            (required(watch, "watch")?, required(removed, "removed")?);
        if unread.is_empty() {
            let changes = watch.changes();
            unread.extend(changes.removed.into_iter().map(|extent| (extent, true)));
            unread.extend(changes.added.into_iter().map(|extent| (extent, false)));
        }
        let (next, was_removed) = unread.pop_front().unzip();
        removed.write(was_removed.unwrap_or(false));
        Ok(next.map_or(std::ptr::null_mut(), |extent| handle(moorage_extent(extent))))
    })
}

/// Ends a watch.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_key_watch_destroy(watch: Option<Box<moorage_key_watch>>) {
    destroy(watch);
}

/// The generation of every descriptor with its keys. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_extent_generation(extent: Option<&moorage_extent>) -> u64 {
    extent.map_or(0, |extent| extent.0.generation())
}

/// The bytes that its keys open.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_extent_span(
    extent: Option<&moorage_extent>,
    span: Option<&mut MaybeUninit<moorage_span>>,
) -> moorage_status {
    give(span, || Ok(required(extent, "extent")?.0.span().into()))
}

/// A descriptor of all of it, from which a peer can unpack the keys ahead of a loan.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_extent_describe(
    extent: Option<&moorage_extent>,
    access: u32,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || {
        Ok(moorage_descriptor(required(extent, "extent")?.0.describe(access_of(access)?)?))
    })
}

/// Ends an extent's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_extent_destroy(extent: Option<Box<moorage_extent>>) {
    destroy(extent);
}
