// Buffers that are parts of one block. If a function here throws, its buffers are as they were.

#ifndef MOORAGE_PARTS_HPP
#define MOORAGE_PARTS_HPP

#include <algorithm>
#include <memory>
#include <vector>

#include "loan.hpp"

namespace moorage {

namespace detail {

// The buffers that `fill` writes to an array of `count` handles, or none if it gives `expected`.
template <class Fill>
std::vector<buffer> buffers_from(std::size_t count, Fill fill, moorage_status expected = MOORAGE_OK) {
    // The room comes first, so that nothing throws while the handles have no owner. It stays untouched,
    // since `fill` may refuse a huge count.
    const std::unique_ptr<moorage_buffer *[]> handles(new moorage_buffer *[count]);
    std::vector<buffer> owned;
    owned.reserve(count);
    if (!detail::succeeded(fill(handles.get()), expected)) return {};
    for (std::size_t at = 0; at < count; at++) owned.emplace_back(handles[at]);
    return owned;
}

} // namespace detail

// Parts of `bytes` each, of which the last may be shorter. Each has fences and loans of its own.
[[nodiscard]] inline std::vector<buffer> split(buffer &&whole, std::size_t bytes) {
    const std::size_t count = bytes == 0 ? 0 : (std::max<std::size_t>(whole.size(), 1) - 1) / bytes + 1;
    return detail::buffers_from(count, [&](moorage_buffer **parts) {
        return detail::give_up(whole, moorage_buffer_split, bytes, parts, count, nullptr);
    });
}

// The part before `offset`, and the rest.
[[nodiscard]] inline std::pair<buffer, buffer> split_at(buffer &&whole, std::size_t offset) {
    moorage_buffer *rest = nullptr;
    moorage::check(detail::give_up(whole, moorage_buffer_split_at, offset, &rest));
    return {std::move(whole), buffer(rest)};
}

// One buffer of neighbouring parts, which are in order.
[[nodiscard]] inline buffer join(std::vector<buffer> &&parts) {
    std::vector<moorage_buffer *> handles;
    for (buffer &part : parts) handles.push_back(part.get());
    buffer whole(
        detail::output_of<moorage_buffer *>(moorage_buffer_join, handles.data(), handles.size()));
    for (buffer &part : parts) static_cast<void>(part.release());
    parts.clear();
    return whole;
}

} // namespace moorage

#endif
