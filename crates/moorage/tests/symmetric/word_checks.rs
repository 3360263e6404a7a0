//! What atomics, waits and signals must do on any carrier, in the heap or in a program's own range.

use std::fmt::Debug;
use std::time::Duration;

use moorage::Error;
use moorage::symmetric::{Comparison, Signal, Symmetric, SymmetricHeap, Word};

/// The bytes that each check needs, which are aligned to 8.
pub(crate) const ROOM: usize = 64;
const LONG: Duration = Duration::from_secs(60);

/// The low bits of `value`.
fn word<T: Word>(value: i64) -> T {
    match size_of::<T>() {
        4 => bytemuck::cast(value as i32),
        _ => bytemuck::cast(value),
    }
}

/// Zeroes every rank's room, and gives it as words with the next rank.
fn start<T: Word>(heap: &mut SymmetricHeap, room: Symmetric) -> (Symmetric<T>, usize) {
    heap.barrier().unwrap();
    heap.put(room, &[0; ROOM], heap.rank()).unwrap();
    heap.barrier().unwrap();
    (room.view(..ROOM).unwrap().cast().unwrap(), (heap.rank() + 1) % heap.ranks())
}

pub(crate) fn check_atomics<T: Word + Debug>(heap: &mut SymmetricHeap, room: Symmetric) {
    let (words, next) = start::<T>(heap, room);
    let (w, top) = (word::<T>, 1 << (8 * size_of::<T>() - 1));
    for (at, rank) in [(1, next), (3, heap.rank())] {
        let it = words.view(at..).unwrap();
        heap.atomic_set(it, w(-1), rank).unwrap();
        assert_eq!(heap.atomic_add(it, w(13), rank), Ok(w(-1)));
        assert_eq!(heap.atomic_or(it, w(top | 5), rank), Ok(w(12)));
        assert_eq!(heap.atomic_and(it, w(!1), rank), Ok(w(top | 13)));
        assert_eq!(heap.atomic_xor(it, w(top | 6), rank), Ok(w(top | 12)));
        assert_eq!(heap.atomic_swap(it, w(-7), rank), Ok(w(10)));
        assert_eq!(heap.atomic_compare_swap(it, w(7), w(1), rank), Ok(w(-7)));
        assert_eq!(heap.atomic_compare_swap(it, w(-7), w(-2), rank), Ok(w(-7)));
        assert_eq!(heap.atomic_fetch(it, rank), Ok(w(-2)));
    }
    // All ranks at once, on rank 0 and with it.
    for _ in 0..101 {
        heap.atomic_add(words.view(5..).unwrap(), w(-1), 0).unwrap();
        heap.atomic_xor(words.view(6..).unwrap(), w(1 << heap.rank()), 0).unwrap();
    }
    heap.barrier().unwrap();
    let ranks = heap.ranks() as i64;
    let expected = [0, -2, 0, -2, 0, -101 * ranks, (1 << ranks) - 1, 0].map(w);
    assert_eq!(heap.to_vec(words, 0).unwrap()[..8], expected);
}

pub(crate) fn check_waits<T: Word + Debug>(heap: &mut SymmetricHeap, room: Symmetric) {
    use Comparison::*;
    let (it, next) = start::<T>(heap, room);
    let [zero, minus_one, five] = [0, -1, 5].map(word::<T>);
    heap.atomic_set(it, minus_one, next).unwrap();
    assert_eq!(heap.wait_until_compares(it, Ne, zero, Duration::MAX), Ok(minus_one));
    let low = minus_one < five;
    let cases = [(Eq, false, true), (Ne, true, false), (Gt, !low, false), (Ge, !low, true)];
    for (comparison, with_five, with_itself) in
        cases.into_iter().chain([(Lt, low, false), (Le, low, true)])
    {
        assert_eq!(heap.test(it, comparison, five), Ok(with_five));
        assert_eq!(heap.test(it, comparison, minus_one), Ok(with_itself));
        let waited = heap.wait_until_compares(it, comparison, five, Duration::ZERO);
        assert_eq!(matches!(waited, Err(Error::Timeout { .. })), !with_five);
    }
}

/// Nothing is flushed: the signal or the fence alone must deliver the data first.
pub(crate) fn check_order(heap: &mut SymmetricHeap, room: Symmetric, can_add: bool) {
    let (words, next) = start::<u64>(heap, room);
    let (flag, data) = (words, words.view(1..).unwrap());
    for round in 1..=12 {
        let elements = [round; 7];
        match round % 3 {
            0 => {
                heap.put(data, &elements, next).unwrap();
                heap.fence().unwrap();
                heap.atomic_set(flag, round, next)
            }
            1 if can_add => heap.put_with_signal(data, &elements, flag, Signal::Add(1), next),
            _ => heap.put_with_signal(data, &elements, flag, Signal::Set(round), next),
        }
        .unwrap();
        heap.wait_until_compares(flag, Comparison::Eq, round, LONG).unwrap();
        assert_eq!(heap.to_vec(data, heap.rank()).unwrap(), elements);
        heap.barrier().unwrap();
    }
}

pub(crate) fn check_all(heap: &mut SymmetricHeap, room: Symmetric) {
    for check in
        [check_atomics::<i32>, check_atomics::<u32>, check_atomics::<i64>, check_atomics::<u64>]
    {
        check(heap, room);
    }
    for check in [check_waits::<i32>, check_waits::<u32>, check_waits::<i64>, check_waits::<u64>] {
        check(heap, room);
    }
    check_order(heap, room, true);
}
