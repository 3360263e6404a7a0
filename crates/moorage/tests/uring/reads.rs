//! What fixed reads do through our registrations.

use std::collections::HashSet;
use std::os::unix::fs::FileExt;
use std::{fs, io, thread};

use io_uring::IoUring;
use moorage::backend::host::Host;
use moorage::backend::uring::{FixedBuffer, Uring};
use moorage::memory::Chunk;
use moorage::region::{Domains, Region};
use moorage::{Address, Error, Kind};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::fixed_read::fixed_read;
use crate::pages::Pages;
use crate::process::{alone, fork};
use crate::{PAGE, index, register, ring_with};

fn read(ring: &mut IoUring, index: u16, to: Address, contents: &[u8]) -> io::Result<()> {
    // SAFETY: these tests make no references to the memory that they register.
    unsafe { fixed_read(ring, index, to, contents) }
}

fn is_refused(result: io::Result<()>) -> bool {
    result.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

#[test]
#[ignore = "needs io_uring"]
fn a_read_lands_anywhere_inside_its_own_buffer_only() {
    let (mut ring, domain) = ring_with(4);
    let pages = Pages::new(4 * PAGE);
    let spans = [pages.0.part(100, 2 * PAGE).unwrap(), pages.0.part(3 * PAGE, PAGE).unwrap()];
    let [first, second] = spans.map(|span| register(&domain, span).unwrap());
    assert!(first.key().is_empty());

    let across_pages = pages.0.address.offset(PAGE - 2);
    read(&mut ring, index(&*first), across_pages, b"first").unwrap();
    read(&mut ring, index(&*second), spans[1].address, b"second").unwrap();
    assert!(is_refused(read(&mut ring, index(&*second), across_pages, b"wrong")));
    assert!(is_refused(read(&mut ring, index(&*first), pages.0.address.offset(99), b"early")));
    assert_eq!(pages.read(PAGE - 2, 5), b"first");
    assert_eq!(pages.read(3 * PAGE, 6), b"second");
}

#[test]
#[ignore = "needs io_uring"]
fn a_read_after_deregistration_is_refused() {
    let (mut ring, domain) = ring_with(2);
    let pages = Pages::new(PAGE);
    pages.write(0, b"kept");
    let registration = register(&domain, pages.0).unwrap();
    let stale = index(&*registration);
    registration.deregister().unwrap();

    let _next = register(&domain, pages.0).unwrap();
    assert!(is_refused(read(&mut ring, stale, pages.0.address, b"late")));
    assert_eq!(pages.read(0, 4), b"kept");
}

#[test]
#[ignore = "needs io_uring"]
fn a_stale_registration_reads_into_the_old_pages() {
    // Alone, or another thread could take the address while it is unmapped.
    alone(|| {
        let (mut ring, domain) = ring_with(2);
        let pages = Pages::new(PAGE);
        let (start, rights) = (pages.0.address.as_ptr(), ProtFlags::READ | ProtFlags::WRITE);
        // The old pages belong to a file, through which they stay visible.
        let old = fs::File::from(memfd_create("old", MemfdFlags::CLOEXEC).unwrap());
        old.set_len(PAGE as u64).unwrap();
        // SAFETY: this replaces our own mapping, to which no reference points.
        unsafe { mm::mmap(start, PAGE, rights, MapFlags::SHARED | MapFlags::FIXED, &old, 0) }
            .unwrap();
        let stale = register(&domain, pages.0).unwrap();

        // SAFETY: as above.
        unsafe {
            mm::munmap(start, PAGE).unwrap();
            let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
            mm::mmap_anonymous(start, PAGE, rights, flags).unwrap();
        }
        read(&mut ring, index(&*stale), pages.0.address, b"lost").unwrap();
        let mut landed = [0; 4];
        old.read_exact_at(&mut landed, 0).unwrap();
        assert_eq!((&landed, pages.read(0, 4)), (b"lost", vec![0; 4]));

        let fresh = register(&domain, pages.0).unwrap();
        read(&mut ring, index(&*fresh), pages.0.address, b"seen").unwrap();
        assert_eq!(pages.read(0, 4), b"seen");
    });
}

#[test]
#[ignore = "needs io_uring"]
fn a_region_at_a_recycled_address_reads_into_the_new_pages() {
    // Alone, or another thread could take the address while it is unmapped.
    alone(|| {
        let (mut ring, domain) = ring_with(2);
        let (source, domains) = (Host::source(Kind::Host).unwrap(), Domains::new().require(domain));
        let mut addresses = HashSet::new();
        for round in 1..=8 {
            let chunk = Chunk::new(source.clone(), 16 * PAGE, 1).unwrap();
            let region = Region::new(chunk, &domains).unwrap();
            let (at, slot) =
                (region.span().address, region.handle::<FixedBuffer>().unwrap().index());
            read(&mut ring, slot, at, &[round]).unwrap();
            // SAFETY: the region keeps the byte mapped, and the read is over.
            assert_eq!(unsafe { at.as_ptr::<u8>().read_volatile() }, round);
            drop(region);
            assert!(is_refused(read(&mut ring, slot, at, b"late")));
            addresses.insert(at);
        }
        assert!(addresses.len() < 8, "no address came back, so nothing could have gone stale");
    });
}

#[test]
#[ignore = "needs io_uring"]
fn the_last_slot_of_the_largest_table_works() {
    let (mut ring, domain) = ring_with(Uring::MAX_SLOTS);
    let pages = Pages::new(PAGE);
    for _ in 1..Uring::MAX_SLOTS {
        register(&domain, pages.0).unwrap().deregister().unwrap();
    }
    let last = register(&domain, pages.0).unwrap();
    assert_eq!(index(&*last), 16383);
    read(&mut ring, 16383, pages.0.address, b"last").unwrap();
    assert_eq!(pages.read(0, 4), b"last");
}

#[test]
#[ignore = "needs io_uring"]
fn threads_get_distinct_slots() {
    let (mut ring, domain) = ring_with(64);
    let work = || {
        Vec::from_iter((0..16).map(|_| {
            let pages = Pages::new(PAGE);
            register(&domain, pages.0).unwrap().deregister().unwrap();
            (index(&*register(&domain, pages.0).unwrap()), pages)
        }))
    };
    let buffers: Vec<_> = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(work)).into_iter().flat_map(|t| t.join().unwrap()).collect()
    });
    assert_eq!(buffers.iter().map(|(index, _)| index).collect::<HashSet<_>>().len(), 64);

    // Dropping the handles, and now the domain, leaves the spans registered.
    drop(domain);
    for (index, pages) in buffers {
        read(&mut ring, index, pages.0.address, &index.to_le_bytes()).unwrap();
        assert_eq!(pages.read(0, 2), index.to_le_bytes());
    }
}

