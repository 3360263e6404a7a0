//! The registration cache, when new pages come to an address that it knows.

use moorage::backend::uring::FixedBuffer;
use moorage::memory::Span;
use moorage::region::{Domains, RegistrationCache};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::fixed_read::fixed_read;
use crate::pages::Pages;
use crate::process::{alone, give_up_root};
use crate::{PAGE, ring_with};

const ROUNDS: u8 = 20;

/// Who tells the cache that pages have gone.
#[derive(Clone, Copy, PartialEq)]
enum Notice {
    Nobody,
    Caller,
    Watcher,
}

#[derive(Clone, Copy, Debug)]
enum Change {
    UnmapAndMap,
    MapOver,
    MapOverOnePage,
}

impl Change {
    const ALL: [Self; 3] = [Self::UnmapAndMap, Self::MapOver, Self::MapOverOnePage];

    /// What it replaces, which includes the second page.
    fn span(self, pages: &Pages) -> Span {
        match self {
            Self::UnmapAndMap | Self::MapOver => pages.0,
            Self::MapOverOnePage => pages.0.part(PAGE, PAGE).unwrap(),
        }
    }

    /// Call it only when [`alone`], or another thread could take the address while it is unmapped.
    fn apply(self, pages: &Pages) {
        let Span { address, len, .. } = self.span(pages);
        let (start, rights) = (address.as_ptr(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: this replaces our own mapping, to which no reference points.
        unsafe {
            let placement = if let Self::UnmapAndMap = self {
                mm::munmap(start, len).unwrap();
                MapFlags::FIXED_NOREPLACE
            } else {
                MapFlags::FIXED
            };
            mm::mmap_anonymous(start, len, rights, MapFlags::PRIVATE | placement).unwrap();
        }
    }
}

/// In each round, has the kernel read the round's number into the second of three pages, and then
/// replaces that page. Returns what the program saw after each read, and the cache's misses.
fn read_and_replace(notice: Notice, change: Change) -> (Vec<u8>, u64) {
    // Too few slots for the rounds, unless stale registrations are ended.
    let (mut ring, domain) = ring_with(2);
    let builder = RegistrationCache::builder(Domains::new().require(domain));
    let cache = if notice == Notice::Watcher { builder.watch() } else { builder }.build().unwrap();
    let pages = Pages::new(3 * PAGE);
    let seen = Vec::from_iter((1..=ROUNDS).map(|round| {
        // The second look-up should hit.
        for span in [pages.0, pages.0.part(PAGE, 1).unwrap()] {
            // SAFETY: the pages stay mapped while `cached` lives, and no reference points into
            // them. Without a notice the read goes to old pages, which the kernel keeps pinned.
            unsafe {
                let cached = cache.get(span).unwrap();
                let slot = cached.region().handle::<FixedBuffer>().unwrap().index();
                fixed_read(&mut ring, slot, pages.0.address.offset(PAGE), &[round]).unwrap();
            }
        }
        let seen = pages.read(PAGE, 1)[0];
        if notice == Notice::Caller {
            cache.invalidate(change.span(&pages));
        }
        change.apply(&pages);
        seen
    }));
    assert_eq!(cache.stats().evictions, 0, "{change:?}");
    (seen, cache.stats().misses)
}

fn assert_every_read_is_seen(notice: Notice) {
    for change in Change::ALL {
        let expected = (Vec::from_iter(1..=ROUNDS), ROUNDS.into());
        assert_eq!(read_and_replace(notice, change), expected, "{change:?}");
    }
}

/// The control: the other tests would notice a stale entry.
#[test]
#[ignore = "needs io_uring"]
fn without_a_notice_reads_go_to_the_old_pages() {
    alone(|| {
        let mut only_the_first = vec![0; ROUNDS.into()];
        only_the_first[0] = 1;
        for change in Change::ALL {
            let (seen, misses) = read_and_replace(Notice::Nobody, change);
            assert_eq!((&seen, misses), (&only_the_first, 1), "{change:?}");
        }
    });
}

#[test]
#[ignore = "needs io_uring"]
fn after_invalidation_reads_go_to_the_new_pages() {
    alone(|| assert_every_read_is_seen(Notice::Caller));
}

#[test]
#[ignore = "needs io_uring and userfaultfd"]
fn under_the_watcher_reads_go_to_the_new_pages() {
    alone(|| {
        give_up_root();
        assert_every_read_is_seen(Notice::Watcher);
    });
}
