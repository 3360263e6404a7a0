// CPU tensors. Those that no pool is meant for go to the allocator that PyTorch had before.
#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "blocks.hpp"

namespace moorage_shim {
namespace {

// What PyTorch's vector code counts on.
constexpr size_t cpu_alignment = 64;

const moorage_pool *default_cpu_pool() {
    static const moorage_pool *pool = new_pool("host", MOORAGE_KIND_HOST, {.alignment = cpu_alignment});
    return pool;
}

struct CpuAllocator final : c10::Allocator {
    c10::Allocator *const previous = c10::GetCPUAllocator();
    std::atomic<bool> is_installed = false;

    static CpuAllocator &get() {
        static CpuAllocator &allocator = *new CpuAllocator;
        return allocator;
    }

    static void release(void *address) {
        if (std::optional<Block> block = forget(address)) {
            c10::profiledCPUMemoryReporter().Delete(address);
            moorage_buffer_free(block->buffer);
        } else if (address) {
            // It came through raw_allocate, which keeps no deleter.
            get().previous->raw_deallocate(address);
        }
    }

    c10::DataPtr allocate(size_t size) override {
        const moorage_pool *pool = chosen_pool([](const moorage_memory_type &memory) {
            return memory.kind == MOORAGE_KIND_HOST || memory.kind == MOORAGE_KIND_PINNED;
        });
        if (!pool && is_installed && !is_forked()) pool = default_cpu_pool();
        if (!pool || size == 0) return previous->allocate(size);

        moorage_buffer *buffer = nullptr;
        moorage_status status = moorage_shim::allocate(pool, size, cpu_alignment, nullptr, &buffer);
        if (status == MOORAGE_OUT_OF_MEMORY) c10::profiledCPUMemoryReporter().OutOfMemory(size);
        check(status);
        void *address = remember({buffer, size});
        c10::profiledCPUMemoryReporter().New(address, size);
        return {address, address, release, c10::Device(c10::kCPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void *target, const void *source, size_t size) const override {
        default_copy_data(target, source, size);
    }
};

}  // namespace

extern "C" {

// Without `places_all`, only the tensors of `use` blocks go to Moorage.
const char *moorage_shim_hook_cpu(bool places_all) {
    return report_failure([&] {
        CpuAllocator &allocator = CpuAllocator::get();
        c10::SetCPUAllocator(&allocator, 1);
        TORCH_CHECK(c10::GetCPUAllocator() == &allocator,
                    "another library has replaced the CPU allocator, with a higher priority");
        if (places_all) allocator.is_installed = true;
    });
}

c10::Allocator *moorage_shim_cpu_allocator() { return &CpuAllocator::get(); }

const char *moorage_shim_default_cpu_pool(const moorage_pool **pool) {
    return report_failure([&] { *pool = default_cpu_pool(); });
}
}

}  // namespace moorage_shim
