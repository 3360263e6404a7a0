// NCCL's allocator.h over Moorage, row by row of docs/porting.md, under call sites like those of its
// device runtime: raw streams, the caller's own copies, and no begin_use.
// Runs on: cuda hip7

#include <cstdint>
#include <thread>
#include <vector>

#include "driver.h"

// The port.

using cudaStream_t = void *;
enum ncclResult_t { ncclSuccess, ncclInternalError };

static moorage_device *gpu;
static const moorage_pool *device_memory;

static ncclResult_t result_of(moorage_status status) {
    return status == MOORAGE_OK ? ncclSuccess : ncclInternalError;
}

// Runs `call` with a handle for the stream. Null is the default stream on both sides.
template <class Call> static ncclResult_t on_stream(cudaStream_t raw, Call call) {
    moorage_stream *stream = nullptr;
    moorage_status status = raw ? moorage_stream_wrap(gpu, raw, &stream) : MOORAGE_OK;
    if (status == MOORAGE_OK) status = call(stream);
    moorage_stream_destroy(stream);
    return result_of(status);
}

struct ncclSpace {
    moorage_range *range;
};

static void ncclSpaceConstruct(ncclSpace *space) { OK(moorage_range_create(0, &space->range)); }
static void ncclSpaceDestruct(ncclSpace *space) { moorage_range_destroy(space->range); }

static ncclResult_t ncclSpaceAlloc(ncclSpace *space, int64_t limit, int64_t size, int align,
                                   int64_t *offset) {
    uint64_t placed;
    if (moorage_range_set_limit(space->range, uint64_t(limit)) ||
        moorage_range_alloc(space->range, uint64_t(size), uint64_t(align), &placed)) {
        return ncclInternalError;
    }
    *offset = int64_t(placed);
    return ncclSuccess;
}

static ncclResult_t ncclSpaceFree(ncclSpace *space, int64_t offset, int64_t size) {
    return result_of(moorage_range_release_part(space->range, uint64_t(offset), uint64_t(size)));
}

struct ncclShadowPool {
    moorage_shadow_pool *objects;
};

static void ncclShadowPoolConstruct(ncclShadowPool *pool) {
    OK(moorage_default_pool(MOORAGE_KIND_DEVICE, &device_memory));
    OK(moorage_shadow_pool_create_pageable(device_memory, &pool->objects));
}

static ncclResult_t ncclShadowPoolDestruct(ncclShadowPool *pool) {
    moorage_shadow_pool_destroy(pool->objects);
    return ncclSuccess;
}

static ncclResult_t ncclShadowPoolAlloc(ncclShadowPool *pool, size_t size, void **object, void **twin,
                                        cudaStream_t raw) {
    return on_stream(raw, [&](const moorage_stream *stream) {
        return moorage_shadow_alloc(pool->objects, size, 0, stream, object, twin);
    });
}

static ncclResult_t ncclShadowPoolFree(ncclShadowPool *pool, void *object, cudaStream_t raw) {
    return on_stream(raw, [&](const moorage_stream *stream) {
        return moorage_shadow_release(pool->objects, object, stream);
    });
}

static ncclResult_t ncclShadowPoolToHost(ncclShadowPool *pool, void *object, void **twin) {
    return result_of(moorage_shadow_to_host(pool->objects, object, twin));
}

template <class T>
static ncclResult_t ncclShadowPoolAlloc(ncclShadowPool *pool, T **object, T **twin, cudaStream_t raw) {
    return ncclShadowPoolAlloc(pool, sizeof(T), reinterpret_cast<void **>(object),
                               reinterpret_cast<void **>(twin), raw);
}

template <class T> static ncclResult_t ncclShadowPoolToHost(ncclShadowPool *pool, T *object, T **twin) {
    return ncclShadowPoolToHost(pool, static_cast<void *>(object), reinterpret_cast<void **>(twin));
}

// The call sites: windows of a communicator, which kernels find through a chain of tables.

#define NCCLCHECK(call) EXPECT((call) == ncclSuccess)

