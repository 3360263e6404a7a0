//! Choosing the size of a huge page.

use std::fs;
use std::path::Path;
use std::process::Command;

use moorage::backend::host::{Host, HostSourceBuilder, HugePages, limits};
use moorage::memory::Chunk;
use moorage::share::Import;
use moorage::{Access, ByteSize, Kind, Pool};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::kernel::has_flag;
use crate::process::alone;

const MIB: usize = 1 << 20;

fn pages(kind: HugePages, size: usize) -> HostSourceBuilder {
    HostSourceBuilder::new().huge_pages(kind).huge_page_size(ByteSize(size))
}

#[track_caller]
fn assert_refused(settings: HostSourceBuilder, words: &str) {
    let error = settings.build().unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

/// Shows this thread an empty folder in place of one of the kernel's, and returns what fills it.
fn replace(folder: &'static str) -> impl Fn(&str, &str) {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    for arguments in [&["--make-rprivate", "/"][..], &["-t", "tmpfs", "tmpfs", folder]] {
        assert!(Command::new("mount").args(arguments).status().unwrap().success());
    }
    move |file, text| {
        let path = Path::new(folder).join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

#[test]
fn a_size_that_the_kernel_lacks_is_refused() {
    assert_refused(HostSourceBuilder::new().huge_page_size(ByteSize(2 * MIB)), "`huge_pages`");
    for size in [0, 12345, usize::MAX] {
        assert_refused(pages(HugePages::Reserved, size), "the kernel's sizes are");
        assert_refused(pages(HugePages::Transparent, size), "the sizes that are on are");
    }
}

#[test]
#[ignore = "needs root, and reserved pages of 2 MiB but none of 1 GiB"]
fn reserved_pages_have_the_chosen_size() {
    alone(|| {
        assert_eq!(limits().huge_page_sizes, [2 * MIB, 1024 * MIB]);
        let chunk = Chunk::new(pages(HugePages::Reserved, 2 * MIB).build().unwrap(), 1, 1).unwrap();
        assert!(chunk.span().len == 2 * MIB && has_flag(chunk.span().address, "ht"));
        let setting = "hugepages-1048576kB/nr_hugepages";
        assert_refused(pages(HugePages::Reserved, 1024 * MIB), setting);

        // With one on offer, the kernel must be asked for that size, and not for 512 usual ones.
        assert!(limits().free_huge_pages >= 512);
        replace("/sys/kernel/mm/hugepages")("hugepages-1048576kB/free_hugepages", "1");
        let source = pages(HugePages::Reserved, 1024 * MIB).build().unwrap();
        let error = Chunk::new(source, 1, 1).unwrap_err();
        assert!(error.is_exhaustion() && error.to_string().contains(setting), "{error}");
    });
}

#[test]
#[ignore = "needs root"]
fn a_kernel_with_64_kib_pages_can_give_transparent_pages_of_2_mib() {
    alone(|| {
        let set = replace("/sys/kernel/mm/transparent_hugepage");
        let usual = || HostSourceBuilder::new().huge_pages(HugePages::Transparent).build().unwrap();
        set("enabled", "always [madvise] never");
        set("hpage_pmd_size", "536870912");
        assert_eq!(usual().page_size(), Some(512 * MIB));

        set("hugepages-524288kB/enabled", "always [inherit] madvise never");
        set("hugepages-2048kB/enabled", "always inherit madvise [never]");
        assert_refused(pages(HugePages::Transparent, 2 * MIB), "hugepages-2048kB/enabled");

        set("hugepages-2048kB/enabled", "always inherit [madvise] never");
        assert_eq!(limits().transparent_page_sizes, [2 * MIB, 512 * MIB]);
        let smaller = pages(HugePages::Transparent, 2 * MIB).build().unwrap();
        assert_eq!((usual().page_size(), smaller.page_size()), (Some(512 * MIB), None));
        let pool = Pool::builder(smaller).limit(ByteSize(256 * MIB)).build().unwrap();
        let buffer = pool.alloc(4 * MIB).unwrap();
        assert!(buffer.address().0.is_multiple_of(2 * MIB) && has_flag(buffer.address(), "hg"));

        set("enabled", "always madvise [never]");
        let range = usual().reserve(8 * MIB, 2 * MIB).unwrap();
        assert!(usual().page_size() == Some(2 * MIB) && has_flag(range.address(), "hg"));
    });
}

fn shareable(settings: HostSourceBuilder) -> moorage::Result<Pool> {
    // SAFETY: the tests touch only what is on loan.
    unsafe { Pool::builder(settings.build()?).shareable() }.build()
}

#[test]
#[ignore = "needs reserved pages of 2 MiB"]
fn reserved_pages_are_shared_and_given_back() {
    alone(|| {
        let free = limits().free_huge_pages;
        let pool = shareable(pages(HugePages::Reserved, 2 * MIB)).unwrap();
        let (loan, ticket) = pool.alloc(5 * MIB).unwrap().lend(Access::REMOTE_WRITE).unwrap();
        let part = loan.descriptor().part(4 * MIB - 1, 2).unwrap();
        // SAFETY: the descriptor is a pool's, and nothing else uses the bytes.
        let mut import =
            unsafe { Import::open(&part, &Host::source(Kind::Host).unwrap()) }.unwrap();
        import.write(0, b"ab").unwrap();
        assert!(has_flag(loan.span().address, "ht") && has_flag(import.span().address, "ht"));
        drop(import);
        // SAFETY: no transport has the descriptor.
        unsafe { ticket.complete() };
        assert_eq!(&loan.wait().unwrap().as_slice().unwrap()[4 * MIB - 1..][..2], b"ab");
        let refusal = pool.alloc((free + 1) * 2 * MIB).unwrap_err().to_string();
        assert!(refusal.contains("reserved huge pages are free"), "{refusal}");
        drop(pool);
        assert_eq!(limits().free_huge_pages, free);
    });
}

#[test]
#[ignore = "needs root"]
fn shared_transparent_pages_follow_the_setting_of_their_size() {
    alone(|| {
        let set = replace("/sys/kernel/mm/transparent_hugepage");
        let pool = || shareable(HostSourceBuilder::new().huge_pages(HugePages::Transparent));
        let refusal = || pool().unwrap_err().to_string();
        set("enabled", "always [madvise] never");
        set("hpage_pmd_size", "2097152");
        set("shmem_enabled", "always advise [never]");
        assert!(refusal().ends_with("transparent_hugepage/shmem_enabled"), "{}", refusal());
        set("shmem_enabled", "always [advise] never");
        let buffer = pool().unwrap().alloc(4 * MIB).unwrap();
        assert!(has_flag(buffer.address(), "hg") && has_flag(buffer.address(), "sh"));

        set("hugepages-2048kB/enabled", "always [inherit] madvise never");
        set("hugepages-2048kB/shmem_enabled", "always inherit advise [never]");
        assert!(refusal().ends_with("hugepages-2048kB/shmem_enabled"), "{}", refusal());
    });
}
