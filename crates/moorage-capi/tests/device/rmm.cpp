// The cuda::mr resources, under CCCL's wrappers and RMM's containers, on the CUDA double.

#include <moorage/cuda_mr.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <vector>

#include "fixtures.hpp"
#include "scenes.hpp"

using cuda::mr::device_accessible;
using cuda::mr::host_accessible;
using moorage::cuda_device_resource;
using moorage::cuda_managed_resource;
using moorage::cuda_pinned_resource;

static_assert(cuda::mr::resource_with<cuda_device_resource, device_accessible>);
static_assert(!cuda::mr::resource_with<cuda_device_resource, host_accessible>);
static_assert(cuda::mr::resource_with<cuda_pinned_resource, device_accessible, host_accessible>);
static_assert(cuda::mr::resource_with<cuda_managed_resource, device_accessible, host_accessible>);

constexpr size_t size = 4096;

static cudaStream_t new_stream() {
    cudaStream_t stream;
    EXPECT(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

// The address of a buffer that has been freed again.
static void *passing_buffer(cuda_device_resource resource, cudaStream_t stream) {
    return rmm::device_buffer(size, cuda::stream_ref(stream), resource).data();
}

static void only_the_same_stream_gets_busy_bytes(const moorage_pool *pool, cudaStream_t stream) {
    const cudaStream_t other = new_stream();
    sem_t *stall = gpu_stall(stream);
    void *first = passing_buffer(cuda_device_resource(pool), stream);
    EXPECT(stats_of(pool).live == 0 && stats_of(pool).pending == size);
    EXPECT(passing_buffer(cuda_device_resource(pool), stream) == first);
    EXPECT(passing_buffer(cuda_device_resource(pool), other) != first);

    cuda_device_resource resource(pool);
    void *idle = resource.allocate_sync(size);
    EXPECT(idle != first);
    gpu_resume(stall);
    resource.deallocate_sync(idle, size);
    EXPECT(!cudaStreamDestroy(other));
}

static void a_recycled_handle_is_another_stream(const moorage_pool *pool) {
    const cuda_device_resource resource(pool);
    std::vector<sem_t *> stalls;
    std::vector<cudaStream_t> handles;
    std::vector<void *> busy;
    // More than the resource remembers, so that it also forgets streams which are gone.
    bool was_recycled = false;
    for (int round = 0; round < 80; round++) {
        const cudaStream_t stream = new_stream();
        was_recycled |= std::count(handles.begin(), handles.end(), stream) > 0;
        stalls.push_back(gpu_stall(stream));
        void *address = passing_buffer(resource, stream);
        EXPECT(std::count(busy.begin(), busy.end(), address) == 0);
        busy.push_back(address);
        handles.push_back(stream);
        EXPECT(!cudaStreamDestroy(stream));
    }
    EXPECT(was_recycled);
    for (sem_t *stall : stalls) gpu_resume(stall);
}

static void a_stream_with_no_id_is_safe(const moorage_pool *pool) {
    const auto stream = static_cast<cudaStream_t>(gpu_stream_create());
    sem_t *stall = gpu_stall(stream);
    void *first = passing_buffer(cuda_device_resource(pool), stream);
    EXPECT(passing_buffer(cuda_device_resource(pool), stream) != first);
    gpu_resume(stall);
    gpu_stream_destroy(stream);
}

static void a_graph_reuses_and_holds_its_buffers(const moorage_pool *pool) {
    const cuda_device_resource resource(pool);
    const cudaStream_t stream = new_stream();
    void *first = nullptr;
    const captured_graph graph(stream, [&] {
        first = passing_buffer(resource, stream);
        EXPECT(passing_buffer(resource, stream) == first);
    });
    graph.run();
    EXPECT(passing_buffer(resource, stream) != first && !cudaStreamDestroy(stream));
}

// `release` frees bytes on which a stream still has work.
template <class Release> static void later_owners_are_safe(const moorage_pool *pool, Release release) {
    cuda_device_resource resource(pool);
    const cudaStream_t stream = new_stream();
    void *first = resource.allocate(cuda::stream_ref(stream), size), *other = gpu_stream_create();
    const late_write kernel(stream, first, 7, size);
    release(resource, stream, first);
    auto *second = static_cast<char *>(resource.allocate_sync(size));
    gpu_memset_async(second, 1, size, other);
    gpu_stream_synchronize(other);
    kernel.await();
    EXPECT(peek(second) == 1 && stats_of(pool).live == size);
    resource.deallocate_sync(second, size);
    gpu_stream_destroy(other);
    EXPECT(!cudaStreamDestroy(stream));
}

template <class Resource> static void the_cpu_gets_no_busy_bytes() {
    Resource resource;
    rmm::host_device_async_resource_ref any(resource);
    const cuda::stream_ref stream(new_stream());
    void *first = any.allocate(stream, size, 256);
    const late_write kernel(stream.get(), first, 7, size);
    any.deallocate(stream, first, size, 256);
    rmm::device_buffer second(size, stream, resource);
    char *bytes = static_cast<char *>(second.data());
    bytes[0] = 1;
    kernel.await();
    EXPECT(bytes[0] == 1);
}

static void default_ones_follow_the_current_gpu() {
    cuda_device_resource resource;
    for (int gpu : {1, 0}) {
        gpu_set_device(gpu);
        const moorage_pool *pool = moorage::default_pool<MOORAGE_KIND_DEVICE>();
        const cuda::stream_ref stream(new_stream());
        void *address = resource.allocate(stream, size, 8192);
        EXPECT(stats_of(pool).live == size && reinterpret_cast<uintptr_t>(address) % 8192 == 0);
        gpu_set_device(1 - gpu);
        cuda_device_resource().deallocate(stream, address, size, 8192);
        EXPECT(stats_of(pool).live == 0);
    }
    gpu_set_device(0);
}

static void it_can_be_rmms_upstream(const moorage_pool *pool) {
    rmm::mr::statistics_resource_adaptor counted{cuda_device_resource(pool)};
    const rmm::device_buffer buffer(size, cuda::stream_ref(cudaStream_t{}), counted);
    EXPECT(counted.get_bytes_counter().value == size && stats_of(pool).live == size);
}

static void threads_share_it(const moorage_pool *pool) {
    std::vector<std::thread> threads;
    for (int each = 0; each < 4; each++) {
        threads.emplace_back([pool] {
            gpu_set_device(0);
            for (int round = 0; round < 50; round++) {
                passing_buffer(cuda_device_resource(pool), round % 2 ? nullptr : cudaStreamPerThread);
            }
        });
    }
    for (std::thread &thread : threads) thread.join();
    const moorage_stats stats = stats_of(pool);
    EXPECT(stats.allocations == 200 && stats.live == 0 && stats.quarantined == 0);
}

static void equality_and_misuse(const moorage_device *gpu) {
    const moorage::pool pool = make_pool(gpu, MOORAGE_KIND_DEVICE), another = make_pool(gpu, MOORAGE_KIND_DEVICE);
    cuda_device_resource resource(pool), same(pool), different(another), by_default;
    using any = rmm::device_async_resource_ref;
    EXPECT(any(resource) == any(same) && any(resource) != any(different));
    EXPECT(by_default == cuda_device_resource() && by_default != resource);

    const cuda::stream_ref stream(cudaStream_t{});
    EXPECT(!resource.allocate(stream, 0));
    resource.deallocate(stream, nullptr, 0);
    EXPECT(throws<std::bad_alloc>([&] { rmm::device_buffer(size_t{1} << 50, stream, resource); }));
    EXPECT(throws<moorage::error>([&] { cuda_pinned_resource{pool}; }, "kind"));
    const moorage::device sim("sim");
    const moorage::pool simulated = make_pool(sim, MOORAGE_KIND_DEVICE);
    EXPECT(throws<moorage::error>([&] { cuda_device_resource{simulated}; }, "CUDA"));
}

int main() {
    gpu_set_device(0);
    const moorage::device gpu("cuda:0");
    const auto on_new_pool = [&](auto test, auto... arguments) {
        const moorage::pool pool = make_pool(gpu, MOORAGE_KIND_DEVICE);
        test(pool, arguments...);
    };
    for (cudaStream_t stream : {new_stream(), cudaStream_t{}, cudaStreamLegacy, cudaStreamPerThread}) {
        on_new_pool(only_the_same_stream_gets_busy_bytes, stream);
    }
    on_new_pool(a_recycled_handle_is_another_stream);
    on_new_pool(a_stream_with_no_id_is_safe);
    on_new_pool(a_graph_reuses_and_holds_its_buffers);
    on_new_pool(it_can_be_rmms_upstream);
    on_new_pool(threads_share_it);
    on_new_pool([](const moorage_pool *pool) {
        later_owners_are_safe(pool, [](auto &resource, cudaStream_t, void *address) {
            resource.deallocate_sync(address, size);
        });
        // Another GPU's stream cannot fence it.
        later_owners_are_safe(pool, [](auto &resource, cudaStream_t, void *address) {
            gpu_set_device(1);
            resource.deallocate(cuda::stream_ref(cudaStream_t{}), address, size);
            gpu_set_device(0);
        });
    });
    the_cpu_gets_no_busy_bytes<cuda_pinned_resource>();
    the_cpu_gets_no_busy_bytes<cuda_managed_resource>();
    default_ones_follow_the_current_gpu();
    equality_and_misuse(gpu);
}