constexpr int64_t page = 2 << 20;

struct Window {
    int64_t offset, size;
    uint32_t *segments;
};

struct Table {
    Window *windows[8];
    Table *next;
};

struct Runtime {
    ncclSpace addresses;
    ncclShadowPool shadows;
    Table *tables = nullptr;

    Runtime() {
        ncclSpaceConstruct(&addresses);
        ncclShadowPoolConstruct(&shadows);
    }

    // The entry that holds `wanted`, on the device and in the twin. It adds tables as needed.
    std::pair<Window **, Window **> entry_of(const Window *wanted, cudaStream_t stream) {
        if (!tables) NCCLCHECK(ncclShadowPoolAlloc<Table>(&shadows, &tables, nullptr, stream));
        for (Table *table = tables, *twin;; table = twin->next) {
            NCCLCHECK(ncclShadowPoolToHost(&shadows, table, &twin));
            for (int at = 0; at < 8; at++) {
                if (twin->windows[at] == wanted) return {&table->windows[at], &twin->windows[at]};
            }
            if (twin->next) continue;
            NCCLCHECK(ncclShadowPoolAlloc<Table>(&shadows, &twin->next, nullptr, stream));
            gpu_memcpy_async(&table->next, &twin->next, sizeof twin->next, stream);
        }
    }

    Window *register_window(int64_t size, size_t segments, cudaStream_t stream) {
        Window *window, *twin;
        NCCLCHECK(ncclShadowPoolAlloc(&shadows, &window, &twin, stream));
        NCCLCHECK(ncclSpaceAlloc(&addresses, int64_t(4) << 30, size, page, &twin->offset));
        NCCLCHECK(ncclShadowPoolAlloc(&shadows, segments * sizeof(uint32_t),
                                      reinterpret_cast<void **>(&twin->segments), nullptr, stream));
        twin->size = size;
        gpu_memcpy_async(window, twin, sizeof *twin, stream);
        const auto [entry, entry_twin] = entry_of(nullptr, stream);
        *entry_twin = window;
        gpu_memcpy_async(entry, entry_twin, sizeof *entry, stream);
        return window;
    }

    void deregister_window(Window *window, cudaStream_t stream) {
        Window *twin;
        NCCLCHECK(ncclShadowPoolToHost(&shadows, window, &twin));
        NCCLCHECK(ncclSpaceFree(&addresses, twin->offset, twin->size));
        const auto [entry, entry_twin] = entry_of(window, stream);
        *entry_twin = nullptr;
        gpu_memset_async(entry, 0, sizeof *entry, stream);
        NCCLCHECK(ncclShadowPoolFree(&shadows, twin->segments, stream));
        NCCLCHECK(ncclShadowPoolFree(&shadows, window, stream));
    }

    void finalise() {
        cudaStream_t stream = gpu_stream_create();
        for (Table *table = tables, *twin; table; table = tables) {
            NCCLCHECK(ncclShadowPoolToHost(&shadows, table, &twin));
            tables = twin->next;
            NCCLCHECK(ncclShadowPoolFree(&shadows, table, stream));
        }
        gpu_stream_synchronize(stream);
        gpu_stream_destroy(stream);
        NCCLCHECK(ncclShadowPoolDestruct(&shadows));
        ncclSpaceDestruct(&addresses);
    }
};

// The checks. A call that wrongly waits for a stalled stream never returns.

static cudaStream_t first, second;

template <class T> static T on_device(const T *object, cudaStream_t stream) {
    T value;
    gpu_memcpy_async(&value, object, sizeof value, stream);
    gpu_stream_synchronize(stream);
    return value;
}

static size_t live_bytes() {
    moorage_stats stats{};
    stats.struct_size = sizeof stats;
    OK(moorage_pool_stats(device_memory, &stats));
    return stats.live;
}

