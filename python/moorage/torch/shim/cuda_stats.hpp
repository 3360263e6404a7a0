// One GPU's figures, in the terms of torch.cuda.memory_stats.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <mutex>

#include "blocks.hpp"

namespace moorage_shim {

// PyTorch rounds each tensor up to this, and counts those up to a MiB as small.
constexpr size_t cuda_unit = 512;
constexpr size_t largest_small = 1 << 20;

class CudaStats {
    using Stats = c10::CachingDeviceAllocator::DeviceStats;
    using Stat = c10::CachingAllocator::Stat;
    using StatArray = c10::CachingAllocator::StatArray;

public:
    // `sign` is 1 for a block that was allocated and -1 for one that was freed. `pool` is the default one.
    void count(const Block &block, int sign, const moorage_pool *pool, void *address) {
        int64_t rounded = (block.size + cuda_unit - 1) / cuda_unit * cuda_unit;
        bool is_small = block.size <= largest_small;
        std::unique_lock held(lock_);
        add(stats_.allocation, sign, is_small);
        add(stats_.active, sign, is_small);
        add(stats_.allocated_bytes, sign * rounded, is_small);
        add(stats_.active_bytes, sign * rounded, is_small);
        add(stats_.requested_bytes, sign * int64_t(block.size), is_small);
        if (!block.is_of_default_pool) in_other_pools_ += sign * rounded;
        count_reserved(pool);
        size_t allocated = stats_.allocated_bytes[0].current, reserved = stats_.reserved_bytes[0].current;
        held.unlock();
        c10::reportMemoryUsageToProfiler(address, sign * rounded, allocated, reserved,
                                         block.stream->device());
    }

    void count_refusal(size_t size, c10::Device gpu) {
        std::unique_lock held(lock_);
        ++stats_.num_ooms;
        size_t allocated = stats_.allocated_bytes[0].current, reserved = stats_.reserved_bytes[0].current;
        held.unlock();
        c10::reportOutOfMemoryToProfiler(size, allocated, reserved, gpu);
    }

    Stats get(const moorage_pool *pool) {
        std::lock_guard held(lock_);
        count_reserved(pool);
        return stats_;
    }

    void reset_peaks() { reset(&Stat::reset_peak); }

    void reset_totals() {
        reset(&Stat::reset_accumulated);
        std::lock_guard held(lock_);
        stats_.num_ooms = stats_.num_device_alloc = stats_.num_device_free = 0;
    }

private:
    // The first place of an array is for all sizes, the second for small ones and the third for large.
    static void add(StatArray &array, int64_t change, bool is_small) {
        for (Stat *stat : {&array[0], &array[is_small ? 1 : 2]}) {
            change > 0 ? stat->increase(change) : stat->decrease(-change);
        }
    }

    void count_reserved(const moorage_pool *pool) {
        int64_t reserved = moorage_pool_reserved(pool) + in_other_pools_;
        int64_t change = reserved - stats_.reserved_bytes[0].current;
        add(stats_.reserved_bytes, change, false);
        stats_.num_device_alloc += change > 0;
        stats_.num_device_free += change < 0;
    }

    void reset(void (Stat::*reset_one)()) {
        std::lock_guard held(lock_);
        for (StatArray *array : {&stats_.allocation, &stats_.active, &stats_.allocated_bytes,
                                 &stats_.active_bytes, &stats_.requested_bytes, &stats_.reserved_bytes}) {
            for (Stat &stat : *array) (stat.*reset_one)();
        }
    }

    std::mutex lock_;
    Stats stats_ = {.max_split_size = -1};
    // The tensors of `use` blocks count as reserved, so that no less is reserved than allocated.
    int64_t in_other_pools_ = 0;
};

}  // namespace moorage_shim
