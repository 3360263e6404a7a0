// When an array is zero, and when its bytes are reused.
// Runs on: cuda hip7

#include <algorithm>
#include <moorage/array.hpp>
#include <vector>

#include "fixtures.hpp"
#include "scenes.hpp"

using moorage::any_stream;
using moorage::array;

static_assert(std::is_nothrow_move_constructible_v<array<int>>);
static_assert(std::is_nothrow_move_assignable_v<array<int>>);
static_assert(!std::is_copy_constructible_v<array<int>> && !std::is_convertible_v<size_t, array<int>>);

constexpr size_t length = 1024, bytes = length * sizeof(int);

static bool is_zero(const array<int> &seen) {
    return std::all_of(seen.get(), seen.get() + seen.size(), [](int value) { return value == 0; });
}

static void the_cpu_sees_zeros_beside_a_busy_stream(const moorage_pool *pool,
                                                    const moorage_stream *stream) {
    void *raw = moorage_stream_raw(stream);
    std::fill_n(array<int>(pool, length).get(), length, -1);
    sem_t *stall = gpu_stall(raw);
    array<int> first(pool, length, stream);
    EXPECT(is_zero(first));

    // The stream may reuse these bytes, but the CPU may not.
    first.use(stream, [&](int *elements) { gpu_memset_async(elements, 7, bytes, raw); });
    first = array<int>();
    array<int> second(pool, length, stream);
    EXPECT(is_zero(second));
    second.get()[0] = 42;
    gpu_resume(stall);
    gpu_stream_synchronize(raw);
    EXPECT(second.get()[0] == 42 && second.get()[1] == 0);
}

static void a_graph_does_not_zero_it_again(const moorage_pool *pool, const moorage_stream *stream) {
    void *raw = moorage_stream_raw(stream);
    std::fill_n(array<int>(pool, length).get(), length, -1);
    array<int> made;
    const captured_graph graph(raw, [&] {
        made = array<int>(pool, length, stream);
        EXPECT(is_zero(made));
        made.get()[0] = 42;
        made.use(stream, [&](int *elements) { gpu_memset_async(elements + 1, 0xff, 4, raw); });
    });
    graph.run();
    EXPECT(made.get()[0] == 42 && made.get()[1] == -1);
}

static void a_full_pool_waits_for_the_streams_bytes(const moorage_device *gpu,
                                                    const moorage_stream *stream) {
    const size_t limit = 2 << 20, all = limit / sizeof(int);
    moorage::pool_options options;
    options.limit = limit;
    options.set_patience(std::chrono::seconds(0));
    const moorage::pool pool(moorage::source(gpu, MOORAGE_KIND_PINNED), options);
    void *raw = moorage_stream_raw(stream);
    array<int>(pool, all, stream).use(stream, [&](int *elements) { late_write(raw, elements, 7, limit); });
    const array<int> next(pool, all, stream);
    EXPECT(gpu_stream_is_idle(raw) && is_zero(next));
    EXPECT(throws<moorage::out_of_memory>([&] { array<int>(pool, all, stream); }));
}

static void device_memory_is_zeroed_in_order(const moorage_pool *pool, const moorage_stream *stream) {
    sem_t *stall = gpu_stall(moorage_stream_raw(stream));
    const array<int> zeroed(pool, length, stream);
    gpu_resume(stall);
    std::vector<int> seen(length, -1);
    zeroed.download(seen.data(), stream);
    EXPECT(seen == std::vector<int>(length, 0));
    EXPECT(throws<moorage::error>([&] { array<int>(pool, length); }));
}

static void any_stream_may_touch_it(const moorage_pool *pool, const moorage_stream *stream) {
    void *raw = moorage_stream_raw(stream), *other = gpu_stream_create();
    array<int>(pool, length, stream).use(stream, [&](int *elements) {
        late_write(raw, elements, 7, bytes).await();
        late_write(raw, elements, 8, bytes);
    });
    array<int> first(any_stream, pool, length, stream);
    EXPECT(peek(first.get()) == 0);

    const late_write unannounced(other, first.get(), 7, bytes);
    array<int>(std::move(first));
    std::vector<array<int>> later;
    for (int round = 0; round < 4; round++) later.emplace_back(any_stream, pool, length, stream);
    unannounced.await();
    for (const array<int> &each : later) EXPECT(peek(each.get()) == 0);
    gpu_stream_destroy(other);
}