static void kernels_find_every_window_that_a_stalled_stream_registered() {
    Runtime runtime;
    std::vector<Window *> windows;
    sem_t *stall = gpu_stall(first);
    for (size_t at = 0; at < 20; at++) {
        windows.push_back(runtime.register_window(int64_t(at + 1) * page, at % 3, first));
    }
    runtime.deregister_window(windows[3], first);
    windows[3] = runtime.register_window(4 * page, 0, first);
    gpu_resume(stall);

    size_t found = 0;
    int64_t end = 0;
    for (Table *next = runtime.tables; next;) {
        const Table table = on_device(next, first);
        for (const Window *entry : table.windows) {
            if (!entry) continue;
            const Window window = on_device(entry, first);
            EXPECT(entry == windows[found] && !window.segments == (found % 3 == 0));
            EXPECT(window.offset == end && window.size == int64_t(++found) * page);
            end += window.size;
        }
        next = table.next;
    }
    EXPECT(found == 20);
    for (Window *window : windows) runtime.deregister_window(window, second);
    runtime.finalise();
    EXPECT(live_bytes() == 0);
}

static void an_edit_after_the_callers_copy_does_not_change_what_arrives() {
    ncclShadowPool pool;
    int *object, *twin;
    ncclShadowPoolConstruct(&pool);
    sem_t *stall = gpu_stall(first);
    NCCLCHECK(ncclShadowPoolAlloc(&pool, &object, &twin, first));
    *twin = 1;
    gpu_memcpy_async(object, twin, sizeof *twin, first);
    *twin = 2;
    gpu_resume(stall);
    EXPECT(on_device(object, first) == 1);
    NCCLCHECK(ncclShadowPoolDestruct(&pool));
}

// Whether an object is packed or has a slab to itself, and on the default stream too.
static void pending_work_on_a_freed_object_reaches_no_later_owner() {
    for (size_t size : {size_t{64}, size_t{100000}}) {
        for (cudaStream_t stream : {first, cudaStream_t{}}) {
            ncclShadowPool pool;
            void *neighbour, *old, *later, *other;
            ncclShadowPoolConstruct(&pool);
            NCCLCHECK(ncclShadowPoolAlloc(&pool, size, &neighbour, nullptr, stream));
            NCCLCHECK(ncclShadowPoolAlloc(&pool, size, &old, nullptr, stream));
            sem_t *stall = gpu_stall(stream);
            gpu_memset_async(old, 0xEE, size, stream);
            NCCLCHECK(ncclShadowPoolFree(&pool, old, stream));
            OK(moorage_pool_malloc(device_memory, size, 0, nullptr, 0, &other));
            NCCLCHECK(ncclShadowPoolAlloc(&pool, size, &later, nullptr, second));
            gpu_resume(stall);
            gpu_stream_synchronize(stream);
            EXPECT(other != old && on_device(static_cast<int *>(later), second) == 0);
            OK(moorage_pool_release(device_memory, other, nullptr));
            NCCLCHECK(ncclShadowPoolDestruct(&pool));
        }
    }
}

static void destruction_waits_even_for_a_stream_that_the_pool_never_saw() {
    ncclShadowPool pool;
    int *object;
    ncclShadowPoolConstruct(&pool);
    NCCLCHECK(ncclShadowPoolAlloc<int>(&pool, &object, nullptr, first));
    gpu_stream_synchronize(first);
    sem_t *stall = gpu_stall(second);
    gpu_memset_async(object, 0xEE, sizeof *object, second);

    std::thread resumer([stall, before = gpu_calls("Synchronize")] {
        while (gpu_calls("Synchronize") == before) std::this_thread::yield();
        gpu_resume(stall);
    });
    NCCLCHECK(ncclShadowPoolDestruct(&pool));
    EXPECT(gpu_stream_is_idle(second) && live_bytes() == 0);
    resumer.join();

    // As in NCCL, a pool that never had an object waits for nothing.
    stall = gpu_stall(second);
    ncclShadowPoolConstruct(&pool);
    NCCLCHECK(ncclShadowPoolDestruct(&pool));
    gpu_resume(stall);
}

