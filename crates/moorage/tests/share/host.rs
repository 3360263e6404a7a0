//! Host memory of each sort, mapped by a second process.

use std::fs;
use std::sync::Arc;

use moorage::backend::host::{self, Host, HostSourceBuilder, HugePages};
use moorage::backend::shm::Shm;
use moorage::memory::{Chunk, Export, Source};
use moorage::pool::Growth;
use moorage::{Access, Kind, Pool};

use crate::support::*;

/// Each process sees the other's writes while both have the bytes mapped, so nothing was copied.
fn shares_both_ways(source: impl Fn() -> Arc<dyn Source>, growth: Growth, len: usize) {
    let peer = Peer::start(|link| {
        let mut import = open_on(&link.receive(), &source()).unwrap();
        assert_eq!((import.len(), import.access()), (len, ALL));
        assert_eq!(import.span().memory, source().memory_type());
        assert!(contents(&import) == pattern(len));
        import.write(len - 4, b"last").unwrap();
        link.meet("the importer wrote");
        link.meet("the owner wrote");
        assert_eq!(&contents(&import)[..5], b"first");
    });
    let pool = shareable(source(), growth);
    let _neighbour = pool.alloc(300).unwrap();
    let (loan, ticket) = lend(&pool, len, ALL);
    let start = loan.span().address;
    peer.link.send(loan.descriptor());
    peer.link.meet("the importer wrote");
    // SAFETY: the bytes are in the loan, and the importer is waiting.
    unsafe {
        assert_eq!(&start.offset(len - 4).as_ptr::<[u8; 4]>().read_volatile(), b"last");
        start.as_ptr::<[u8; 5]>().write_volatile(*b"first");
    }
    peer.link.meet("the owner wrote");
    peer.finish();
    complete(ticket);
    let buffer = loan.wait().unwrap();
    assert!(buffer.as_slice().unwrap()[5..len - 4] == pattern(len)[5..len - 4]);
}

#[test]
fn pages_of_several_commits_are_shared() {
    // The neighbour's page is committed before the rest.
    shares_both_ways(host, Growth::Pages, 5 * MIB + 1);
}

#[test]
fn segments_are_shared() {
    shares_both_ways(host, Growth::Segments, 70_001);
}

#[test]
fn exact_chunks_are_shared() {
    shares_both_ways(host, Growth::PassThrough, 70_001);
}

#[test]
fn pinned_memory_is_shared() {
    shares_both_ways(|| Host::source(Kind::Pinned).unwrap(), Growth::PassThrough, 20_000);
}

#[test]
fn the_chunks_of_shm_are_shared() {
    shares_both_ways(Shm::source, Growth::Segments, 70_001);
}

#[test]
fn pageable_and_pinned_sources_import_each_other() {
    let pinned = Host::source(Kind::Pinned).unwrap();
    for (owner, importer) in [(host(), Arc::clone(&pinned)), (pinned, host())] {
        let (loan, ticket) = lend(&shareable(owner, Growth::PassThrough), 5000, ALL);
        let import = open_on(loan.descriptor(), &importer).unwrap();
        assert_eq!(import.span().memory, importer.memory_type());
        assert_eq!(contents(&import), pattern(5000));
        complete(ticket);
    }
}

#[test]
fn a_read_only_loan_is_mapped_read_only() {
    let peer = Peer::start(|link| {
        let mut import = open(&link.receive()).unwrap();
        assert_eq!(contents(&import), pattern(5000));
        assert_fails(import.write(0, b"no"), "needs remote write, and the loan is for remote read");
        let [mapping] = &shared_mappings()[..] else { panic!("{:?}", shared_mappings()) };
        assert!(mapping.contains(" r--s "), "{mapping}");
    });
    let (loan, ticket) = lend(&host_pool(), 5000, Access::REMOTE_READ);
    peer.link.send(loan.descriptor());
    peer.finish();
    complete(ticket);
}

#[test]
fn a_trim_frees_the_blocks_of_the_file() {
    alone(|| {
        for growth in [Growth::Pages, Growth::Segments] {
            let pool = shareable(host(), growth);
            let (kept, ticket) = lend(&pool, 5000, ALL);
            let import = open(kept.descriptor()).unwrap();
            pool.alloc(64 * MIB).unwrap().as_mut_slice().unwrap().fill(1);
            assert!(shared_bytes() >= 64 * MIB);
            pool.trim().unwrap();
            assert!(shared_bytes() <= 2 * MIB, "{}", shared_bytes());
            assert_eq!(contents(&import), pattern(5000));
            complete(ticket);
        }
    });
}

#[test]
fn a_prefaulting_source_still_backs_its_pages() {
    alone(|| {
        let pool = shareable(HostSourceBuilder::new().prefault().build().unwrap(), Growth::Pages);
        let _untouched = pool.alloc(8 * MIB).unwrap();
        assert_eq!(shared_bytes(), pool.stats().reserved);
    });
}

#[test]
fn an_importer_cannot_change_the_size_of_the_file() {
    let source = host().shareable().unwrap();
    let chunk = Chunk::new(Arc::clone(&source), MIB, 1).unwrap();
    // SAFETY: the span is a live allocation.
    let parts = unsafe { source.export(chunk.span()) }.unwrap();
    let Export::File(file) = &parts[0].object else { panic!("{parts:?}") };
    for len in [0, 2 * MIB as u64] {
        assert_eq!(rustix::fs::ftruncate(file, len), Err(rustix::io::Errno::PERM));
    }
}

#[test]
fn private_memory_is_not_exported() {
    let chunk = Chunk::new(host(), 4096, 1).unwrap();
    // SAFETY: the span is a live allocation.
    assert_fails(unsafe { host().export(chunk.span()) }, "cannot be shared");
}

#[test]
fn transparent_huge_pages_need_the_setting_for_shared_memory() {
    let source = HostSourceBuilder::new().huge_pages(HugePages::Transparent).build();
    // SAFETY: nothing is lent.
    let pool = source.and_then(|source| unsafe { Pool::builder(source).shareable() }.build());
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    if host::limits().transparent_page_sizes.is_empty() {
        assert_fails(pool, "they are off in");
    } else if setting.is_ok_and(|modes| modes.contains("[never]") || modes.contains("[deny]")) {
        assert_fails(pool, "shmem_enabled");
    } else {
        pool.unwrap();
    }
}

#[test]
fn a_core_dump_leaves_out_the_range_that_it_would_have_to_back() {
    alone(|| {
        let _buffer = host_pool().alloc(100).unwrap();
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, range) = maps.split_once("memfd:moorage").unwrap();
        let flags = range.lines().find(|line| line.starts_with("VmFlags:")).unwrap();
        assert!(flags.contains(" dd"), "{flags}");
    });
}
