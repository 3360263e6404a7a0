//! Atomics and waits, with one function for each type of word so that the compiler checks signs.

use std::mem::MaybeUninit;

use moorage::symmetric::{Comparison, Symmetric, Word};

use super::moorage_heap;
use crate::arguments::{give, offer, required, timeout};
use crate::status::{Outcome, guard, invalid, moorage_status};

/// Writes the word. Its old value is not given.
pub const MOORAGE_ATOMIC_SET: u32 = 0;
/// Adds to the word, wrapping.
pub const MOORAGE_ATOMIC_ADD: u32 = 1;
/// Reads the word, and ignores the value.
pub const MOORAGE_ATOMIC_FETCH: u32 = 2;
/// Replaces the word.
pub const MOORAGE_ATOMIC_SWAP: u32 = 3;
/// word &= value.
pub const MOORAGE_ATOMIC_AND: u32 = 4;
/// word |= value.
pub const MOORAGE_ATOMIC_OR: u32 = 5;
/// word ^= value.
pub const MOORAGE_ATOMIC_XOR: u32 = 6;

/// word == value. The six are numbered as Open MPI's SHMEM_CMP constants are.
pub const MOORAGE_CMP_EQ: u32 = 0;
/// word != value.
pub const MOORAGE_CMP_NE: u32 = 1;
/// word > value.
pub const MOORAGE_CMP_GT: u32 = 2;
/// word <= value.
pub const MOORAGE_CMP_LE: u32 = 3;
/// word < value.
pub const MOORAGE_CMP_LT: u32 = 4;
/// word >= value.
pub const MOORAGE_CMP_GE: u32 = 5;

fn comparison_of(number: u32) -> Outcome<Comparison> {
    Ok(match number {
        MOORAGE_CMP_EQ => Comparison::Eq,
        MOORAGE_CMP_NE => Comparison::Ne,
        MOORAGE_CMP_GT => Comparison::Gt,
        MOORAGE_CMP_LE => Comparison::Le,
        MOORAGE_CMP_LT => Comparison::Lt,
        MOORAGE_CMP_GE => Comparison::Ge,
        _ => return Err(invalid(format!("{number} is no MOORAGE_CMP"))),
    })
}

impl moorage_heap {
    #[inline]
    pub(super) fn word<T: Word>(&self, address: *const T) -> Outcome<Symmetric<T>> {
        Ok(self.rest(address.cast())?.view(..size_of::<T>())?.cast()?)
    }
}

#[inline]
fn atomic<T: Word>(
    heap: Option<&moorage_heap>,
    word: *mut T,
    operation: u32,
    value: T,
    rank: usize,
    old: Option<&mut MaybeUninit<T>>,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        let (heap, word) = (&it.heap, it.word(word)?);
        let held = match operation {
            MOORAGE_ATOMIC_SET if old.is_some() => {
                return Err(invalid(
                    "MOORAGE_ATOMIC_SET gives no old value; use MOORAGE_ATOMIC_SWAP",
                ));
            }
            MOORAGE_ATOMIC_SET => return Ok(heap.atomic_set(word, value, rank)?),
            MOORAGE_ATOMIC_ADD => heap.atomic_add(word, value, rank),
            MOORAGE_ATOMIC_FETCH => heap.atomic_fetch(word, rank),
            MOORAGE_ATOMIC_SWAP => heap.atomic_swap(word, value, rank),
            MOORAGE_ATOMIC_AND => heap.atomic_and(word, value, rank),
            MOORAGE_ATOMIC_OR => heap.atomic_or(word, value, rank),
            MOORAGE_ATOMIC_XOR => heap.atomic_xor(word, value, rank),
            _ => return Err(invalid(format!("{operation} is no MOORAGE_ATOMIC"))),
        };
        offer(old, held?);
        Ok(())
    })
}

