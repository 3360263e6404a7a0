// Pinned tensors. Those that no pool is meant for go to the allocator that PyTorch had before.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include "streams.hpp"

namespace moorage_shim {
namespace {

// Pinned memory is scarce, so the pool grows by little more than each request.
constexpr size_t pinned_step = 2 << 20;

std::atomic<const moorage_pool *> made_pinned_pool = nullptr;

// Every GPU can copy it. It is made on one that has a context already, since that takes its memory.
const moorage_pool *default_pinned_pool() {
    static const moorage_pool *pool = made_pinned_pool = [] {
        int gpu = c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
        return new_pool(c10::str("cuda:", gpu), MOORAGE_KIND_PINNED, {.step = pinned_step});
    }();
    return pool;
}

struct PinnedAllocator final : at::HostAllocator {
    at::HostAllocator *const previous = at::getHostAllocator(at::kCUDA);
    std::atomic<bool> is_installed = false;
    std::mutex stats_lock;
    at::HostStats stats;

    static PinnedAllocator &get() {
        static PinnedAllocator &allocator = *new PinnedAllocator;
        return allocator;
    }

    static void release(void *address) {
        std::optional<Block> block = forget(address);
        if (!block) return;
        moorage_buffer_free(block->buffer);
        if (is_forked()) return;
        std::lock_guard held(get().stats_lock);
        get().stats.active_requests.decrease(1);
        get().stats.active_bytes.decrease(block->size);
    }

    c10::DataPtr allocate(size_t size) override {
        const moorage_pool *pool = chosen_pool([](const moorage_memory_type &memory) {
            return memory.kind == MOORAGE_KIND_PINNED && memory.vendor == MOORAGE_VENDOR_CUDA;
        });
        if (!pool && is_installed && !is_forked()) pool = default_pinned_pool();
        if (!pool || size == 0) return previous->allocate(size);

        moorage_buffer *buffer = nullptr;
        check(moorage_shim::allocate(pool, size, 64, nullptr, &buffer));
        void *address = remember({buffer, size});
        std::lock_guard held(stats_lock);
        stats.active_requests.increase(1);
        stats.active_bytes.increase(size);
        count_reserved();
        return {address, address, release, c10::Device(c10::kCPU)};
    }

    // PyTorch calls it after each asynchronous copy of host memory, whoever allocated that.
    bool record_event(void *address, void *context, c10::Stream stream) override {
        if (!visit(address, [](Block &) {})) return previous->record_event(address, context, stream);
        WorkSoFar copy{CUDAStream(stream)};
        return visit(address, [&](Block &block) { copy.hold(block.buffer); });
    }

    void empty_cache() override {
        previous->empty_cache();
        if (made_pinned_pool) trim(made_pinned_pool);
    }

    void count_reserved() {
        int64_t change = moorage_pool_reserved(made_pinned_pool) - stats.allocated_bytes.current;
        if (change > 0) stats.allocated_bytes.increase(change), ++stats.num_host_alloc;
        if (change < 0) stats.allocated_bytes.decrease(-change), ++stats.num_host_free;
    }

    at::HostStats get_stats() override {
        if (!is_installed) return previous->get_stats();
        std::lock_guard held(stats_lock);
        count_reserved();
        return stats;
    }

    void reset_stats(void (c10::CachingAllocator::Stat::*reset)()) {
        std::lock_guard held(stats_lock);
        for (auto *stat : {&stats.active_requests, &stats.active_bytes, &stats.allocated_bytes}) {
            (stat->*reset)();
        }
    }

    void reset_accumulated_stats() override {
        previous->reset_accumulated_stats();
        reset_stats(&c10::CachingAllocator::Stat::reset_accumulated);
    }

    void reset_peak_stats() override {
        previous->reset_peak_stats();
        reset_stats(&c10::CachingAllocator::Stat::reset_peak);
    }

    // A graph holds Moorage's blocks through record_event, so these three concern only the others.
    void begin_allocate_to_pool(c10::MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
        previous->begin_allocate_to_pool(id, std::move(filter));
    }
    void end_allocate_to_pool(c10::MempoolId_t id) override { previous->end_allocate_to_pool(id); }
    void release_pool(c10::MempoolId_t id) override { previous->release_pool(id); }

    void copy_data(void *target, const void *source, size_t size) const override {
        default_copy_data(target, source, size);
    }
};

}  // namespace

extern "C" {

// Without `places_all`, only the tensors of `use` blocks go to Moorage.
const char *moorage_shim_hook_pinned(bool places_all) {
    return report_failure([&] {
        PinnedAllocator &allocator = PinnedAllocator::get();
        at::setHostAllocator(at::kCUDA, &allocator, 1);
        TORCH_CHECK(at::getHostAllocator(at::kCUDA) == &allocator,
                    "another library has replaced the pinned allocator, with a higher priority");
        if (places_all) allocator.is_installed = true;
    });
}

const char *moorage_shim_default_pinned_pool(const moorage_pool **pool) {
    return report_failure([&] { *pool = default_pinned_pool(); });
}
}

}  // namespace moorage_shim
