// Memory resources for cuda::mr and RMM. It needs CCCL 3.2 or later, and the CUDA runtime.

#ifndef MOORAGE_CUDA_MR_HPP
#define MOORAGE_CUDA_MR_HPP

#include <cuda/std/version>
#if CCCL_VERSION < 3002000
#error "moorage/cuda_mr.hpp needs CCCL 3.2 or later. Put RMM's copy of it first on the include path."
#endif

#include <cuda/memory_resource>
#include <cuda/stream>

#include "cuda_streams.hpp"
#include "pool_or_default.hpp"

namespace moorage {

// Allocates one MOORAGE_KIND of a CUDA pool, in the order of raw streams. Null is the default stream.
// Copies are cheap, and any thread may use one.
template <uint32_t Kind> class cuda_resource {
    static_assert(Kind != MOORAGE_KIND_HOST, "kernels cannot reach pageable memory");
    static constexpr bool is_host_accessible = Kind != MOORAGE_KIND_DEVICE;
    static constexpr std::size_t default_alignment = cuda::mr::default_cuda_malloc_alignment;

  public:
    using default_queries = std::conditional_t<
        is_host_accessible,
        cuda::mr::properties_list<cuda::mr::device_accessible, cuda::mr::host_accessible>,
        cuda::mr::properties_list<cuda::mr::device_accessible>>;

    // Uses the default pool of the GPU that is current at each allocation.
    cuda_resource() noexcept = default;

    // The pool must outlive every copy, and the memory that they gave.
    explicit cuda_resource(const moorage_pool *pool) : from_(pool) {
        const moorage_memory_type memory = moorage::memory_type_of(pool);
        if (memory.vendor != MOORAGE_VENDOR_CUDA || memory.kind != Kind) {
            throw error(MOORAGE_INVALID, "the pool must have CUDA memory of the resource's kind");
        }
    }

    // Device memory may have work of `stream` still on it. The CPU may write other kinds at once.
    [[nodiscard]] void *allocate(cuda::stream_ref stream, std::size_t size,
                                 std::size_t alignment = default_alignment) {
        if (is_host_accessible || size == 0) return allocate_sync(size, alignment);
        return from_.allocate(size, alignment, *wrapped(stream));
    }

    // Other streams get the bytes only after the work that `stream` has so far.
    void deallocate(cuda::stream_ref stream, void *address, std::size_t,
                    std::size_t = default_alignment) noexcept {
        if (!address) return;
        try {
            if (from_.try_release(address, *wrapped(stream)) == MOORAGE_OK) return;
        } catch (const std::exception &) {
            // A stream that cannot be fenced is still covered by a wait for its whole GPU.
        }
        from_.release(address, nullptr);
    }

    // As cudaMalloc: the bytes have no work on them.
    [[nodiscard]] void *allocate_sync(std::size_t size, std::size_t alignment = default_alignment) {
        return from_.allocate(size, alignment, nullptr);
    }

    // As cudaFree: the bytes are reused only after the work that any stream has so far.
    void deallocate_sync(void *address, std::size_t, std::size_t = default_alignment) noexcept {
        from_.release(address, nullptr);
    }

    // Equal ones free each other's memory. All default ones are equal, as are those of one pool.
    bool operator==(const cuda_resource &other) const noexcept { return from_ == other.from_; }
    bool operator!=(const cuda_resource &other) const noexcept { return !(*this == other); }

    friend constexpr void get_property(const cuda_resource &, cuda::mr::device_accessible) noexcept {}

  private:
    detail::cuda_streams::shared_stream wrapped(cuda::stream_ref stream) const {
        return detail::cuda_streams::instance().wrap(stream.get(),
                                                     moorage::memory_type_of(from_.pool()).device);
    }

    detail::pool_or_default<Kind> from_;
};

template <uint32_t Kind, std::enable_if_t<Kind != MOORAGE_KIND_DEVICE, int> = 0>
constexpr void get_property(const cuda_resource<Kind> &, cuda::mr::host_accessible) noexcept {}

using cuda_device_resource = cuda_resource<MOORAGE_KIND_DEVICE>;
using cuda_pinned_resource = cuda_resource<MOORAGE_KIND_PINNED>;
using cuda_managed_resource = cuda_resource<MOORAGE_KIND_MANAGED>;

} // namespace moorage

#endif
