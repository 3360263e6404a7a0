// CUDA tensors. What this does not override, its base class refuses with an error.
#include <c10/core/StorageImpl.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "cuda_stats.hpp"
#include "streams.hpp"

namespace moorage_shim {
namespace {

namespace pluggable = torch::cuda::CUDAPluggableAllocator;

// That of cudaMalloc.
constexpr size_t cuda_alignment = 256;

struct Gpu {
    std::once_flag making;
    // Null until it is needed, since making it gives the GPU a context.
    std::atomic<const moorage_pool *> pool = nullptr;
    std::atomic<double> fraction = 1;
    CudaStats stats;

    static Gpu &at(c10::DeviceIndex index) {
        static auto &all = *new std::array<Gpu, C10_COMPILE_TIME_MAX_GPUS>;
        return all.at(index);
    }
};

const moorage_pool *default_cuda_pool(c10::DeviceIndex index) {
    Gpu &gpu = Gpu::at(index);
    std::call_once(gpu.making, [&] {
        gpu.pool = new_pool(c10::str("cuda:", +index), MOORAGE_KIND_DEVICE, {.alignment = cuda_unit});
    });
    return gpu.pool;
}

const moorage_pool *chosen_cuda_pool(int index) {
    return chosen_pool([index](const moorage_memory_type &memory) {
        bool is_of_gpu = memory.kind == MOORAGE_KIND_DEVICE || memory.kind == MOORAGE_KIND_MANAGED;
        return is_of_gpu && int(memory.device) == index;
    });
}

// A null `pool` is the default one.
void *allocate_on(CUDAStream stream, size_t size, const moorage_pool *pool) {
    if (size == 0) return nullptr;
    c10::DeviceIndex index = stream.device_index();
    Gpu &gpu = Gpu::at(index);
    Capturing capturing = Streams::of(index).capturing(stream);
    // An external stream may be gone by the time of the free, so it gets bytes with no work on them.
    StreamHandle handle = capturing ? capturing.handle
                          : is_external(stream) ? nullptr
                                                : Streams::of(index).handle(stream);
    Block block{.size = size, .stream = stream, .capture = capturing.id, .is_of_default_pool = !pool};
    if (!pool) pool = default_cuda_pool(index);
    moorage_status status = allocate(pool, size, cuda_alignment, handle.get(), &block.buffer);
    if (status == MOORAGE_OUT_OF_MEMORY) gpu.stats.count_refusal(size, stream.device());
    // Libraries look for these first words.
    TORCH_CHECK_WITH(OutOfMemoryError, status != MOORAGE_OUT_OF_MEMORY,
                     "CUDA out of memory. Tried to allocate ", c10::CachingAllocator::format_size(size),
                     " on GPU ", +index, ". Moorage: ", moorage_last_error());
    check(status);
    // The graph must hold it even if it outlives the capture.
    if (capturing) check(moorage_buffer_hold_for_stream(block.buffer, handle.get()));
    gpu.stats.count(block, 1, gpu.pool, moorage_buffer_address(block.buffer));
    return remember(std::move(block));
}

void free_behind_its_work(const Block &block) {
    CUDAStream own(*block.stream), current = c10::cuda::getCurrentCUDAStream(own.device_index());
    Streams &streams = Streams::of(own.device_index());
    bool may_be_gone = is_external(own) && own != current;
    Capturing capturing = may_be_gone ? Capturing{} : streams.capturing(own);
    bool is_temporary = capturing && block.capture == capturing.id;
    // A backward pass's graph drops what the forward pass's has saved.
    if (capturing && block.capture != 0 && !is_temporary) {
        check(moorage_buffer_pass_to_capture(block.buffer, capturing.handle.get(), &is_temporary));
    }
    // A graph's output is used on any stream, with no record_stream.
    bool has_unknown_streams = block.capture != 0 ? !is_temporary : is_external(own);
    if (capturing) {
        hold_for_graph(block.buffer, capturing.handle.get());
    } else {
        if (!has_unknown_streams) {
            check_hold(moorage_buffer_hold_for_stream(block.buffer, streams.handle(own).get()));
        }
        // Code that drops a tensor inside a capture has most likely used it there.
        if (Capturing around = streams.capturing(current)) hold_for_graph(block.buffer, around.handle.get());
    }
    for (c10::Stream other : block.other_streams) WorkSoFar(CUDAStream(other)).hold(block.buffer);
    if (has_unknown_streams) return check(moorage_buffer_free_after_device(block.buffer));
    moorage_buffer_free(block.buffer);
}

void release_cuda(void *address) {
    std::optional<Block> block = forget(address);
    if (!block || is_forked()) return;
    Gpu &gpu = Gpu::at(block->stream->device_index());
    gpu.stats.count(*block, -1, gpu.pool, address);
    try {
        free_behind_its_work(*block);
    } catch (const c10::Error &) {
        // Nobody knows when its work ends, so it is never reused. The stream's next call reports why.
    }
}

struct CudaAllocator final : pluggable::CUDAPluggableAllocator {
    CudaAllocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

