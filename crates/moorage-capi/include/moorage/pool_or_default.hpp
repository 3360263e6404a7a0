// What pmr.hpp, cuda_mr.hpp and thrust.hpp allocate from. Nothing here is for users.

#ifndef MOORAGE_POOL_OR_DEFAULT_HPP
#define MOORAGE_POOL_OR_DEFAULT_HPP

#include <cstdio>

#include "allocator.hpp"

namespace moorage::detail {

// A pool, or else the default pool of one MOORAGE_KIND of whichever GPU is current.
//
// The libraries that it serves cannot say when their work is over. So unlike in `allocator`, a free with
// no stream is as safe as cudaFree for any pool.
template <uint32_t DefaultKind> class pool_or_default {
  public:
    pool_or_default() noexcept = default;
    explicit pool_or_default(const moorage_pool *pool) noexcept : pool_(pool) {}

    // The one that allocate() would use now.
    const moorage_pool *pool() const { return pool_ ? pool_ : moorage::default_pool<DefaultKind>(); }

    void *allocate(std::size_t size, std::size_t alignment, const moorage_stream *stream) const {
        return output_of<void *>(moorage_pool_malloc, pool(), size, alignment, stream, 0U);
    }

    moorage_status try_release(void *address, const moorage_stream *stream) const noexcept {
        if (!pool_) return moorage_default_release(address, stream);
        return stream ? moorage_pool_release(pool_, address, stream)
                      : moorage_pool_release_after_device(pool_, address);
    }

    // Destructors call it, so a failure is only written to stderr.
    void release(void *address, const moorage_stream *stream) const noexcept {
        if (try_release(address, stream) != MOORAGE_OK) {
            std::fprintf(stderr, "moorage: deallocate failed: %s\n", moorage_last_error());
        }
    }

    MOORAGE_HOST_DEVICE bool operator==(const pool_or_default &other) const noexcept {
        return pool_ == other.pool_;
    }

  private:
    const moorage_pool *pool_ = nullptr;
};

} // namespace moorage::detail

#endif