static void looking_at_a_twin_does_not_undo_the_devices_writes() {
    ncclShadowPool pool;
    int *object, *twin;
    ncclShadowPoolConstruct(&pool);
    NCCLCHECK(ncclShadowPoolAlloc<int>(&pool, &object, nullptr, first));
    gpu_memset_async(object, 1, sizeof *object, first);
    NCCLCHECK(ncclShadowPoolToHost(&pool, object, &twin));
    NCCLCHECK(on_stream(first, [&](const moorage_stream *stream) {
        return moorage_shadow_upload(pool.objects, nullptr, stream);
    }));
    EXPECT(*twin == 0 && on_device(object, first) == 0x01010101);
    NCCLCHECK(ncclShadowPoolDestruct(&pool));
}

static void twins_suit_any_type() {
    ncclShadowPool pool;
    ncclShadowPoolConstruct(&pool);
    for (size_t size : {1U, 1U, 8U, 8U, 24U, 24U, 40U, 40U, 9001U, 9001U}) {
        void *object, *twin;
        NCCLCHECK(ncclShadowPoolAlloc(&pool, size, &object, &twin, first));
        EXPECT((reinterpret_cast<uintptr_t>(object) | reinterpret_cast<uintptr_t>(twin)) % 16 == 0);
    }
    NCCLCHECK(ncclShadowPoolDestruct(&pool));
}

static void nulls_and_zeros_mean_what_they_do_in_nccl() {
    ncclShadowPool pool;
    void *object = &pool, *twin = &pool;
    ncclShadowPoolConstruct(&pool);
    NCCLCHECK(ncclShadowPoolAlloc(&pool, 0, &object, &twin, nullptr));
    EXPECT(!object && !twin);
    twin = &pool;
    NCCLCHECK(ncclShadowPoolToHost(&pool, object, &twin));
    NCCLCHECK(ncclShadowPoolFree(&pool, object, nullptr));
    EXPECT(!twin && moorage_shadow_count(pool.objects) == 0);
    NCCLCHECK(ncclShadowPoolAlloc(&pool, 4, nullptr, &twin, nullptr));
    EXPECT(*static_cast<int *>(twin) == 0 && moorage_shadow_count(pool.objects) == 1);
    EXPECT(ncclShadowPoolFree(&pool, twin, nullptr) == ncclInternalError);
    NCCLCHECK(ncclShadowPoolDestruct(&pool));

    ncclSpace space;
    int64_t empty, low, high;
    ncclSpaceConstruct(&space);
    NCCLCHECK(ncclSpaceAlloc(&space, 256, 0, 64, &empty));
    NCCLCHECK(ncclSpaceAlloc(&space, 256, 128, 0, &low));
    NCCLCHECK(ncclSpaceAlloc(&space, 256, 128, 1, &high));
    NCCLCHECK(ncclSpaceFree(&space, empty, 0));
    EXPECT(empty % 64 == 0 && ncclSpaceAlloc(&space, 256, 1, 1, &empty) == ncclInternalError);
    NCCLCHECK(ncclSpaceFree(&space, high - 8, 16));
    NCCLCHECK(ncclSpaceAlloc(&space, 256, 16, 8, &low));
    EXPECT(low == high - 8 && ncclSpaceFree(&space, 256, 1) == ncclInternalError);
    ncclSpaceDestruct(&space);
}

int main() {
    gpu_set_device(1);
    OK(moorage_device_open(gpu_name(1), &gpu));
    first = gpu_stream_create();
    second = gpu_stream_create();

    kernels_find_every_window_that_a_stalled_stream_registered();
    an_edit_after_the_callers_copy_does_not_change_what_arrives();
    pending_work_on_a_freed_object_reaches_no_later_owner();
    destruction_waits_even_for_a_stream_that_the_pool_never_saw();
    looking_at_a_twin_does_not_undo_the_devices_writes();
    twins_suit_any_type();
    nulls_and_zeros_mean_what_they_do_in_nccl();

    moorage_device_destroy(gpu);
}