#[inline]
fn compare_swap<T: Word>(
    heap: Option<&moorage_heap>,
    word: *mut T,
    [expected, value]: [T; 2],
    rank: usize,
    old: Option<&mut MaybeUninit<T>>,
) -> moorage_status {
    give(old, || {
        let it = required(heap, "heap")?;
        Ok(it.heap.atomic_compare_swap(it.word(word)?, expected, value, rank)?)
    })
}

fn wait_until<T: Word>(
    heap: Option<&moorage_heap>,
    word: *const T,
    comparison: u32,
    value: T,
    timeout_ms: i64,
    seen: Option<&mut MaybeUninit<T>>,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        let (word, comparison) = (it.word(word)?, comparison_of(comparison)?);
        offer(seen, it.heap.wait_until_compares(word, comparison, value, timeout(timeout_ms))?);
        Ok(())
    })
}

fn test<T: Word>(
    heap: Option<&moorage_heap>,
    word: *const T,
    comparison: u32,
    value: T,
    holds: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(holds, || {
        let it = required(heap, "heap")?;
        Ok(it.heap.test(it.word(word)?, comparison_of(comparison)?, value)?)
    })
}

/// Does a MOORAGE_ATOMIC to `rank`'s copy of a word, and gives what it held. `old` may be null. It
/// blocks until that has happened. On a heap in device memory, only FETCH and SET are supported.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_atomic_i32(
    heap: Option<&moorage_heap>,
    word: *mut i32,
    operation: u32,
    value: i32,
    rank: usize,
    old: Option<&mut MaybeUninit<i32>>,
) -> moorage_status {
    atomic(heap, word, operation, value, rank, old)
}

/// As moorage_heap_atomic_i32, for a uint32_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_atomic_u32(
    heap: Option<&moorage_heap>,
    word: *mut u32,
    operation: u32,
    value: u32,
    rank: usize,
    old: Option<&mut MaybeUninit<u32>>,
) -> moorage_status {
    atomic(heap, word, operation, value, rank, old)
}

/// As moorage_heap_atomic_i32, for an int64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_atomic_i64(
    heap: Option<&moorage_heap>,
    word: *mut i64,
    operation: u32,
    value: i64,
    rank: usize,
    old: Option<&mut MaybeUninit<i64>>,
) -> moorage_status {
    atomic(heap, word, operation, value, rank, old)
}

/// As moorage_heap_atomic_i32, for a uint64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_atomic_u64(
    heap: Option<&moorage_heap>,
    word: *mut u64,
    operation: u32,
    value: u64,
    rank: usize,
    old: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    atomic(heap, word, operation, value, rank, old)
}

/// Replaces `rank`'s copy of a word if it holds `expected`, atomically, and gives what it held.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_compare_swap_i32(
    heap: Option<&moorage_heap>,
    word: *mut i32,
    expected: i32,
    value: i32,
    rank: usize,
    old: Option<&mut MaybeUninit<i32>>,
) -> moorage_status {
    compare_swap(heap, word, [expected, value], rank, old)
}

/// As moorage_heap_compare_swap_i32, for a uint32_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_compare_swap_u32(
    heap: Option<&moorage_heap>,
    word: *mut u32,
    expected: u32,
    value: u32,
    rank: usize,
    old: Option<&mut MaybeUninit<u32>>,
) -> moorage_status {
    compare_swap(heap, word, [expected, value], rank, old)
}

/// As moorage_heap_compare_swap_i32, for an int64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_compare_swap_i64(
    heap: Option<&moorage_heap>,
    word: *mut i64,
    expected: i64,
    value: i64,
    rank: usize,
    old: Option<&mut MaybeUninit<i64>>,
) -> moorage_status {
    compare_swap(heap, word, [expected, value], rank, old)
}

/// As moorage_heap_compare_swap_i32, for a uint64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_compare_swap_u64(
    heap: Option<&moorage_heap>,
    word: *mut u64,
    expected: u64,
    value: u64,
    rank: usize,
    old: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    compare_swap(heap, word, [expected, value], rank, old)
}

