// Standard-library allocators over pools.

#ifndef MOORAGE_ALLOCATOR_HPP
#define MOORAGE_ALLOCATOR_HPP

#include <cstdio>
#include <type_traits>

#include "core.hpp"

namespace moorage {

inline moorage_memory_type memory_type_of(const moorage_pool *of) {
    return detail::output_of<moorage_memory_type>(moorage_pool_memory_type, of);
}

namespace detail {

// As moorage_memory_is_cpu_accessible, without a second call.
inline bool cpu_reaches(const moorage_pool *pool) { return memory_type_of(pool).kind != MOORAGE_KIND_DEVICE; }

// What keeps containers from touching memory that the CPU cannot reach.
template <uint32_t Kind> struct container_rules {};

template <> struct container_rules<MOORAGE_KIND_DEVICE> {
    // Thrust would take a plain pointer for the host's. It fails to compile on this incomplete type.
    using system_type = struct thrust_needs_the_allocator_in_moorage_thrust_hpp;

    template <class U, class... Arguments> [[noreturn]] void construct(U *, Arguments &&...) const {
        throw error(MOORAGE_UNSUPPORTED, "a container cannot construct elements in device memory; "
                                         "use moorage::array, or pinned or managed memory");
    }
};

} // namespace detail

// These worked differently inside in release 0.1.0. This keeps the linker from mixing the two.
inline namespace v2 {

// The process's pool of one MOORAGE_KIND, for the GPU that is current. See moorage_default_pool.
template <uint32_t Kind> const moorage_pool *default_pool() {
    return detail::output_of<const moorage_pool *>(moorage_default_pool, Kind);
}

// Allocates from a pool. The pool and the stream must outlive it.
//
// A default allocator has no pool, or a default one. With none it uses the GPU that is current at each
// allocate(). Default allocators with the same stream are equal, and each frees what another gave.
//
// With a stream, freed memory is reused only after the work that the stream had at the free. Without
// one, a default allocator frees as safely as cudaFree: see moorage_pool_release_after_device. Over a
// pool of your own, finish your work on the memory before you free it.
template <class T, uint32_t Kind> class allocator : public detail::container_rules<Kind> {
  public:
    using value_type = T;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;
    template <class U> struct rebind {
        using other = allocator<U, Kind>;
    };

    allocator() noexcept = default;
    explicit allocator(const moorage_pool *pool, const moorage_stream *stream = nullptr) noexcept
        : pool_(pool), stream_(stream) {}
    template <class U>
    allocator(const allocator<U, Kind> &other) noexcept : allocator(other.pool_, other.stream_) {}

    T *allocate(std::size_t count) {
        constexpr bool is_for_cpu = Kind != MOORAGE_KIND_DEVICE;
        if (is_for_cpu && pool_ && !detail::cpu_reaches(pool_)) {
            throw error(MOORAGE_INVALID, "this allocator's kind is for the CPU, and its pool has device memory");
        }
        // The CPU uses its memory at once, so that must not inherit work from the stream.
        const moorage_stream *in_order = is_for_cpu ? nullptr : stream_;
        const std::size_t bytes = detail::bytes_of<T>(count);
        void *address = nullptr;
        moorage::check(pool_ ? moorage_pool_malloc(pool_, bytes, alignof(T), in_order, 0, &address)
                             : moorage_default_malloc(Kind, bytes, alignof(T), in_order, &address));
        return static_cast<T *>(address);
    }

    // Destructors call it, so a failure such as a double free is only written to stderr. The memory then
    // stays out of use until the pool ends.
    void deallocate(T *address, std::size_t) noexcept {
        if (release(address) != MOORAGE_OK) {
            std::fprintf(stderr, "moorage: deallocate failed: %s\n", moorage_last_error());
        }
    }

    // As deallocate(), but a failure throws.
    void deallocate_or_throw(T *address, std::size_t) { moorage::check(release(address)); }

    // The pool that allocate() would use now, or null if there is none.
    const moorage_pool *pool() const noexcept {
        const moorage_pool *current = pool_;
        if (!current) moorage_default_pool(Kind, &current);
        return current;
    }
    const moorage_stream *stream() const noexcept { return stream_; }

    template <class U> bool operator==(const allocator<U, Kind> &other) const noexcept {
        return stream_ == other.stream_ && (pool_ == other.pool_ || (is_default() && other.is_default()));
    }
    template <class U> bool operator!=(const allocator<U, Kind> &other) const noexcept {
        return !(*this == other);
    }

  private:
    template <class, uint32_t> friend class allocator;

    bool is_default() const noexcept { return !pool_ || moorage_pool_is_default(pool_); }

    moorage_status release(T *address) const noexcept {
        return is_default() ? moorage_default_release(address, stream_)
                            : moorage_pool_release(pool_, address, stream_);
    }

    const moorage_pool *pool_ = nullptr;
    const moorage_stream *stream_ = nullptr;
};

} // namespace v2

template <class T> using pinned_allocator = allocator<T, MOORAGE_KIND_PINNED>;

// Not for containers that construct their elements, since the CPU cannot reach the memory.
template <class T> using device_allocator = allocator<T, MOORAGE_KIND_DEVICE>;

// Calls the driver each time, for memory that needs an IPC handle, or to lie beneath a recycler of your
// own. See moorage_direct_malloc. Every failure throws a moorage::error, running out too.
template <class T, uint32_t Kind> struct direct_allocator : detail::container_rules<Kind> {
    using value_type = T;
    template <class U> struct rebind {
        using other = direct_allocator<U, Kind>;
    };

    direct_allocator() noexcept = default;
    template <class U> direct_allocator(const direct_allocator<U, Kind> &) noexcept {}

    T *allocate(std::size_t count) {
        // A size that overflows is refused as too large.
        const std::size_t most = std::numeric_limits<std::size_t>::max();
        const std::size_t bytes = count > most / sizeof(T) ? most : count * sizeof(T);
        void *address = nullptr;
        throw_unless_ok(moorage_direct_malloc(Kind, bytes, alignof(T), &address));
        return static_cast<T *>(address);
    }
    void deallocate(T *address, std::size_t) { throw_unless_ok(moorage_default_release(address, nullptr)); }

    template <class U> bool operator==(const direct_allocator<U, Kind> &) const noexcept { return true; }
    template <class U> bool operator!=(const direct_allocator<U, Kind> &) const noexcept { return false; }

  private:
    static void throw_unless_ok(moorage_status status) {
        if (status != MOORAGE_OK) throw error(status, moorage_last_error());
    }
};

template <class T> using direct_pinned_allocator = direct_allocator<T, MOORAGE_KIND_PINNED>;
template <class T> using direct_device_allocator = direct_allocator<T, MOORAGE_KIND_DEVICE>;

} // namespace moorage

#endif
