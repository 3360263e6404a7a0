// Moorage for C++17: standard-library allocators over pools, and an owning array.

#ifndef MOORAGE_HPP
#define MOORAGE_HPP

#include <cstddef>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>
#include <type_traits>

#include "moorage.h"

namespace moorage {

// Any failure but running out of memory.
class error : public std::runtime_error {
  public:
    error(moorage_status status, const char *cause) : std::runtime_error(cause), status_(status) {}
    moorage_status status() const noexcept { return status_; }

  private:
    moorage_status status_;
};

// A std::bad_alloc that has the pool's figures in what().
class out_of_memory : public std::bad_alloc {
  public:
    explicit out_of_memory(const char *cause) : cause_(cause) {}
    const char *what() const noexcept override { return cause_.what(); }

  private:
    std::runtime_error cause_;
};

// Calls here name the namespace, or they would also find a global check() of the user's.
inline void check(moorage_status status) {
    if (status == MOORAGE_OUT_OF_MEMORY) throw out_of_memory(moorage_last_error());
    if (status != MOORAGE_OK) throw error(status, moorage_last_error());
}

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

namespace detail {

template <class T> std::size_t bytes_of(std::size_t count) {
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(T)) {
        throw std::bad_array_new_length();
    }
    return count * sizeof(T);
}

} // namespace detail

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

// Zeroed elements in any pool's memory. It moves and is never copied, and a moved-from one is empty.
template <class T> class array {
    static_assert(std::is_trivially_copyable_v<T>, "no constructor or destructor is run");

  public:
    array() noexcept = default;

    // `stream` zeroes them. It may be null if the CPU can reach the memory.
    array(const moorage_pool *pool, std::size_t count, const moorage_stream *stream = nullptr) {
        moorage_buffer *buffer = nullptr;
        moorage::check(moorage_pool_alloc(pool, detail::bytes_of<T>(count), alignof(T), stream,
                                          MOORAGE_ALLOC_ZEROED, &buffer));
        buffer_.reset(buffer);
    }

    // The pointer for kernels. Launch them inside use().
    T *get() const noexcept { return static_cast<T *>(moorage_buffer_address(buffer_.get())); }
    std::size_t size() const noexcept { return moorage_buffer_size(buffer_.get()) / sizeof(T); }
    moorage_buffer *buffer() const noexcept { return buffer_.get(); }

    // Calls launch(get()) with `stream` ordered after earlier work, and fences what it enqueues.
    template <class Launch> void use(const moorage_stream *stream, Launch &&launch) {
        moorage::check(moorage_buffer_begin_use(buffer(), stream));
        try {
            launch(get());
        } catch (...) {
            moorage_buffer_end_use(buffer(), stream);
            throw;
        }
        moorage::check(moorage_buffer_end_use(buffer(), stream));
    }

    // Copies size() elements, and blocks until they have arrived.
    void upload(const T *elements, const moorage_stream *stream) {
        if (!buffer_) return;
        moorage::check(moorage_buffer_upload(buffer(), 0, elements, size() * sizeof(T), stream));
    }
    void download(T *elements, const moorage_stream *stream) const {
        if (!buffer_) return;
        moorage::check(moorage_buffer_download(buffer(), 0, elements, size() * sizeof(T), stream));
    }

  private:
    struct release {
        void operator()(moorage_buffer *buffer) const noexcept { moorage_buffer_free(buffer); }
    };
    std::unique_ptr<moorage_buffer, release> buffer_;
};

} // namespace moorage

#endif
