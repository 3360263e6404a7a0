// An allocator for Thrust and rocThrust.

#ifndef MOORAGE_THRUST_HPP
#define MOORAGE_THRUST_HPP

#include <thrust/device_ptr.h>
#include <thrust/device_reference.h>

#include "pool_or_default.hpp"

namespace moorage {

// For thrust::device_vector, and for an algorithm's temporary storage. Its pointers are device_ptrs,
// from which Thrust knows to work on the device.
//
// New memory has no work on it, since a container fills it on the default stream. With a stream,
// freed memory is reused only after the work that the stream had at the free. Without one, that is
// after the work that any stream of the GPU had.
template <class T> class thrust_allocator {
  public:
    using value_type = T;
    using pointer = thrust::device_ptr<T>;
    using const_pointer = thrust::device_ptr<const T>;
    using reference = thrust::device_reference<T>;
    using const_reference = thrust::device_reference<const T>;
    using size_type = std::size_t;
    using difference_type = std::ptrdiff_t;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;
    template <class U> struct rebind {
        using other = thrust_allocator<U>;
    };

    // Uses the default device pool of the GPU that is current at each allocation.
    thrust_allocator() noexcept = default;

    // The pool and the stream must outlive it. Pageable memory is an error.
    explicit thrust_allocator(const moorage_pool *pool, const moorage_stream *stream = nullptr)
        : from_(pool), stream_(stream) {
        if (moorage::memory_type_of(pool).kind == MOORAGE_KIND_HOST) {
            throw error(MOORAGE_INVALID, "Thrust needs memory that kernels can reach, "
                                         "and this pool has pageable memory");
        }
    }

    template <class U>
    MOORAGE_HOST_DEVICE thrust_allocator(const thrust_allocator<U> &other) noexcept
        : from_(other.from_), stream_(other.stream_) {}

    // Thrust keeps temporaries of any type in what an allocator of char gives.
    pointer allocate(size_type count) {
        constexpr std::size_t least = alignof(std::max_align_t);
        const std::size_t alignment = alignof(T) > least ? alignof(T) : least;
        void *address = from_.allocate(detail::bytes_of<T>(count), alignment, nullptr);
        return pointer(static_cast<T *>(address));
    }

    void deallocate(pointer address, size_type) noexcept { from_.release(address.get(), stream_); }

    template <class U>
    MOORAGE_HOST_DEVICE bool operator==(const thrust_allocator<U> &other) const noexcept {
        return from_ == other.from_ && stream_ == other.stream_;
    }
    template <class U>
    MOORAGE_HOST_DEVICE bool operator!=(const thrust_allocator<U> &other) const noexcept {
        return !(*this == other);
    }

  private:
    template <class> friend class thrust_allocator;

    detail::pool_or_default<MOORAGE_KIND_DEVICE> from_;
    const moorage_stream *stream_ = nullptr;
};

} // namespace moorage

#endif
