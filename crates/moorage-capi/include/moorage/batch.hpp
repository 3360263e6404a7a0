// The buffers of one request, which are acquired, guarded, copied, lent or moved together.

#ifndef MOORAGE_BATCH_HPP
#define MOORAGE_BATCH_HPP

#include <iterator>

#include "frozen.hpp"
#include "parts.hpp"
#include "transfer.hpp"

namespace moorage {

// `count` blocks, all or none. At the quota it waits a while for streams and tickets, but for no holder,
// and then throws.
[[nodiscard]] inline std::vector<buffer>
acquire_batch(const moorage_block_pool *from, std::size_t count, const moorage_stream *on = nullptr) {
    return detail::buffers_from(count, [&](moorage_buffer **blocks) {
        return moorage_block_pool_acquire_batch_on(from, count, on, blocks);
    });
}

// It waits for holders too, and gives no blocks if the time runs out at the quota.
[[nodiscard]] inline std::vector<buffer> try_acquire_batch_for(const moorage_block_pool *from,
                                                               std::size_t count, timeout time) {
    const auto acquire = [&](moorage_buffer **blocks) {
        return moorage_block_pool_acquire_batch(from, count, time.milliseconds(), blocks);
    };
    return detail::buffers_from(count, acquire, MOORAGE_TIMEOUT);
}

namespace detail {

inline void end_batch_use(moorage_batch_use *open) noexcept { moorage_batch_use_end(&open); }

// These add the handle of one buffer to a list, or those of a container of them.
inline void add_read(std::vector<const moorage_buffer *> &list, const moorage_buffer *one) {
    list.push_back(one);
}
inline void add_read(std::vector<const moorage_buffer *> &list, const frozen &one) {
    list.push_back(one.view());
}
template <class Many, class = decltype(std::begin(std::declval<const Many &>()))>
void add_read(std::vector<const moorage_buffer *> &list, const Many &many) {
    for (const auto &one : many) detail::add_read(list, one);
}

inline void add_written(std::vector<moorage_buffer *> &list, moorage_buffer *one) {
    list.push_back(one);
}
inline void add_written(std::vector<moorage_buffer *> &list, buffer &one) {
    list.push_back(one.get());
}
template <class Many, class = decltype(std::begin(std::declval<Many &>()))>
void add_written(std::vector<moorage_buffer *> &list, Many &many) {
    for (auto &one : many) detail::add_written(list, one);
}

} // namespace detail

// While this lives, one stream may be given work on a batch, and its end fences that work. The buffers
// must outlive it.
class batch_guard : public handle<moorage_batch_use, detail::end_batch_use> {
  public:
    using handle::handle;

    // These three are as a use_guard's.
    void end() { moorage::check(moorage_batch_use_end(place())); }
    fence finish() {
        return fence(detail::output_of<moorage_fence *>(moorage_batch_use_finish, place()));
    }
    void note_capture() { moorage::check(moorage_batch_use_note_capture(get())); }
};

// A batch that a peer has until one ticket is completed. It and its buffers may be destroyed at any time.
class batch_loan : public handle<moorage_batch_loan, moorage_batch_loan_free> {
  public:
    using handle::handle;

    list_descriptor descriptor() const {
        return list_descriptor(
            detail::output_of<moorage_list_descriptor *>(moorage_batch_loan_descriptor, get()));
    }

    // These three throw with MOORAGE_RECALLED if its peer was recalled.
    [[nodiscard]] bool poll() const { return detail::output_of<bool>(moorage_batch_loan_poll, get()); }
    void wait() const { moorage::check(moorage_batch_loan_wait(get(), -1)); }
    // False if the time runs out.
    [[nodiscard]] bool wait_for(timeout time) const {
        return detail::succeeded(moorage_batch_loan_wait(get(), time.milliseconds()), MOORAGE_TIMEOUT);
    }
};

// Borrowed buffers, which cost the driver or the transport what one would. In a list, those that it only
// reads come before those that it may write, each in the order in which they were added.
class batch {
  public:
    // These add a buffer, a C handle, or a container of either. Frozen buffers can only be read.
    template <class Buffers> batch &read(Buffers &only_read) {
        detail::add_read(read_, std::as_const(only_read));
        return *this;
    }
    template <class Buffers> batch &write(Buffers &written) {
        detail::add_written(write_, written);
        return *this;
    }

    std::size_t size() const noexcept { return read_.size() + write_.size(); }
    // For the C functions. It lasts until the batch changes.
    moorage_batch view() const noexcept {
        return {sizeof(moorage_batch), read_.data(), read_.size(), write_.data(), write_.size()};
    }

    // Launch kernels while the guard lives.
    [[nodiscard]] batch_guard use_on(const moorage_stream *on) {
        const moorage_batch all = view();
        return batch_guard(detail::output_of<moorage_batch_use *>(moorage_batch_use_on, &all, on));
    }

    // Waits for the work that conflicts with it, and lends it out with MOORAGE_ACCESS rights.
    [[nodiscard]] std::pair<batch_loan, ticket> lend(uint32_t access) {
        return *lend_by(moorage_batch_lend, access, MOORAGE_OK);
    }
    // The same, but rather than wait it gives nothing.
    [[nodiscard]] std::optional<std::pair<batch_loan, ticket>> try_lend(uint32_t access) {
        return lend_by(moorage_batch_try_lend, access, MOORAGE_BUSY);
    }

    // These start to move a peer's whole list, for the promises that moorage_batch_get names.
    [[nodiscard]] transfer get(const moorage_list_descriptor *theirs, const moorage_rma *through) {
        const moorage_batch all = view();
        return transfer(
            detail::output_of<moorage_transfer *>(moorage_batch_get, &all, theirs, through));
    }
    [[nodiscard]] transfer put(const moorage_list_descriptor *theirs, const moorage_rma *through) {
        const moorage_batch all = view();
        return transfer(
            detail::output_of<moorage_transfer *>(moorage_batch_put, &all, theirs, through));
    }

  private:
    std::optional<std::pair<batch_loan, ticket>> lend_by(decltype(moorage_batch_lend) *function,
                                                         uint32_t access, moorage_status expected) {
        const moorage_batch all = view();
        moorage_batch_loan *made = nullptr;
        moorage_ticket *promise = nullptr;
        if (!detail::succeeded(function(&all, access, &made, &promise), expected)) return std::nullopt;
        return std::pair(batch_loan(made), ticket(promise));
    }

    std::vector<const moorage_buffer *> read_;
    std::vector<moorage_buffer *> write_;
};

// Copies each of `sources` to the buffer at its place in `targets`, asynchronously.
template <class Targets, class Sources>
void copy_batch(Targets &targets, const Sources &sources, const moorage_stream *on) {
    std::vector<moorage_buffer *> to;
    std::vector<const moorage_buffer *> from;
    detail::add_written(to, targets);
    detail::add_read(from, sources);
    if (to.size() != from.size()) {
        throw error(MOORAGE_INVALID, "the sources and the targets differ in number");
    }
    moorage::check(moorage_buffer_copy_batch(to.data(), from.data(), to.size(), on));
}

} // namespace moorage

#endif
