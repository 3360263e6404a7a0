// A std::pmr::memory_resource over a pool.

#ifndef MOORAGE_PMR_HPP
#define MOORAGE_PMR_HPP

#include <memory_resource>

#include "pool_or_default.hpp"

namespace moorage {

// Gives memory that the CPU can use at once. Any thread may use it.
//
// With a stream, freed memory is reused only after the work that the stream had at the free. Without
// one, that is after the work that any stream of the GPU had.
class memory_resource final : public std::pmr::memory_resource {
  public:
    // Uses the default pinned pool of the GPU that is current at each allocation.
    memory_resource() noexcept = default;

    // The pool and the stream must outlive it. Device memory is an error, since containers write to
    // what they allocate.
    explicit memory_resource(const moorage_pool *pool, const moorage_stream *stream = nullptr)
        : from_(pool), stream_(stream) {
        if (!moorage_memory_is_cpu_accessible(moorage::memory_type_of(pool))) {
            throw error(MOORAGE_INVALID, "a std::pmr resource needs memory that the CPU can reach, "
                                         "and this pool has device memory");
        }
    }

  private:
    // Even a request for no bytes must get an address.
    void *do_allocate(std::size_t size, std::size_t alignment) override {
        return from_.allocate(size == 0 ? 1 : size, alignment, nullptr);
    }

    void do_deallocate(void *address, std::size_t, std::size_t) noexcept override {
        from_.release(address, stream_);
    }

    // Another stream would fence other work, so the streams count too.
    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override {
#ifdef __cpp_rtti
        const auto *ours = dynamic_cast<const memory_resource *>(&other);
        return ours && from_ == ours->from_ && stream_ == ours->stream_;
#else
        return this == &other;
#endif
    }

    detail::pool_or_default<MOORAGE_KIND_PINNED> from_;
    const moorage_stream *stream_ = nullptr;
};

} // namespace moorage

#endif
