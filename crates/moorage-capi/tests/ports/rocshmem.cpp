// rocSHMEM's DeviceProxy, used as its backends use it: proxies inside objects inside proxies, which the
// host builds in place and kernels reach through get(). Two PEs then signal each other from a kernel.
//
// nvcc and HIP compile it too, and scripts/gpu-check runs that on a GPU.
// Runs on: cuda hip7

#include <moorage.hpp>
#include <moorage/kernel_view.h>
#include <string>
#include <sys/wait.h>
#include <unistd.h>

#include "../device/fixtures.hpp"
#include "../device/kernels.hpp"

// The port: each of rocSHMEM's allocator classes becomes a pool, and the proxy an array for any stream.

struct Memories {
    explicit Memories(const moorage_device *gpu)
        : setup(gpu), fine_grained(device_pool(gpu, MOORAGE_VARIANT_FINE_GRAINED)),
          uncached(device_pool(gpu, MOORAGE_VARIANT_UNCACHED)),
          managed(make_pool(gpu, MOORAGE_KIND_MANAGED)) {}

    // Only HIP has the variants.
    static moorage::pool device_pool(const moorage_device *gpu, uint64_t variant) {
        moorage::source_options options;
        if (strncmp(moorage_device_name(gpu), "hip", 3) == 0) options.variant = variant;
        return moorage::pool(moorage::source(gpu, MOORAGE_KIND_DEVICE, options));
    }

    moorage::stream setup;
    moorage::pool fine_grained, uncached, managed;
};

static const Memories *memories;

struct FinegrainedAllocator {
    static const moorage_pool *pool() { return memories->fine_grained; }
};
struct UncachedAllocator {
    static const moorage_pool *pool() { return memories->uncached; }
};
struct ManagedAllocator {
    static const moorage_pool *pool() { return memories->managed; }
};

template <class Allocator, class T> struct DeviceProxy : moorage::array<T> {
    DeviceProxy() = default;
    DeviceProxy(size_t count)
        : moorage::array<T>(moorage::any_stream, Allocator::pool(), count, memories->setup) {}
};

// The call sites.

struct TicketLock {
    uint64_t next_ticket;
};

static int live_queues;

// It has a destructor, and proxies of its own.
class Queue {
  public:
    explicit Queue(size_t slots) : slots_{slots}, lock_{1} { live_queues++; }
    ~Queue() { live_queues--; }

    DEVICE_CODE void push(uint64_t command) {
        const uint64_t ticket = load(&lock_.get()->next_ticket);
        store(&lock_.get()->next_ticket, ticket + 1);
        slots_.get()[ticket % slots_.size()] = command;
    }
    uint64_t slot(size_t index) const { return slots_.get()[index]; }

  private:
    // The host polls it, so it is pinned, which a count alone gives.
    moorage::array<uint64_t> slots_;
    DeviceProxy<UncachedAllocator, TicketLock> lock_;
};

// Builds its element in place, and ends it, since the proxy does neither.
template <class T> class ObjectProxy {
  public:
    ObjectProxy() = default;
    template <class... Arguments>
    explicit ObjectProxy(std::in_place_t, Arguments... arguments) : proxy_{1} {
        new (proxy_.get()) T(arguments...);
    }
    ObjectProxy &operator=(ObjectProxy &&) = default;
    ~ObjectProxy() {
        // Unlike a DeviceProxy, an array that was moved from is null.
        if (proxy_.get()) proxy_.get()->~T();
    }

    MOORAGE_HOST_DEVICE T *get() { return proxy_.get(); }

  private:
    DeviceProxy<ManagedAllocator, T> proxy_{};
};

struct Backend {
    // Members start empty, and get their memory once the sizes are known.
    explicit Backend(const moorage_kernel_view &view) : heap(view) {
        puts_to = DeviceProxy<FinegrainedAllocator, uint64_t>(heap.ranks);
        queue = ObjectProxy<Queue>(std::in_place, size_t{4});
    }

    moorage_kernel_view heap;
    DeviceProxy<FinegrainedAllocator, uint64_t> puts_to;
    ObjectProxy<Queue> queue;
};

// Stores to a mapped peer's copy, and leaves any other PE to the host's queue.
struct PutKernel {
    DEVICE_CODE void operator()() const {
        auto *remote = static_cast<uint64_t *>(moorage_kernel_view_ptr(&backend->heap, target, pe));
        if (!remote) return backend->queue.get()->push(value);
        store(remote, value);
        uint64_t *puts = backend->puts_to.get() + pe;
        store(puts, load(puts) + 1);
    }

    Backend *backend;
    uint64_t *target;
    uint64_t value;
    size_t pe;
};

static void run_pe(size_t pe) {
    const moorage::device gpu = moorage::device::best();
    const moorage::current_gpu current = gpu.make_current();
    const Memories all(gpu);
    memories = &all;

    moorage::heap_options options;
    options.device = gpu;
    options.size = 2 << 20;
    moorage::heap heap(moorage::group::from_env(), options);
    const moorage::symmetric<uint64_t> words = heap.calloc<uint64_t>(2);
    uint64_t *inbox = words.data() + 1;

    // Recycled bytes must be zeroed too.
    for (const moorage::pool *pool : {&all.fine_grained, &all.uncached, &all.managed}) {
        pool->alloc(1 << 20, all.setup).fill(0xff, all.setup);
    }
    all.setup.synchronize();

    {
        ObjectProxy<Backend> proxy(std::in_place, heap.kernel_view());
        Backend *backend = proxy.get();
        EXPECT(live_queues == 1 && backend->queue.get()->slot(0) == 0);

        // A user's stream, of which the proxies know nothing.
        const moorage::stream stream(gpu);
        const size_t peer = 1 - pe, elsewhere = 2;
        launch(stream, PutKernel{backend, inbox, 100 + pe, peer});
        launch(stream, PutKernel{backend, inbox, 7, elsewhere});
        launch(stream, PutKernel{backend, inbox, 8, elsewhere});
        stream.synchronize();
        heap.barrier();

        uint64_t arrived[2], puts_to[2];
        heap.get(arrived, words.data(), 2, pe);
        EXPECT(arrived[0] == 0 && arrived[1] == 100 + peer);
        backend->puts_to.download(puts_to, stream);
        EXPECT(puts_to[peer] == 1 && puts_to[pe] == 0);
        const Queue *queue = backend->queue.get();
        EXPECT(queue->slot(0) == 7 && queue->slot(1) == 8 && queue->slot(2) == 0);
    }

    EXPECT(live_queues == 0 && stats_of(moorage::default_pool<MOORAGE_KIND_PINNED>()).live == 0);
    EXPECT(all.fine_grained.stats().live + all.uncached.stats().live + all.managed.stats().live == 0);
}

int main() {
    setenv("MOORAGE_JOB", ("rocshmem-" + std::to_string(getpid())).c_str(), 1);
    setenv("MOORAGE_SIZE", "2", 1);
    const pid_t child = fork();
    EXPECT(child >= 0);
    setenv("MOORAGE_RANK", child ? "0" : "1", 1);
    run_pe(child ? 0 : 1);
    int status = 0;
    EXPECT(!child || (waitpid(child, &status, 0) == child && status == 0));
}