/// shmem_wait_until: waits until this rank's copy of a word compares with `value` as a MOORAGE_CMP
/// says, and gives it. `seen` may be null. A negative timeout is for ever, and running out of time
/// does not poison the heap.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_wait_until_i32(
    heap: Option<&moorage_heap>,
    word: *const i32,
    comparison: u32,
    value: i32,
    timeout_ms: i64,
    seen: Option<&mut MaybeUninit<i32>>,
) -> moorage_status {
    wait_until(heap, word, comparison, value, timeout_ms, seen)
}

/// As moorage_heap_wait_until_i32, for a uint32_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_wait_until_u32(
    heap: Option<&moorage_heap>,
    word: *const u32,
    comparison: u32,
    value: u32,
    timeout_ms: i64,
    seen: Option<&mut MaybeUninit<u32>>,
) -> moorage_status {
    wait_until(heap, word, comparison, value, timeout_ms, seen)
}

/// As moorage_heap_wait_until_i32, for an int64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_wait_until_i64(
    heap: Option<&moorage_heap>,
    word: *const i64,
    comparison: u32,
    value: i64,
    timeout_ms: i64,
    seen: Option<&mut MaybeUninit<i64>>,
) -> moorage_status {
    wait_until(heap, word, comparison, value, timeout_ms, seen)
}

/// As moorage_heap_wait_until_i32, for a uint64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_wait_until_u64(
    heap: Option<&moorage_heap>,
    word: *const u64,
    comparison: u32,
    value: u64,
    timeout_ms: i64,
    seen: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    wait_until(heap, word, comparison, value, timeout_ms, seen)
}

/// shmem_test: whether this rank's copy of a word compares so. It serves peers, and does not block.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_test_i32(
    heap: Option<&moorage_heap>,
    word: *const i32,
    comparison: u32,
    value: i32,
    holds: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    test(heap, word, comparison, value, holds)
}

/// As moorage_heap_test_i32, for a uint32_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_test_u32(
    heap: Option<&moorage_heap>,
    word: *const u32,
    comparison: u32,
    value: u32,
    holds: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    test(heap, word, comparison, value, holds)
}

/// As moorage_heap_test_i32, for an int64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_test_i64(
    heap: Option<&moorage_heap>,
    word: *const i64,
    comparison: u32,
    value: i64,
    holds: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    test(heap, word, comparison, value, holds)
}

/// As moorage_heap_test_i32, for a uint64_t.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_test_u64(
    heap: Option<&moorage_heap>,
    word: *const u64,
    comparison: u32,
    value: u64,
    holds: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    test(heap, word, comparison, value, holds)
}

/// moorage_heap_atomic_u64 with MOORAGE_ATOMIC_ADD.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_fetch_add(
    heap: Option<&moorage_heap>,
    word: *mut u64,
    value: u64,
    rank: usize,
    old: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    atomic(heap, word, MOORAGE_ATOMIC_ADD, value, rank, old)
}

/// The same as moorage_heap_compare_swap_u64.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_compare_swap(
    heap: Option<&moorage_heap>,
    word: *mut u64,
    expected: u64,
    value: u64,
    rank: usize,
    old: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    compare_swap(heap, word, [expected, value], rank, old)
}

/// Waits until this rank's copy of a word is from `least` to `most`, and gives it. A negative
/// timeout is for ever. `value` may be null. It compares as unsigned, so -1 is at least 5: for a
/// signed word, use moorage_heap_wait_until_i64.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_wait_until(
    heap: Option<&moorage_heap>,
    word: *const u64,
    least: u64,
    most: u64,
    timeout_ms: i64,
    value: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        let within = |value| (least..=most).contains(&value);
        offer(value, it.heap.wait_until(it.word(word)?, timeout(timeout_ms), within)?);
        Ok(())
    })
}
