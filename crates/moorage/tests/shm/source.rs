//! Shared chunks.

use moorage::backend::shm::Shm;
use moorage::memory::Chunk;
use rustix::param::page_size;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::ranks::in_processes;
use crate::{assert_says, holdings};

#[test]
fn chunks_are_aligned_zeroed_and_leave_nothing() {
    in_processes(&[1], |_| {
        for (size, alignment) in [(1, 1), (page_size() + 1, 64), (1 << 20, 4 << 20)] {
            let chunk = Chunk::new(Shm::source(), size, alignment).unwrap();
            let span = chunk.span();
            assert_eq!(
                (span.len, span.address.0 % alignment),
                (size.next_multiple_of(page_size()), 0)
            );
            // SAFETY: the chunk is ours alone.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(span.address.as_ptr::<u8>(), span.len) };
            assert!(bytes.iter().all(|&byte| byte == 0));
            bytes.fill(1);
            assert_eq!(holdings(), (1, 1));
        }
        assert_eq!(holdings(), (0, 0));
    });
}

#[test]
fn a_source_promises_no_more_than_can_be_backed() {
    let source = Shm::source();
    let most = source.capacity().unwrap() / 3 * 2;
    let first = Chunk::new(source.clone(), most, 1).unwrap();
    assert!(Chunk::new(source.clone(), most, 1).unwrap_err().is_exhaustion());
    first.release().unwrap();
    Chunk::new(source, most, 1).unwrap();
}

#[test]
fn limits_of_the_process_are_named() {
    in_processes(&[1], |_| {
        let limit = |most| Rlimit { current: Some(most), maximum: Some(most) };
        setrlimit(Resource::Fsize, limit(1 << 26)).unwrap();
        assert_says(Chunk::new(Shm::source(), 1 << 27, 1), "ulimit -f");
        let source = Shm::source();
        setrlimit(Resource::Nofile, limit(3)).unwrap();
        assert_says(Chunk::new(source, 1, 1), "ulimit -n");
    });
}

#[test]
fn bad_arguments_are_refused() {
    let source = Shm::source();
    assert_says(source.allocate(0, 1), "cannot be empty");
    assert_says(source.allocate(1, 3), "not a power of two");
    assert_says(source.allocate(usize::MAX, 1), "overflow");
    assert!(source.allocate(1, 1 << 62).unwrap_err().is_exhaustion());
}
