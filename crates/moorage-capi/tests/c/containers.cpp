// The C++ allocators and the owning array. Run it with MOORAGE_DEVICE=sim.

#include <list>
#include <moorage.hpp>
#include <numeric>
#include <vector>

#include "expect.h"

// A user's function with the name of one in the header.
void check(moorage_status status) { OK(status); }

int *allocate_in_plugin(size_t count);

static moorage_stats stats_of(const moorage_pool *pool) {
    moorage_stats stats{};
    stats.struct_size = sizeof stats;
    OK(moorage_pool_stats(pool, &stats));
    return stats;
}

static void pinned_containers() {
    const moorage_pool *pool = moorage::default_pool<MOORAGE_KIND_PINNED>();
    for (int round = 0; round < 10; round++) {
        std::vector<int, moorage::pinned_allocator<int>> numbers(1000);
        std::iota(numbers.begin(), numbers.end(), 1);
        std::list<int, moorage::pinned_allocator<int>> copy(numbers.begin(), numbers.begin() + 3);
        EXPECT(copy.back() == 3 && stats_of(pool).live >= 4000);
    }
    EXPECT(stats_of(pool).live == 0 && stats_of(pool).driver_calls == 1);
    EXPECT(moorage::pinned_allocator<int>() == moorage::pinned_allocator<char>());

    int *theirs = allocate_in_plugin(64);
    EXPECT(stats_of(pool).live == 256);
    moorage::pinned_allocator<int>().deallocate_or_throw(theirs, 64);
    EXPECT(stats_of(pool).live == 0);
}

static void device_memory(const moorage_stream *stream) {
    const moorage_pool *pool = moorage::default_pool<MOORAGE_KIND_DEVICE>();
    moorage::device_allocator<double> on_stream(pool, stream);
    double *first = on_stream.allocate(100);
    on_stream.deallocate(first, 100);
    EXPECT(stats_of(pool).pending > 0 && on_stream.allocate(100) == first);
    on_stream.deallocate(first, 100);
    EXPECT(throws<std::bad_alloc>([&] { on_stream.allocate(size_t{1} << 50); }));
    EXPECT(throws<std::bad_array_new_length>([&] { on_stream.allocate(SIZE_MAX / 4); }));

    moorage::array<int> array(pool, 3, stream);
    std::vector<int> seen(3, -1), sent{4, 5, 6};
    array.download(seen.data(), stream);
    EXPECT(seen == std::vector<int>(3, 0));
    array.upload(sent.data(), stream);
    int *launched = nullptr;
    array.use(stream, [&](int *pointer) { launched = pointer; });
    moorage::array<int> moved = std::move(array);
    moved.download(seen.data(), stream);
    EXPECT(seen == sent && moved.get() == launched && array.get() == nullptr && array.size() == 0);
    array.upload(nullptr, stream);
    array.download(nullptr, stream);
    EXPECT(throws<moorage::error>([&] { moorage::array<int> unzeroed(pool, 3); }));
}

int main() {
    moorage_device *device;
    moorage_stream *stream;
    OK(moorage_device_open(nullptr, &device));
    check(moorage_stream_create(device, &stream));
    pinned_containers();
    device_memory(stream);
    moorage_stream_destroy(stream);
    moorage_device_destroy(device);
}
