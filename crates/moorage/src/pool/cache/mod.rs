//! The thread caches of one pool. The pool owns them, so any thread can reach them all.

mod class;
mod local;

use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

pub(super) use self::class::{UNCACHED, class_of, size_of_class};
pub(super) use self::local::{Cache, Cacheable};
use crate::sync::biased::{Barriers, BiasedLock, Kernel};
use crate::sync::lock;
use crate::sync::thread_index::{self, OwnIndex, THREADS};

/// Aligned so that two threads' caches never share a line.
#[repr(align(128))]
struct Padded<T>(BiasedLock<Cache<T>>);

#[repr(C)]
pub(super) struct Caches<T> {
    /// No other pool ever has it, as one may have this address.
    id: u64,
    /// By thread index. Each is null, or a box that lives as long as this does.
    slots: [AtomicPtr<Padded<T>>; THREADS],
    /// The indices that have a cache. Held to visit, and to add one.
    filled: Mutex<Vec<usize>>,
    /// How many the last visit had to pass over.
    unreachable: AtomicUsize,
}

/// The calling thread's cache. It stays on that thread.
pub(super) struct OwnCache<'a, T>(&'a BiasedLock<Cache<T>>, std::marker::PhantomData<*const ()>);

impl<T: Cacheable> OwnCache<'_, T> {
    /// Runs `work`, or gives `input` back if another thread is visiting. Never waits.
    ///
    /// # Safety
    ///
    /// `work` does not unwind, and does not enter or visit a cache of this pool.
    #[inline(always)]
    pub(super) unsafe fn enter<I, R>(
        self,
        input: I,
        work: impl FnOnce(&mut Cache<T>, I) -> R,
    ) -> Result<R, I> {
        // SAFETY: no other running thread has this index, and the caller promises the rest.
        unsafe { self.0.enter(input, work) }
    }

    /// As [`enter`](Self::enter), but it also gives `input` back where entering would take a barrier.
    ///
    /// # Safety
    ///
    /// As for `enter`.
    #[inline(always)]
    pub(super) unsafe fn enter_if_biased<I, R>(
        self,
        input: I,
        work: impl FnOnce(&mut Cache<T>, I) -> R,
    ) -> Result<R, I> {
        // SAFETY: as above.
        unsafe { self.0.enter_if_biased(input, work) }
    }
}

impl<T: Cacheable + Send> Caches<T> {
    pub(super) fn new() -> Self {
        // Registering with the kernel is slow, so it must not happen in a drop.
        Kernel::has_heavy();
        let slots = [const { AtomicPtr::new(std::ptr::null_mut()) }; THREADS];
        static IDS: AtomicU64 = AtomicU64::new(1);
        let id = IDS.fetch_add(1, Ordering::Relaxed);
        Self { id, slots, filled: Mutex::default(), unreachable: AtomicUsize::new(0) }
    }

    #[inline(always)]
    fn at(&self, index: usize) -> Option<&BiasedLock<Cache<T>>> {
        // SAFETY: the pointer is null, or a box that lives as long as `self`.
        unsafe { self.slots.get(index)?.load(Ordering::Acquire).as_ref() }.map(|padded| &padded.0)
    }

    #[inline(always)]
    pub(super) fn own(&self) -> Option<OwnCache<'_, T>> {
        let cache = thread_index::find_in(self.id, |index| self.at(index).map(NonNull::from))?;
        // SAFETY: `at` gave it, now or earlier, for the index that this thread still has.
        Some(OwnCache(unsafe { cache.as_ref() }, std::marker::PhantomData))
    }

    #[inline(always)]
    pub(super) fn of(&self, thread: OwnIndex) -> Option<OwnCache<'_, T>> {
        self.at(thread.current()).map(|cache| OwnCache(cache, std::marker::PhantomData))
    }

    /// As [`own`](Self::own), but it makes the cache if that needs no waiting.
    #[inline(always)]
    pub(super) fn own_or_new(&self) -> Option<OwnCache<'_, T>> {
        self.own().or_else(|| self.make_own())
    }

    #[cold]
    fn make_own(&self) -> Option<OwnCache<'_, T>> {
        let index = thread_index::claim();
        if self.at(index).is_none()
            && let Some(slot) = self.slots.get(index)
            && let Ok(mut filled) = self.filled.try_lock()
        {
            filled.push(index);
            let cache = Box::new(Padded(BiasedLock::new(Cache::new())));
            slot.store(Box::into_raw(cache), Ordering::Release);
        }
        self.own()
    }

    /// Runs `work` on every cache that can be reached. Not for a forked child.
    ///
    /// # Safety
    ///
    /// As for [`OwnCache::enter`].
    pub(super) unsafe fn visit(&self, mut work: impl FnMut(&mut Cache<T>)) {
        let filled = lock(&self.filled);
        if let Some(own) = self.own() {
            // SAFETY: the caller's promise. The lock keeps visitors out, so this is not refused.
            let _ = unsafe { own.enter((), |cache, ()| work(cache)) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.visit_others_in(&filled, work) };
    }

    /// As [`visit`](Self::visit), but it leaves out the calling thread's cache.
    ///
    /// # Safety
    ///
    /// As for [`OwnCache::enter`].
    pub(super) unsafe fn visit_others(&self, work: impl FnMut(&mut Cache<T>)) {
        // SAFETY: the caller's promise.
        unsafe { self.visit_others_in(&lock(&self.filled), work) };
    }

    /// # Safety
    ///
    /// As for [`OwnCache::enter`].
    unsafe fn visit_others_in(
        &self,
        filled: &MutexGuard<Vec<usize>>,
        mut work: impl FnMut(&mut Cache<T>),
    ) {
        let own = thread_index::current();
        let others = filled.iter().filter(|&&index| index != own);
        let (indices, caches): (Vec<_>, Vec<_>) =
            others.filter_map(|&index| Some((index, self.at(index)?))).unzip();
        // SAFETY: the lock keeps visits apart.
        let passed_over = unsafe { BiasedLock::visit(&caches, &mut work) };
        // The cache of a thread that has ended needs no barrier: this thread can stand in for it.
        let unreachable = passed_over.into_iter().filter(|&place| {
            // SAFETY: the lock keeps visitors out, and no running thread has the cache's index.
            let enter = || unsafe { _ = caches[place].enter((), |it, ()| work(it)) };
            !thread_index::while_vacant(indices[place], enter)
        });
        self.unreachable.store(unreachable.count(), Ordering::Relaxed);
    }

    /// How many caches the last visit could not reach, because the kernel refused `membarrier` and
    /// their threads have not used the pool since.
    pub(super) fn unreachable(&self) -> usize {
        self.unreachable.load(Ordering::Relaxed)
    }
}

impl<T> Drop for Caches<T> {
    fn drop(&mut self) {
        for cache in self.slots.iter_mut().map(|slot| *slot.get_mut()).filter(|it| !it.is_null()) {
            // SAFETY: it is a box that `make_own` made.
            drop(unsafe { Box::from_raw(cache) });
        }
    }
}
