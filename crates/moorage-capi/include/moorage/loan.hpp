// Loans of buffers, and the peers that owe their tickets.

#ifndef MOORAGE_LOAN_HPP
#define MOORAGE_LOAN_HPP

#include <optional>

#include "buffer.hpp"
#include "descriptor.hpp"

namespace moorage {

namespace detail {

// Calls a C function that takes a handle if it succeeds. Otherwise `owner` keeps it.
template <class Handle, class Function, class... Arguments>
moorage_status give_up(Handle &owner, Function function, Arguments... arguments) noexcept {
    auto *owned = owner.release();
    const moorage_status status = function(&owned, arguments...);
    owner.reset(owned);
    return status;
}

} // namespace detail

// A buffer that comes back when its ticket is completed. It may be destroyed at any time: the bytes stay
// out of use until then.
class loan : public handle<moorage_loan, moorage_loan_free> {
  public:
    using handle::handle;

    moorage::descriptor descriptor() const {
        return moorage::descriptor(
            detail::output_of<moorage_descriptor *>(moorage_loan_descriptor, get()));
    }
    void *address() const noexcept { return moorage_loan_address(get()); }
    std::size_t size() const noexcept { return moorage_loan_size(get()); }
    // Its registration in a domain, as moorage_loan_handle gives it.
    void *registration(const moorage_domain *in) const {
        return detail::output_of<void *>(moorage_loan_handle, get(), in);
    }
    std::size_t mappings() const noexcept { return moorage_loan_mappings(get()); }

    // These three throw with MOORAGE_RECALLED if its peer was recalled. Once one gives the buffer, the loan is
    // null.
    [[nodiscard]] bool poll() const { return detail::output_of<bool>(moorage_loan_poll, get()); }
    buffer wait() { return wait_for(timeout::forever()); }
    // A null buffer if the time runs out.
    [[nodiscard]] buffer wait_for(timeout time) {
        moorage_buffer *back = nullptr;
        detail::succeeded(moorage_loan_wait(place(), time.milliseconds(), &back), MOORAGE_TIMEOUT);
        return buffer(back);
    }

    // The buffer if the loan has ended, even by a recall, and otherwise a null one.
    [[nodiscard]] buffer take_back() {
        moorage_buffer *back = nullptr;
        detail::succeeded(moorage_loan_take_back(place(), &back), MOORAGE_BUSY);
        return buffer(back);
    }
};

// Waits for the work on a buffer, and lends it out with MOORAGE_ACCESS rights. If this throws, the buffer
// is as it was.
[[nodiscard]] inline std::pair<loan, ticket> lend(buffer &&lent, uint32_t access) {
    moorage_loan *made = nullptr;
    moorage_ticket *promise = nullptr;
    moorage::check(detail::give_up(lent, moorage_buffer_lend, access, &made, &promise));
    return {loan(made), ticket(promise)};
}

// The same, but rather than wait it gives nothing, and leaves the buffer as it was.
[[nodiscard]] inline std::optional<std::pair<loan, ticket>> try_lend(buffer &lent, uint32_t access) {
    moorage_loan *made = nullptr;
    moorage_ticket *promise = nullptr;
    const auto status = detail::give_up(lent, moorage_buffer_try_lend, access, &made, &promise);
    if (!detail::succeeded(status, MOORAGE_BUSY)) return std::nullopt;
    return std::pair(loan(made), ticket(promise));
}

// Another process that borrows memory. A ticket that it owes may be destroyed, and still be completed.
class peer : public handle<moorage_peer, moorage_peer_destroy> {
  public:
    using handle::handle;

    peer() : handle(detail::output_of<moorage_peer *>(moorage_peer_create)) {}

    // The ticket's number, for the peer to answer with.
    uint64_t owes(const ticket &owed) const {
        return detail::output_of<uint64_t>(moorage_peer_owes, get(), owed.get());
    }
    // Promises what ticket::complete does. False if the peer owes no such ticket.
    bool complete(uint64_t number) const {
        return detail::succeeded(moorage_peer_complete(get(), number), MOORAGE_INVALID);
    }
    // Promises what moorage_peer_recall says, and gives how many tickets that ended.
    std::size_t recall() const { return detail::output_of<std::size_t>(moorage_peer_recall, get()); }

    moorage_debts debts() const {
        auto owed = detail::sized<moorage_debts>();
        moorage::check(moorage_peer_debts(get(), &owed));
        return owed;
    }
};

} // namespace moorage

#endif