    std::string name() override { return "moorage"; }

    c10::DataPtr allocate(size_t size) override {
        CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        void *address = allocate_on(stream, size, chosen_cuda_pool(stream.device_index()));
        return {address, address, release_cuda, stream.device()};
    }

    // These make no tensors, so no chosen pool is meant for them.
    void *raw_alloc(size_t size) override {
        return allocate_on(c10::cuda::getCurrentCUDAStream(), size, nullptr);
    }
    void *raw_alloc_with_stream(size_t size, cudaStream_t raw) override {
        CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        if (raw != stream.stream()) stream = c10::cuda::getStreamFromExternal(raw, stream.device_index());
        return allocate_on(stream, size, nullptr);
    }
    void raw_delete(void *address) override { release_cuda(address); }
    c10::DeleterFnPtr raw_deleter() const override { return release_cuda; }

    void recordStream(const c10::DataPtr &data, CUDAStream stream) override {
        if (data.get_deleter() != release_cuda) return;
        visit(data.get(), [&](Block &block) {
            auto &others = block.other_streams;
            if (stream.unwrap() != block.stream && std::ranges::count(others, stream.unwrap()) == 0) {
                others.push_back(stream);
            }
        });
    }

    void *getBaseAllocation(void *address, size_t *size) override {
        void *base = nullptr;
        visit(address, [&](Block &block) {
            base = moorage_buffer_address(block.buffer);
            if (size) *size = block.size;
        });
        TORCH_CHECK(base, "Moorage: no tensor has the address ", address);
        return base;
    }

    // With an id, a MemPool is being destroyed, which is no reason to wait for the GPU.
    void emptyCache(c10::MempoolId_t id) override {
        for (c10::DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
            const moorage_pool *pool = Gpu::at(index).pool;
            if (!pool || Streams::of(index).has_captures()) continue;
            // PyTorch's own allocator waits too, and so gives back what was dropped during work.
            if (id == c10::MempoolId_t{0, 0} && figures_of(pool).pending > 0) {
                c10::cuda::CUDAGuard on_gpu(index);
                c10::cuda::device_synchronize();
                Streams::of(index).synchronize();
            }
            trim(pool);
        }
    }

    // cuDNN sizes its workspace by this.
    void cacheInfo(c10::DeviceIndex index, size_t *largest) override {
        const moorage_pool *pool = default_cuda_pool(index);
        moorage_stats figures = figures_of(pool);
        size_t limit = moorage_pool_limit(pool), room = limit - std::min(limit, figures.reserved);
        if (*largest == 0) *largest = std::min(getMemoryInfo(index).first, room);
        *largest = std::max(*largest, figures.largest_gap);
    }

    double getMemoryFraction(c10::DeviceIndex index) override { return Gpu::at(index).fraction; }

    void setMemoryFraction(double fraction, c10::DeviceIndex index) override {
        TORCH_CHECK(0 <= fraction && fraction <= 1, "a memory fraction is from 0 to 1, not ", fraction);
        size_t limit = fraction < 1 ? size_t(fraction * getMemoryInfo(index).second) : SIZE_MAX;
        WithoutInterpreter others_may_run;
        check(moorage_pool_set_limit(default_cuda_pool(index), limit, nullptr));
        Gpu::at(index).fraction = fraction;
    }

    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
        return Gpu::at(index).stats.get(Gpu::at(index).pool);
    }
    void resetAccumulatedStats(c10::DeviceIndex index) override { Gpu::at(index).stats.reset_totals(); }
    void resetPeakStats(c10::DeviceIndex index) override {
        // That notes what has gone back since the last allocation.
        getDeviceStats(index);
        Gpu::at(index).stats.reset_peaks();
    }

