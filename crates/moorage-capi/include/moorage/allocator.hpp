// Standard-library allocators over pools.

#ifndef MOORAGE_ALLOCATOR_HPP
#define MOORAGE_ALLOCATOR_HPP

#include <type_traits>

#include "core.hpp"

namespace moorage {

// The pool of one MOORAGE_KIND of the best device, which MOORAGE_DEVICE can name. It lasts as long
// as the process, so that no destructor calls a driver that has shut down.
template <uint32_t Kind> const moorage_pool *default_pool() {
    static const moorage_pool *const pool = [] {
        moorage_device *device = nullptr;
        moorage_source *source = nullptr;
        moorage_pool *made = nullptr;
        moorage_status status = moorage_device_open(nullptr, &device);
        if (status == MOORAGE_OK) status = moorage_source_create(device, Kind, &source);
        if (status == MOORAGE_OK) status = moorage_pool_create(source, nullptr, &made);
        moorage_source_destroy(source);
        moorage_device_destroy(device);
        moorage::check(status);
        return made;
    }();
    return pool;
}

// Allocates from a pool, by default the one of its kind. The pool and the stream must outlive it.
//
// With a stream, freed memory is reused only after the work that the stream had at the free.
// Without one, finish your work on the memory before you free it.
template <class T, uint32_t Kind> class allocator {
  public:
    using value_type = T;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;
    template <class U> struct rebind {
        using other = allocator<U, Kind>;
    };

    allocator() : allocator(default_pool<Kind>()) {}
    explicit allocator(const moorage_pool *pool, const moorage_stream *stream = nullptr) noexcept
        : pool_(pool), stream_(stream) {}
    template <class U>
    allocator(const allocator<U, Kind> &other) noexcept : allocator(other.pool(), other.stream()) {}

    T *allocate(std::size_t count) {
        // The CPU uses other kinds at once, so they must not inherit work from the stream.
        const moorage_stream *in_order = Kind == MOORAGE_KIND_DEVICE ? stream_ : nullptr;
        void *address = nullptr;
        moorage::check(moorage_pool_malloc(pool_, detail::bytes_of<T>(count), alignof(T), in_order,
                                           0, &address));
        return static_cast<T *>(address);
    }

    // If the stream has failed, the memory stays out of use until the pool ends.
    void deallocate(T *address, std::size_t) noexcept {
        moorage_pool_release(pool_, address, stream_);
    }

    const moorage_pool *pool() const noexcept { return pool_; }
    const moorage_stream *stream() const noexcept { return stream_; }

    template <class U> bool operator==(const allocator<U, Kind> &other) const noexcept {
        return pool_ == other.pool() && stream_ == other.stream();
    }
    template <class U> bool operator!=(const allocator<U, Kind> &other) const noexcept {
        return !(*this == other);
    }

  private:
    const moorage_pool *pool_;
    const moorage_stream *stream_;
};

template <class T> using pinned_allocator = allocator<T, MOORAGE_KIND_PINNED>;

// Not for containers that construct their elements, since the CPU cannot reach the memory.
template <class T> using device_allocator = allocator<T, MOORAGE_KIND_DEVICE>;

} // namespace moorage

#endif
