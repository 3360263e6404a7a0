// Buffers that many may read, and nobody may write.

#ifndef MOORAGE_FROZEN_HPP
#define MOORAGE_FROZEN_HPP

#include "loan.hpp"

namespace moorage {

// One holder of a read-only buffer. Streams, peers and the CPU read it side by side.
class frozen : public handle<moorage_frozen, moorage_frozen_free> {
  public:
    using handle::handle;

    frozen clone() const {
        return frozen(detail::output_of<moorage_frozen *>(moorage_frozen_clone, get()));
    }
    std::size_t holders() const noexcept { return moorage_frozen_holders(get()); }

    // For anything that only reads a buffer. It lasts as long as this holder.
    const moorage_buffer *view() const & noexcept { return moorage_frozen_buffer(get()); }
    void view() const && = delete;

    const void *address() const noexcept { return moorage_buffer_address(view()); }
    std::size_t size() const noexcept { return moorage_buffer_size(view()); }

    // These three are as a buffer's.
    template <class T = void> const T *const_data() const {
        return static_cast<const T *>(
            detail::output_of<const void *>(moorage_buffer_const_data, view()));
    }
    [[nodiscard]] read_guard read_on(const moorage_stream *on) const & {
        return read_guard(view(), on);
    }
    void read_on(const moorage_stream *) const && = delete;
    void download(std::size_t offset, void *to, std::size_t bytes, const moorage_stream *on) const {
        moorage::check(moorage_buffer_download(view(), offset, to, bytes, on));
    }

    // Waits for the last write, and lends it out for peers to read.
    [[nodiscard]] std::pair<descriptor, ticket> lend() const {
        moorage_descriptor *described = nullptr;
        moorage_ticket *promise = nullptr;
        moorage::check(moorage_frozen_lend(get(), &described, &promise));
        return {descriptor(described), ticket(promise)};
    }
    // The same, but rather than wait it gives nothing.
    [[nodiscard]] std::optional<std::pair<descriptor, ticket>> try_lend() const {
        moorage_descriptor *described = nullptr;
        moorage_ticket *promise = nullptr;
        const moorage_status status = moorage_frozen_try_lend(get(), &described, &promise);
        if (!detail::succeeded(status, MOORAGE_BUSY)) return std::nullopt;
        return std::pair(descriptor(described), ticket(promise));
    }

    // The last holder gets the buffer, and is null afterwards. Any other gets a null buffer.
    [[nodiscard]] buffer thaw() {
        moorage_buffer *thawed = nullptr;
        detail::succeeded(moorage_frozen_thaw(place(), &thawed), MOORAGE_BUSY);
        return buffer(thawed);
    }
};

// Makes a buffer read-only and shared. It does not block.
[[nodiscard]] inline frozen freeze(buffer &&written) {
    moorage_frozen *made = nullptr;
    moorage::check(detail::give_up(written, moorage_buffer_freeze, &made));
    return frozen(made);
}

} // namespace moorage

#endif