    void beginAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t id,
                             std::function<bool(cudaStream_t)> filter) override {
        Streams::of(index).begin_route(id, std::move(filter), c10::cuda::getCurrentCUDAStream(index));
    }
    void endAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t id) override {
        Streams::of(index).end_route(id);
    }
    void createOrIncrefPool(c10::DeviceIndex index, c10::MempoolId_t id,
                            std::shared_ptr<CUDAAllocator> allocator) override {
        TORCH_CHECK_NOT_IMPLEMENTED(!allocator, "after moorage.torch.install, a MemPool cannot have an ",
                                    "allocator of its own; use moorage.torch.use");
        Streams::of(index).retain_graph_pool(id);
    }
    void releasePool(c10::DeviceIndex index, c10::MempoolId_t id) override {
        Streams::of(index).release_graph_pool(id);
    }
    int getPoolUseCount(c10::DeviceIndex index, c10::MempoolId_t id) override {
        return Streams::of(index).uses_of_graph_pool(id);
    }
    // A MemPool has no memory of its own here, so there is nothing to share out or to split.
    void setUseOnOOM(c10::DeviceIndex, c10::MempoolId_t, bool) override {}
    void setNoSplit(c10::DeviceIndex, c10::MempoolId_t) override {}

    // The runtime's peer access does not cover mapped pages.
    void enablePeerAccess(c10::DeviceIndex user, c10::DeviceIndex owner) override {
        CUDAPluggableAllocator::enablePeerAccess(user, owner);
        const moorage_pool *pool = default_cuda_pool(owner);
        moorage_device *peer = nullptr;
        check(moorage_device_open(c10::str("cuda:", +user).c_str(), &peer));
        moorage_status status = moorage_pool_grant_access(pool, peer);
        moorage_device_destroy(peer);
        check(status);
    }

    // Only the peer form copies pages that were not opened to the other GPU, but no graph can capture it.
    cudaError_t memcpyAsync(void *target, int target_gpu, const void *source, int source_gpu, size_t size,
                            cudaStream_t stream, bool has_peer_access) override {
        if (target_gpu == source_gpu || (has_peer_access && Streams::of(source_gpu).has_captures())) {
            return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
        }
        return cudaMemcpyPeerAsync(target, target_gpu, source, source_gpu, size, stream);
    }

    static moorage_stats figures_of(const moorage_pool *pool) {
        moorage_stats figures = {.struct_size = sizeof figures};
        check(moorage_pool_stats(pool, &figures));
        return figures;
    }
};

}  // namespace

extern "C" {

const char *moorage_shim_install_cuda() {
    return report_failure([] {
        static auto &allocator = *new std::shared_ptr<CudaAllocator>(new CudaAllocator);
        pluggable::changeCurrentAllocator(allocator);
        // torch.accelerator asks this table.
        c10::SetAllocator(c10::kCUDA, allocator.get(), 1);
    });
}

const char *moorage_shim_default_cuda_pool(int index, const moorage_pool **pool) {
    return report_failure([&] { *pool = default_cuda_pool(index); });
}

// A resize would free the bytes of a tensor that is on loan, though its storage is kept.
void moorage_shim_fix_size(c10::StorageImpl *storage) { storage->set_resizable(false); }

// These two serve a MemPool of PyTorch's own allocator, which places tensors in the segments itself.
void *moorage_shim_allocate_segment(size_t size, int index, cudaStream_t) {
    moorage_buffer *buffer = nullptr;
    moorage_status status = allocate(chosen_cuda_pool(index), size, cuda_unit, nullptr, &buffer);
    // PyTorch then frees what it has cached, and tries again.
    if (status == MOORAGE_OUT_OF_MEMORY) return nullptr;
    check(status);
    return remember({buffer, size});
}

void moorage_shim_free_segment(void *address, size_t, int, cudaStream_t) {
    if (std::optional<Block> block = forget(address)) moorage_buffer_free_after_device(block->buffer);
}
}

}  // namespace moorage_shim
