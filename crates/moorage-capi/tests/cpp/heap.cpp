// Groups, heaps and typed allocations on two ranks. Runs on: sim ucx

#include <moorage.hpp>
#include <numeric>
#include <thread>

#include "heap_ranks.h"

using namespace std::chrono_literals;
using moorage::comparison;

template <class T> constexpr bool only_moves = std::is_nothrow_move_constructible_v<T> &&
                                               std::is_nothrow_move_assignable_v<T> &&
                                               !std::is_copy_constructible_v<T>;
static_assert(only_moves<moorage::group> && only_moves<moorage::heap> && only_moves<moorage::symmetric<int>>);

template <class T, class = void> constexpr bool can_add = false;
template <class T>
constexpr bool can_add<T, decltype(void(moorage::heap().atomic_add(std::declval<T *>(), 1, 0)))> = true;
static_assert(can_add<long long> && !can_add<double>);

static void allocations_end_with_their_scope(moorage::heap &heap) {
    {
        struct alignas(256) wide { char bytes[256]; };
        auto aligned = heap.malloc<wide>(1);
        auto many = heap.alloc_many<int>({4, 0, 8});
        auto numbers = heap.calloc<int>(4);
        EXPECT(reinterpret_cast<uintptr_t>(aligned.data()) % 256 == 0);
        EXPECT(many[1].empty() && many[2].size() == 8 && heap.allocated() == 256 + 16 + 32 + 16);
        std::iota(numbers.begin(), numbers.end(), static_cast<int>(rank));
        numbers.resize(1000);
        EXPECT(throws<std::bad_alloc>([&] { numbers.resize(1 << 20); }, "every rank"));
        EXPECT(throws<std::exception>([&] { numbers.resize(SIZE_MAX / 2); }));
        EXPECT(throws<moorage::error>([&] { numbers.resize(1 + rank); }, "rank 1"));
        EXPECT(numbers.size() == 1000);
        EXPECT(heap.get_value(&numbers[3], next_rank) == static_cast<int>(3 + next_rank));
        many[0] = std::move(numbers);
        EXPECT(numbers.empty() && many[0][0] == static_cast<int>(rank));
        many[2].free();
        EXPECT(heap.allocated() == 256 + 4000);
        EXPECT(throws<moorage::error>([&] { heap.destroy(); }, "still has allocations"));
        EXPECT(throws<moorage::error>([&] { numbers.resize(1); }, "no heap"));
    }
    EXPECT(heap.allocated() == 0);
    heap.grow(1);
    EXPECT(heap.capacity() == 4 << 20);
}

template <class T> static void words_keep_their_sign(moorage::heap &heap) {
    auto word = heap.calloc<T>(1);
    T *const it = word.data();
    heap.atomic_set(it, 12, rank);
    EXPECT(heap.atomic_or(it, 3, rank) == 12 && heap.atomic_and(it, 6, rank) == 15);
    EXPECT(heap.atomic_xor(it, 7, rank) == 6 && heap.atomic_swap(it, 9, rank) == 1);
    EXPECT(heap.atomic_compare_swap(it, 9, 0, rank) == 9 && heap.atomic_fetch(it, rank) == 0);
    heap.barrier();
    heap.atomic_add(it, static_cast<T>(-1), next_rank);
    EXPECT(heap.wait_until(it, comparison::ne, 0) == static_cast<T>(-1));
    EXPECT(heap.test(it, comparison::lt, 5) == std::is_signed_v<T>);
    EXPECT(throws<moorage::error>([&] { heap.wait_until(it, comparison::eq, 0, 1ms); }, "a word"));
}

static void data_arrives_before_its_signal(moorage::heap &heap) {
    static double global[3];
    heap.make_symmetric(global, 3);
    auto signal = heap.calloc<uint64_t>(1);
    auto copy = heap.calloc<double>(3);
    const double values[] = {0.5, 1.5};
    heap.atomic_set(&global[2], -2.5, next_rank);
    heap.fence();
    heap.put_with_signal(global, values, 2, signal.data(), 1, moorage::signal_op::add, next_rank);
    heap.wait_until(signal.data(), comparison::ge, 1, 100s);
    EXPECT(global[1] == 1.5 && heap.atomic_swap(&global[2], 3.5, rank) == -2.5);
    heap.barrier();
    heap.start_get(copy.data(), global, 3, next_rank);
    heap.flush();
    heap.barrier();
    heap.start_put(global, &copy[2], 1, next_rank);
    heap.put_value(&global[1], 4, next_rank);
    heap.barrier();
    EXPECT(copy[0] == 0.5 && global[0] == 3.5 && global[1] == 4);

    const moorage_kernel_view view = heap.kernel_view();
    EXPECT(moorage_kernel_view_ptr(&view, &copy[1], next_rank) == heap.ptr(&copy[1], next_rank));
    EXPECT(heap.ptr(&copy[1], rank) == &copy[1]);
    if (is_over_ucx()) EXPECT(heap.descriptor(copy.data(), 3, next_rank).to_bytes().size() > 24);
}

static void buffers_and_fences_go_with_the_heap(moorage::heap &heap) {
    const moorage::device host("host");
    const moorage::pool pool(moorage::source(host, MOORAGE_KIND_HOST));
    auto buffer = pool.alloc(4);
    auto block = heap.calloc<char>(4);
    std::memcpy(block.data(), "abc", 4);
    heap.barrier();
    moorage_buffer *const raw = buffer.get();
    heap.start_get({sizeof(moorage_batch), nullptr, 0, &raw, 1}, block.data(), next_rank);
    heap.flush();
    EXPECT(strcmp(static_cast<char *>(moorage_buffer_address(raw)), "abc") == 0);
    heap.barrier();
    block[0] = 0;
    heap.barrier();
    heap.start_put(block.data(), {sizeof(moorage_batch), &raw, 1, nullptr, 0}, next_rank);
    heap.barrier();
    EXPECT(block[0] == 'a');

    moorage_ticket *ticket;
    moorage_fence *fence;
    OK(moorage_ticket_create(&ticket, &fence));
    heap.hold_until(block.data(), fence);
    moorage_fence_destroy(fence);
    bool is_done = false;
    std::thread worker([&] {
        heap.progress();
        is_done = true;
        OK(moorage_ticket_complete(ticket));
    });
    block.free();
    EXPECT(is_done);
    worker.join();
}

int main() {
    start_ranks(2);
    {
        const auto first = moorage::group::from_env(moorage::timeout::forever());
        const auto group = moorage::group::from_group(first, 100s);
        EXPECT(group.rank() == rank && group.size() == 2);
        EXPECT(throws<moorage::error>([] { moorage::group::from_mpi(0, 1s); }, "MPI"));
        EXPECT(throws<moorage::error>([] { moorage::group::from_mpi_world(1s); }, "MPI"));
        moorage::heap heap(group, small_heap());
        EXPECT(heap.rank() == rank && heap.ranks() == 2);
        allocations_end_with_their_scope(heap);
        words_keep_their_sign<int>(heap);
        words_keep_their_sign<unsigned>(heap);
        words_keep_their_sign<long long>(heap);
        words_keep_their_sign<std::size_t>(heap);
        data_arrives_before_its_signal(heap);
        buffers_and_fences_go_with_the_heap(heap);
        heap.destroy();
        EXPECT(!heap && throws<moorage::error>([&] { heap.barrier(); }, "null"));

        // An allocation keeps its heap.
        auto survivor = moorage::heap(first, small_heap()).calloc<int>(1);
        survivor.resize(2);
        EXPECT(survivor[0] == 0);
        group.close(1s);
    }
    end_ranks();
}