#[test]
#[ignore = "needs io_uring"]
fn a_forked_child_leaves_the_parents_table_alone() {
    alone(|| {
        let (mut ring, domain) = ring_with(2);
        let pages = Pages::new(PAGE);
        let registration = register(&domain, pages.0).unwrap();
        let (_domain, registration) = fork(
            (domain, registration),
            |(domain, registration)| {
                assert_eq!(register(&domain, pages.0).unwrap_err(), Error::Forked);
                assert_eq!(registration.deregister(), Err(Error::Forked));
            },
            // Were the page shared with the child, this would move the parent off it.
            |_| pages.write(0, b"old"),
        );
        read(&mut ring, index(&*registration), pages.0.address, b"new").unwrap();
        assert_eq!(pages.read(0, 3), b"new");
    });
}

#[test]
#[ignore = "needs io_uring"]
fn a_revoked_slot_is_free_and_spares_one_that_overlaps_it() {
    let ((mut ring, domain), pages) = (ring_with(2), Pages::new(3 * PAGE));
    assert!(domain.allows_overlap());
    let part = |offset| pages.0.part(offset, 2 * PAGE).unwrap();
    let [front, back] = [0, PAGE].map(|offset| register(&domain, part(offset)).unwrap());
    // SAFETY: `Pages` gives out no references.
    let mut read = |slot, bytes| unsafe { fixed_read(&mut ring, slot, part(PAGE).address, bytes) };
    front.revoke().unwrap();
    read(index(&*back), b"live").unwrap();
    assert_eq!(read(index(&*front), b"dead").unwrap_err().raw_os_error(), Some(libc::EFAULT));
    assert_eq!(pages.read(PAGE, 4), b"live");

    // The slot's next owner is safe from the old object.
    let next = register(&domain, part(0)).unwrap();
    assert_eq!(index(&*next), index(&*front));
    front.revoke().unwrap();
    drop(front);
    read(index(&*next), b"next").unwrap();
    assert_eq!(pages.read(PAGE, 4), b"next");
}
