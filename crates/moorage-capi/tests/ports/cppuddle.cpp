// A port of CPPuddle's underlying allocators: a recycler that makes an allocator for each call, the
// containers that applications hold, and tasks that change GPU and free what others allocated.
// Runs on: cuda hip5 hip7

#include <atomic>
#include <list>
#include <moorage.hpp>
#include <thread>
#include <unistd.h>
#include <vector>

#include "driver.h"

using moorage::device_allocator;
using moorage::pinned_allocator;

// The shape of CPPuddle's buffer manager, for one GPU.
template <class T, class Underlying> class recycler {
  public:
    T *get(size_t count) {
        for (auto it = unused_.begin(); it != unused_.end(); ++it) {
            if (it->second != count) continue;
            T *found = it->first;
            unused_.erase(it);
            return found;
        }
        return Underlying().allocate(count);
    }
    void mark_unused(T *memory, size_t count) { unused_.emplace_front(memory, count); }
    void clean_up() {
        for (auto [memory, count] : unused_) Underlying().deallocate(memory, count);
        unused_.clear();
    }

  private:
    std::list<std::pair<T *, size_t>> unused_;
};

static moorage_stats stats_of(const moorage_pool *pool) {
    auto stats = moorage::detail::sized<moorage_stats>();
    OK(moorage_pool_stats(pool, &stats));
    return stats;
}

static size_t free_device_memory() {
    size_t available, total;
    EXPECT(!GPU_CALL("cuMemGetInfo_v2", "hipMemGetInfo", (size_t *, size_t *))(&available, &total));
    return available;
}

static void synchronize_device() {
    EXPECT(!GPU_CALL("cuCtxSynchronize", "hipDeviceSynchronize", (void))());
}

static void allocators_follow_the_current_gpu() {
    device_allocator<char> allocator;
    const moorage_pool *pools[2];
    char *memory[2];
    for (int gpu : {1, 0}) {
        gpu_set_device(gpu);
        const size_t before = free_device_memory();
        memory[gpu] = allocator.allocate(8 << 20);
        pools[gpu] = allocator.pool();
        EXPECT(before - free_device_memory() >= 8 << 20 && stats_of(pools[gpu]).live == 8 << 20);
    }
    EXPECT(pools[0] != pools[1] && device_allocator<int>(pools[1]) == allocator);
    EXPECT(device_allocator<int>(pools[1]) == device_allocator<int>(pools[0]));
    std::thread([&] {
        device_allocator<char>(pools[0]).deallocate_or_throw(memory[1], 8 << 20);
        device_allocator<char>().deallocate_or_throw(memory[0], 8 << 20);
    }).join();
    EXPECT(stats_of(pools[0]).live == 0 && stats_of(pools[1]).live == 0);
}

// Frees memory of GPU 0 under work on a stream of which Moorage knows nothing.
template <class Allocator> static void a_free_is_safe_under_work(int working_gpu, bool is_destroyed) {
    gpu_set_device(0);
    Allocator allocator;
    char *first = allocator.allocate(4096);
    gpu_set_device(working_gpu);
    void *stream = gpu_stream_create();
    sem_t *stall = gpu_stall(stream);
    gpu_memset_async(first, 1, 4096, stream);
    static std::atomic<bool> is_done;
    is_done = false;
    gpu_launch(stream, [](void *) { is_done = true; }, nullptr);
    if (is_destroyed) gpu_stream_destroy(stream);
    gpu_set_device(0);

    // HIP has no fence for a whole device, so there the free blocks until a thread resumes the work.
    std::thread later;
    if (gpu_is_hip()) later = std::thread([=] { usleep(100000), gpu_resume(stall); });
    const size_t waits = gpu_calls("Synchronize");
    allocator.deallocate(first, 4096);
    char *second = allocator.allocate(4096);
    if (gpu_is_hip()) {
        EXPECT(is_done && second == first);
        later.join();
    } else {
        EXPECT(!is_done && second != first && gpu_calls("Synchronize") == waits);
        gpu_resume(stall);
    }
    allocator.deallocate(second, 4096);
    while (!is_done) usleep(1000);
    if (!is_destroyed) gpu_stream_destroy(stream);
}

