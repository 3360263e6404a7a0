// An owning array for kernels.

#ifndef MOORAGE_ARRAY_HPP
#define MOORAGE_ARRAY_HPP

#include <cstdio>
#include <cstring>
#include <type_traits>

#include "allocator.hpp"
#include "buffer.hpp"

namespace moorage {

// Asks for an array that kernels on every stream may touch, with no call of use().
inline constexpr struct any_stream_t {
    explicit any_stream_t() = default;
} any_stream{};

// Release 0.1.0 laid the array out differently. This keeps the linker from mixing the two.
inline namespace v2 {

// Zeroed elements in any pool's memory. It moves and is never copied, and a moved-from one is empty.
//
// It runs no constructor or destructor: placement new and its undoing are the caller's. Kernels can
// call get() and size() on an array that lies in memory which they reach.
template <class T> class array {
  public:
    array() noexcept = default;

    // The CPU zeroes memory that it can reach, at once, and `stream` may then be null. Device memory
    // is zeroed in the order of `stream`.
    array(const moorage_pool *pool, std::size_t count, const moorage_stream *stream = nullptr)
        : buffer_(alloc_zeroed(pool, detail::bytes_of<T>(count), stream)),
          elements_(static_cast<T *>(moorage_buffer_address(buffer_))), size_(count) {}

    // As above, but it blocks until device memory is zero. Its bytes are reused only after all the
    // work that the GPU had at its destruction, as after hipFree.
    array(any_stream_t, const moorage_pool *pool, std::size_t count,
          const moorage_stream *stream = nullptr)
        : array(pool, count, stream) {
        if (!detail::cpu_reaches(pool)) moorage::check(moorage_stream_synchronize(stream));
        is_for_any_stream_ = true;
    }

    // For any stream, in the default pinned pool, which both the CPU and kernels reach.
    explicit array(std::size_t count)
        : array(any_stream, moorage::default_pool<MOORAGE_KIND_PINNED>(), count) {}

    array(array &&other) noexcept { swap(other); }
    array &operator=(array &&other) noexcept {
        array(std::move(other)).swap(*this);
        return *this;
    }
    ~array() {
        if (is_for_any_stream_ && moorage_buffer_hold_for_device(buffer_) != MOORAGE_OK) {
            // Kernels may still touch the bytes, so they stay out of use.
            std::fprintf(stderr, "moorage: an array was not freed: %s\n", moorage_last_error());
        } else {
            moorage_buffer_free(buffer_);
        }
    }

    // The pointer for kernels. Launch them inside use(), unless the array is for any stream.
    MOORAGE_HOST_DEVICE T *get() const noexcept { return elements_; }
    MOORAGE_HOST_DEVICE std::size_t size() const noexcept { return size_; }
    moorage_buffer *buffer() const noexcept { return buffer_; }

    // Calls launch(get()) with `stream` ordered after earlier work, and fences what it enqueues.
    template <class Launch> void use(const moorage_stream *stream, Launch &&launch) {
        moorage::check(moorage_buffer_begin_use(buffer_, stream));
        try {
            launch(get());
        } catch (...) {
            moorage_buffer_end_use(buffer_, stream);
            throw;
        }
        moorage::check(moorage_buffer_end_use(buffer_, stream));
    }

    // Copies size() elements, and blocks until they have arrived.
    void upload(const T *elements, const moorage_stream *stream) {
        if (!buffer_) return;
        moorage::check(moorage_buffer_upload(buffer_, 0, elements, bytes_to_copy(), stream));
    }
    void download(T *elements, const moorage_stream *stream) const {
        if (!buffer_) return;
        moorage::check(moorage_buffer_download(buffer_, 0, elements, bytes_to_copy(), stream));
    }

  private:
    static moorage_buffer *alloc(const moorage_pool *pool, std::size_t bytes,
                                 const moorage_stream *stream, uint32_t flags) {
        return detail::output_of<moorage_buffer *>(moorage_pool_alloc, pool, bytes, alignof(T),
                                                   stream, flags);
    }

    static moorage_buffer *alloc_zeroed(const moorage_pool *pool, std::size_t bytes,
                                        const moorage_stream *stream) {
        if (!detail::cpu_reaches(pool)) return alloc(pool, bytes, stream, MOORAGE_ALLOC_ZEROED);
        // A fill on the stream would land over what the CPU writes next, and in a graph at every launch.
        try {
            return alloc(pool, bytes, nullptr, MOORAGE_ALLOC_ZEROED);
        } catch (const out_of_memory &) {
            if (!stream) throw;
        }
        // A full pool may still have bytes on which the stream has work, which is then waited for.
        moorage::buffer busy(alloc(pool, bytes, stream, 0));
        std::memset(busy.data(), 0, bytes);
        return busy.release();
    }

    std::size_t bytes_to_copy() const noexcept {
        static_assert(std::is_trivially_copyable_v<T>, "upload and download copy bare bytes");
        return size_ * sizeof(T);
    }

    void swap(array &other) noexcept {
        std::swap(buffer_, other.buffer_);
        std::swap(elements_, other.elements_);
        std::swap(size_, other.size_);
        std::swap(is_for_any_stream_, other.is_for_any_stream_);
    }

    // All zeros are an empty array, so an array's elements may have arrays as members.
    moorage_buffer *buffer_ = nullptr;
    // Copies of what the buffer knows, since a kernel cannot call the library.
    T *elements_ = nullptr;
    std::size_t size_ = 0;
    bool is_for_any_stream_ = false;
};

} // namespace v2

} // namespace moorage

#endif
