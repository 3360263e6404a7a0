// Thrust's containers and algorithms on the allocator.
//
// nvcc and HIP build it for a GPU. Any other compiler is told that Thrust's device is the CPU, and then the
// elements lie in managed memory, which a double lets the CPU touch.

#include <moorage/allocator.hpp>
#include <moorage/thrust.hpp>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/host_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include "fixtures.hpp"

template <class T> using vector = thrust::device_vector<T, moorage::thrust_allocator<T>>;

static_assert(std::is_same_v<thrust::iterator_system<vector<int>::iterator>::type, thrust::device_system_tag>);

#ifdef __CUDACC__
constexpr uint32_t reachable = MOORAGE_KIND_DEVICE;
template <class Allocator> auto policy(Allocator allocator, const moorage_stream *stream) {
    return thrust::cuda::par(std::move(allocator)).on(static_cast<cudaStream_t>(moorage_stream_raw(stream)));
}
#elif defined(__HIP__)
constexpr uint32_t reachable = MOORAGE_KIND_DEVICE;
template <class Allocator> auto policy(Allocator allocator, const moorage_stream *stream) {
    return thrust::hip::par(std::move(allocator)).on(static_cast<hipStream_t>(moorage_stream_raw(stream)));
}
#else
constexpr uint32_t reachable = MOORAGE_KIND_MANAGED;
template <class Allocator> auto policy(Allocator allocator, const moorage_stream *) {
    return thrust::device(std::move(allocator));
}
#endif

constexpr int length = 100000;

template <class Allocator>
static void sort_with(Allocator temporaries, const moorage_pool *pool, const moorage_stream *stream) {
    vector<int> numbers(length, moorage::thrust_allocator<int>(pool));
    EXPECT(numbers[length - 1] == 0 && stats_of(pool).live >= length * sizeof(int));
    thrust::sequence(numbers.begin(), numbers.end(), length, -1);

    const uint64_t before = stats_of(pool).allocations;
    thrust::sort(policy(temporaries, stream), numbers.begin(), numbers.end());
    OK(moorage_stream_synchronize(stream));
    EXPECT(stats_of(pool).allocations > before);

    numbers.resize(2 * length, length + 1);
    const thrust::host_vector<int> seen = numbers;
    EXPECT(seen.front() == 1 && seen.back() == length + 1 && thrust::is_sorted(seen.begin(), seen.end()));
}

static void memory_moves_with_its_allocator(const moorage_pool *pool, const moorage_pool *another) {
    vector<int> first(10, 1, moorage::thrust_allocator<int>(pool));
    vector<int> second(20, 2, moorage::thrust_allocator<int>(another));
    first.swap(second);
    EXPECT(first[19] == 2 && first.get_allocator() == moorage::thrust_allocator<char>(another));
    first = std::move(second);
    EXPECT(first[9] == 1 && stats_of(another).live == 0);
}

static void the_default_is_device_memory() {
    const moorage_pool *pool = moorage::default_pool<MOORAGE_KIND_DEVICE>();
    const auto address = moorage::thrust_allocator<double>().allocate(512);
    EXPECT(stats_of(pool).live == 4096);
    moorage::thrust_allocator<double>().deallocate(address, 512);
    EXPECT(stats_of(pool).live == 0);
}

int main() {
    const moorage::device gpu = moorage::device::best();
    const moorage::current_gpu current = gpu.make_current();
    const moorage::stream stream(gpu);
    const moorage::pool pool = make_pool(gpu, reachable), another = make_pool(gpu, reachable);
    sort_with(moorage::thrust_allocator<char>(pool), pool, stream);
    sort_with(moorage::thrust_allocator<char>(pool, stream), pool, stream);
    sort_with(moorage::allocator<char, reachable>(pool, stream), pool, stream);
    memory_moves_with_its_allocator(pool, another);
    EXPECT(stats_of(pool).live == 0);
    the_default_is_device_memory();

    const moorage::pool pageable = make_pool(gpu, MOORAGE_KIND_HOST);
    EXPECT(throws<moorage::error>([&] { moorage::thrust_allocator<int>{pageable}; }, "pageable"));
}