static void a_warm_loop_needs_no_more_memory() {
    const moorage_pool *pool = moorage::default_pool<MOORAGE_KIND_PINNED>();
    uint64_t driver_calls = 0;
    for (int step = 0; step < 100; step++) {
        EXPECT((std::vector<double, pinned_allocator<double>>(50000, 1.0).back() == 1.0));
        if (step == 10) driver_calls = stats_of(pool).driver_calls;
        for (int gpu : {1, 0}) gpu_set_device(gpu), synchronize_device();
    }
    EXPECT(stats_of(pool).driver_calls == driver_calls && stats_of(pool).live == 0);
}

static void memory_goes_back_to_the_driver() {
    synchronize_device();
    OK(moorage_default_trim(nullptr));
    const size_t before = free_device_memory();
    recycler<float, device_allocator<float>> pooled;
    pooled.mark_unused(pooled.get(1 << 20), 1 << 20);
    pooled.clean_up();
    synchronize_device();
    size_t released = 0;
    OK(moorage_default_trim(&released));
    EXPECT(released >= 4 << 20 && free_device_memory() == before);

    recycler<float, moorage::direct_device_allocator<float>> direct;
    float *small = direct.get(100), *large = direct.get(1 << 20);
    for (float *memory : {small, large}) {
        char handle[64];
        void *base;
        size_t size;
        EXPECT(!GPU_CALL("cuIpcGetMemHandle", "hipIpcGetMemHandle", (void *, void *))(handle, memory));
        EXPECT(!GPU_CALL("cuMemGetAddressRange_v2", "hipMemGetAddressRange",
                         (void **, size_t *, void *))(&base, &size, memory));
        EXPECT(base == memory);
    }
    direct.mark_unused(small, 100);
    direct.mark_unused(large, 1 << 20);
    direct.clean_up();
    EXPECT(free_device_memory() == before);
}

static void failures_are_told() {
    EXPECT(throws<std::bad_alloc>([] { device_allocator<char>().allocate(size_t{1} << 40); }));
    moorage::direct_device_allocator<double> direct;
    EXPECT(throws<std::runtime_error>([&] { direct.allocate(size_t{1} << 40); }, "memory"));
    EXPECT(throws<std::runtime_error>([&] { direct.allocate(SIZE_MAX / 2); }));
    double *once = direct.allocate(1);
    direct.deallocate(once, 1);
    EXPECT(throws<std::runtime_error>([&] { direct.deallocate(once, 1); }));

    pinned_allocator<int> pinned;
    int *twice = pinned.allocate(1);
    pinned.deallocate(twice, 1);
    EXPECT(throws<moorage::error>([&] { pinned.deallocate_or_throw(twice, 1); }));
    FILE *const console = std::exchange(stderr, tmpfile());
    pinned.deallocate(twice, 1);
    FILE *const log = std::exchange(stderr, console);
    EXPECT(ftell(log) > 0 && !fclose(log));

    pinned_allocator<int> unreachable(moorage::default_pool<MOORAGE_KIND_DEVICE>());
    EXPECT(throws<moorage::error>([&] { unreachable.allocate(1); }, "device memory"));
    using on_device = std::vector<int, device_allocator<int>>;
    EXPECT(throws<moorage::error>([] { on_device numbers(3); }, "construct"));
    on_device storage;
    storage.reserve(3);
    EXPECT(storage.data());
}

int main() {
    allocators_follow_the_current_gpu();
    a_free_is_safe_under_work<device_allocator<char>>(0, false);
    a_free_is_safe_under_work<pinned_allocator<char>>(0, false);
    a_free_is_safe_under_work<pinned_allocator<char>>(1, false);
    if (!gpu_is_hip()) a_free_is_safe_under_work<device_allocator<char>>(0, true);
    a_warm_loop_needs_no_more_memory();
    memory_goes_back_to_the_driver();
    failures_are_told();
}
