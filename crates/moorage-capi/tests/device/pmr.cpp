// The std::pmr resource.
// Runs on: cuda hip7

#include <map>
#include <moorage/pmr.hpp>
#include <string>
#include <vector>

#include "fixtures.hpp"
#include "scenes.hpp"

constexpr size_t size = 4096;

static void containers_live_in_the_pool(const moorage_pool *pool) {
    moorage::memory_resource resource(pool);
    {
        std::pmr::map<int, std::pmr::string> words(&resource);
        words[1].assign(10000, 'x');
        EXPECT(words[1].back() == 'x' && stats_of(pool).live > 10000);
    }
    void *nothing = resource.allocate(0), *aligned = resource.allocate(1, 8192);
    EXPECT(nothing && nothing != aligned && reinterpret_cast<uintptr_t>(aligned) % 8192 == 0);
    resource.deallocate(nothing, 0);
    resource.deallocate(aligned, 1, 8192);
    EXPECT(stats_of(pool).live == 0);
    EXPECT(throws<std::bad_alloc>([&] { EXPECT(resource.allocate(size_t{1} << 50)); }));
}

static void the_cpu_gets_no_busy_bytes(moorage::memory_resource &resource, void *raw) {
    void *first = resource.allocate(size);
    const late_write kernel(raw, first, 7, size);
    resource.deallocate(first, size);
    const std::pmr::vector<char> second(size, 1, &resource), third(size, 1, &resource);
    kernel.await();
    EXPECT(second[0] == 1 && third[0] == 1);
}

static void default_ones_follow_the_current_gpu() {
    moorage::memory_resource one, another;
    gpu_set_device(1);
    const moorage_pool *pool = moorage::default_pool<MOORAGE_KIND_PINNED>();
    void *address = one.allocate(size);
    gpu_set_device(0);
    EXPECT(one == another && stats_of(pool).live == size);
    another.deallocate(address, size);
    EXPECT(stats_of(pool).live == 0);
}

int main() {
    using moorage::memory_resource;
    gpu_set_device(0);
    const moorage::device gpu(gpu_name(0));
    const moorage::stream stream(gpu);
    for (uint32_t kind : {MOORAGE_KIND_HOST, MOORAGE_KIND_PINNED, MOORAGE_KIND_MANAGED}) {
        const moorage::pool pool = make_pool(gpu, kind);
        containers_live_in_the_pool(pool);
    }

    const moorage::pool pinned = make_pool(gpu, MOORAGE_KIND_PINNED);
    memory_resource by_default, plain(pinned), on_stream(pinned, stream);
    for (memory_resource *resource : {&by_default, &plain, &on_stream}) {
        the_cpu_gets_no_busy_bytes(*resource, moorage_stream_raw(stream));
    }
    default_ones_follow_the_current_gpu();
    EXPECT(plain == memory_resource(pinned) && plain != on_stream && plain != by_default);
    EXPECT(plain != *std::pmr::new_delete_resource());

    const moorage::pool device = make_pool(gpu, MOORAGE_KIND_DEVICE);
    EXPECT(throws<moorage::error>([&] { memory_resource{device}; }, "the CPU can reach"));
    EXPECT(throws<moorage::error>([] { memory_resource{nullptr}; }, "null"));
}