static void a_failed_wait_keeps_its_bytes(const moorage_device *gpu) {
    const moorage::pool pool = make_pool(gpu, MOORAGE_KIND_PINNED);
    array<int> doomed(any_stream, pool, length);
    const int *elements = doomed.get();
    gpu_fail("hipDeviceSynchronize", 0, 999);
    doomed = array<int>();
    EXPECT(array<int>(pool, length).get() != elements);
    FAILS(moorage_buffer_hold_for_device(nullptr), MOORAGE_INVALID, "null");
}

static void a_count_is_enough() {
    for (int gpu : {1, 0}) {
        gpu_set_device(gpu);
        const moorage_pool *pool = moorage::default_pool<MOORAGE_KIND_PINNED>();
        const array<int> zeroed(length);
        EXPECT(zeroed.size() == length && is_zero(zeroed) && stats_of(pool).live == bytes);
    }
    void *raw = gpu_stream_create();
    array<int> first(length);
    const late_write unannounced(raw, first.get(), 7, bytes);
    first = array<int>();
    const array<int> second(length), third(length);
    unannounced.await();
    EXPECT(is_zero(second) && is_zero(third) && array<int>(0).size() == 0);
    EXPECT(throws<std::bad_array_new_length>([] { array<int>(SIZE_MAX / 2); }));
    gpu_stream_destroy(raw);
}

static int destroyed;

struct alignas(1024) owner {
    ~owner() { destroyed++; }
    array<int> nested;
};

static void elements_may_have_destructors(const moorage_pool *pool) {
    {
        array<owner> owners(pool, 2);
        EXPECT(reinterpret_cast<uintptr_t>(owners.get()) % alignof(owner) == 0);
        EXPECT(!owners.get()[1].nested.get() && owners.get()[1].nested.size() == 0);
        owner *made = new (owners.get()) owner{array<int>(pool, 3)};
        EXPECT(made->nested.size() == 3);
        made->~owner();
    }
    EXPECT(destroyed == 1 && stats_of(pool).live == 0);
}

static void a_move_empties_its_source(const moorage_pool *pool) {
    array<int> source(pool, length), target(pool, 1);
    const int *elements = source.get();
    target = std::move(source);
    EXPECT(!source.get() && source.size() == 0 && !source.buffer() && stats_of(pool).live == bytes);
    array<int> &same = target;
    target = std::move(same);
    EXPECT(target.get() == elements && target.size() == length);
}

int main() {
    gpu_set_device(0);
    const moorage::device gpu(gpu_name(0));
    void *raw = gpu_stream_create();
    {
        const moorage::stream wrapped = moorage::stream::wrap(gpu, raw), owned(gpu);
        for (uint32_t kind : {MOORAGE_KIND_PINNED, MOORAGE_KIND_MANAGED}) {
            const moorage::pool pool = make_pool(gpu, kind);
            the_cpu_sees_zeros_beside_a_busy_stream(pool, wrapped);
            the_cpu_sees_zeros_beside_a_busy_stream(pool, owned);
            a_graph_does_not_zero_it_again(pool, wrapped);
        }
        a_full_pool_waits_for_the_streams_bytes(gpu, owned);

        const moorage::pool device = make_pool(gpu, MOORAGE_KIND_DEVICE);
        device_memory_is_zeroed_in_order(device, owned);
        any_stream_may_touch_it(device, wrapped);
        a_count_is_enough();

        const moorage::pool pinned = make_pool(gpu, MOORAGE_KIND_PINNED);
        elements_may_have_destructors(pinned);
        a_move_empties_its_source(pinned);
        EXPECT(throws<moorage::error>([] { array<int>(nullptr, 1); }, "null"));
        // Last, since a GPU whose wait has failed is not waited for again.
        if (gpu_is_hip()) a_failed_wait_keeps_its_bytes(gpu);
    }
    gpu_stream_destroy(raw);
}
