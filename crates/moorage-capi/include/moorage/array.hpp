// An owning array for kernels.

#ifndef MOORAGE_ARRAY_HPP
#define MOORAGE_ARRAY_HPP

#include <memory>
#include <type_traits>

#include "allocator.hpp"

namespace moorage {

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
