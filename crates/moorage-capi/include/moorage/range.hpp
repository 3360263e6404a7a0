// The range allocator.

#ifndef MOORAGE_RANGE_HPP
#define MOORAGE_RANGE_HPP

#include <vector>

#include "core.hpp"

namespace moorage {

// Places ranges of offsets in memory that you manage. Each method is the C function of its name.
class range_allocator : public handle<moorage_range, moorage_range_destroy> {
  public:
    // If a block moved, the old one is still allocated, for you to copy and free.
    struct placed {
        uint64_t offset;
        bool moved;
    };

    range_allocator() noexcept = default;
    explicit range_allocator(uint64_t limit) : range_allocator(0, limit) {}
    range_allocator(uint64_t start, uint64_t limit)
        : handle(detail::output_of<moorage_range *>(moorage_range_create_over, start, limit)) {}

    [[nodiscard]] uint64_t alloc(uint64_t size, uint64_t alignment = 1) {
        return detail::output_of<uint64_t>(moorage_range_alloc, get(), size, alignment);
    }
    void alloc_at(uint64_t offset, uint64_t size) {
        moorage::check(moorage_range_alloc_at(get(), offset, size));
    }
    [[nodiscard]] placed realloc(uint64_t offset, uint64_t size, uint64_t alignment = 1) {
        placed block{};
        moorage::check(
            moorage_range_realloc(get(), offset, size, alignment, &block.offset, &block.moved));
        return block;
    }
    void resize(uint64_t offset, uint64_t size) {
        moorage::check(moorage_range_resize(get(), offset, size));
    }
    void split_off(uint64_t offset, uint64_t size) {
        moorage::check(moorage_range_split_off(get(), offset, size));
    }
    void join(uint64_t lower, uint64_t higher) {
        moorage::check(moorage_range_join(get(), lower, higher));
    }

    // As moorage_range_release, and with a size as moorage_range_release_part.
    void free(uint64_t offset) { moorage::check(moorage_range_release(get(), offset)); }
    void free(uint64_t offset, uint64_t size) {
        moorage::check(moorage_range_release_part(get(), offset, size));
    }

    // These two are not const, since the first look-up by offset builds an index.
    uint64_t size(uint64_t offset) {
        return detail::output_of<uint64_t>(moorage_range_size, get(), offset);
    }
    uint64_t room(uint64_t offset) {
        return detail::output_of<uint64_t>(moorage_range_room, get(), offset);
    }

    uint64_t limit() const noexcept { return moorage_range_limit(get()); }
    uint64_t allocated() const noexcept { return moorage_range_allocated(get()); }
    std::vector<moorage_hole> holes() const {
        std::vector<moorage_hole> all(
            detail::output_of<std::size_t>(moorage_range_holes, get(), nullptr, std::size_t{0}));
        detail::output_of<std::size_t>(moorage_range_holes, get(), all.data(), all.size());
        return all;
    }

    void set_limit(uint64_t end) { moorage::check(moorage_range_set_limit(get(), end)); }
    void add_span(uint64_t offset, uint64_t count) {
        moorage::check(moorage_range_add_span(get(), offset, count));
    }
    void remove_span(uint64_t offset) { moorage::check(moorage_range_remove_span(get(), offset)); }
    void cut_out(uint64_t offset) { moorage::check(moorage_range_cut_out(get(), offset)); }
    void move_main(uint64_t start) { moorage::check(moorage_range_move_main(get(), start)); }
};

} // namespace moorage

#endif
