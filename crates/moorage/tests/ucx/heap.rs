//! Atomics, signals and the program's own ranges, on a heap over UCX.

use std::sync::Arc;
use std::thread;

use moorage::backend::shm::LocalGroup;
use moorage::backend::ucx::Ucx;
use moorage::memory::Span;
use moorage::symmetric::SymmetricHeap;
use moorage::{Batch, ByteSize, Pool};

use crate::harness::*;
use crate::word_checks::{ROOM, check_all};

fn rank(group: LocalGroup) {
    let ucx = Ucx::open().unwrap();
    let builder = SymmetricHeap::on_network(Arc::new(group), Arc::new(ucx.clone()));
    let mut heap = builder.size(ByteSize::mib(2)).timeout(LONG).build().unwrap();
    let mut own = vec![0_u64; 1 + ROOM / 8];
    let span = Span::host(&raw mut bytemuck::cast_slice_mut(&mut own)[3..]);
    // SAFETY: the vector is not touched before the heap is destroyed.
    let range = unsafe { heap.make_symmetric(span) }.unwrap().view(5..).unwrap();
    let pool = Pool::builder(ucx.source()).build().unwrap();
    for room in [heap.malloc(ROOM).unwrap(), range] {
        check_all(&mut heap, room);
        let (mut buffer, next) = (pool.alloc(ROOM).unwrap(), (heap.rank() + 1) % heap.ranks());
        heap.put(room, &[heap.rank() as u8; ROOM], heap.rank()).unwrap();
        heap.barrier().unwrap();
        heap.start_get_batch(room, Batch::new().write([&mut buffer]), next).unwrap();
        heap.barrier().unwrap();
        heap.start_put_batch(room, Batch::new().read([&buffer]), heap.rank()).unwrap();
        heap.flush().unwrap();
        assert_eq!(heap.to_vec(room, heap.rank()).unwrap(), [next as u8; ROOM]);
    }
    heap.destroy().unwrap();
}

fn on_two_ranks() {
    let groups = LocalGroup::threads(2).unwrap();
    thread::scope(|scope| groups.into_iter().for_each(|it| drop(scope.spawn(|| rank(it)))));
}

#[test]
#[ignore = "needs UCX"]
fn every_operation_of_a_heap_works_over_shared_memory() {
    isolated(SHM, on_two_ranks);
}

#[test]
#[ignore = "needs UCX"]
fn every_operation_of_a_heap_works_over_tcp() {
    isolated(TCP, on_two_ranks);
}
