// Connections to peers, their windows and transfers, and the transports that make them.

#ifndef MOORAGE_TRANSFER_HPP
#define MOORAGE_TRANSFER_HPP

#include <memory>
#include <type_traits>
#include <vector>

#include "descriptor.hpp"
#include "domain.hpp"
#include "stream.hpp"

namespace moorage {

// A get or a put of many ranges. Its destructor neither waits for it nor stops it.
class transfer : public handle<moorage_transfer, moorage_transfer_destroy> {
  public:
    using handle::handle;

    // Whether it is complete on both sides.
    [[nodiscard]] bool poll() const { return detail::output_of<bool>(moorage_transfer_poll, get()); }
    void wait() const { moorage::check(moorage_transfer_wait(get(), -1)); }
    // False if the time runs out. It is then still in flight.
    [[nodiscard]] bool wait_for(timeout time) const {
        return detail::succeeded(moorage_transfer_wait(get(), time.milliseconds()), MOORAGE_TIMEOUT);
    }

    // If this gives false, wake() is called once, when it is worth polling again. That may be on any
    // thread, and must not block, throw or call Moorage.
    template <class Wake> [[nodiscard]] bool poll_or_wake(Wake wake) {
        auto owned = std::make_unique<Wake>(std::move(wake));
        const auto call = [](void *context) noexcept {
            (*std::unique_ptr<Wake>(static_cast<Wake *>(context)))();
        };
        if (detail::output_of<bool>(moorage_transfer_poll_or_wake, get(), call, owned.get())) return true;
        static_cast<void>(owned.release());
        return false;
    }
};

// A range of a peer's memory, with its key unpacked. Its destructor waits for nothing, so flush first.
class window : public handle<moorage_window, moorage_window_destroy> {
  public:
    using handle::get;
    using handle::handle;

    // These start a put and a get. Leave `local` alone until a flush succeeds.
    void put(const moorage_span &local, std::size_t offset) const {
        moorage::check(moorage_window_put(get(), &local, offset));
    }
    void get(const moorage_span &local, std::size_t offset) const {
        moorage::check(moorage_window_get(get(), &local, offset));
    }

    void flush() const { moorage::check(moorage_window_flush(get(), -1)); }
    // False if the time runs out. What was started is then still in flight.
    [[nodiscard]] bool flush_for(timeout time) const {
        return detail::succeeded(moorage_window_flush(get(), time.milliseconds()), MOORAGE_TIMEOUT);
    }

    // These return what the word held. If the time runs out they throw, and may still happen.
    uint64_t fetch_add(std::size_t offset, uint64_t value, timeout time = timeout::forever()) const {
        return detail::output_of<uint64_t>(moorage_window_fetch_add, get(), offset, value,
                                           time.milliseconds());
    }
    uint64_t compare_swap(std::size_t offset, uint64_t expected, uint64_t value,
                          timeout time = timeout::forever()) const {
        return detail::output_of<uint64_t>(moorage_window_compare_swap, get(), offset, expected, value,
                                           time.milliseconds());
    }
    // Any MOORAGE_ATOMIC on an integer of 4 or 8 bytes, as in atomic<int32_t>(0, MOORAGE_ATOMIC_ADD, -1).
    template <class Word>
    Word atomic(std::size_t offset, uint32_t operation, std::common_type_t<Word> value,
                timeout time = timeout::forever()) const {
        static_assert(sizeof(Word) == 4 || sizeof(Word) == 8, "a word has 4 or 8 bytes");
        const uint64_t bits = static_cast<std::make_unsigned_t<Word>>(value);
        return static_cast<Word>(detail::output_of<uint64_t>(
            moorage_window_atomic, get(), offset, sizeof(Word), operation, bits, time.milliseconds()));
    }
    uint32_t compare_swap_u32(std::size_t offset, uint32_t expected, uint32_t value,
                              timeout time = timeout::forever()) const {
        return detail::output_of<uint32_t>(moorage_window_compare_swap_u32, get(), offset, expected,
                                           value, time.milliseconds());
    }

    // Where loads and stores reach the range from this process, or null.
    void *mapped() const noexcept { return moorage_window_mapped(get()); }
};

using rma_callbacks = detail::defaults<moorage_rma_callbacks>;

// A one-sided connection to one peer. That peer must have made the descriptors that it is given.
class rma : public handle<moorage_rma, moorage_rma_destroy> {
  public:
    using handle::get;
    using handle::handle;

    explicit rma(const moorage_rma_callbacks &callbacks)
        : handle(detail::output_of<moorage_rma *>(moorage_rma_create, &callbacks)) {}

    const char *domain_name() const noexcept { return moorage_rma_domain_name(get()); }
    void progress() const { moorage::check(moorage_rma_progress(get())); }
    void establish(timeout time = timeout::forever()) const {
        moorage::check(moorage_rma_establish(get(), time.milliseconds()));
    }

    [[nodiscard]] window open(const moorage_descriptor *range) const {
        return window(detail::output_of<moorage_window *>(moorage_window_open, get(), range));
    }
    // Registers your own memory, and opens it. This must connect the process to its own domain.
    [[nodiscard]] window loopback(const moorage_domain *own, const moorage_span &bytes,
                                  uint32_t access) const {
        return window(
            detail::output_of<moorage_window *>(moorage_window_loopback, get(), own, &bytes, access));
    }

    // These start a get and a put of a whole list. Leave `local` alone until the transfer has succeeded,
    // or until the transport has completed `done`, which it takes as moorage_rma_get says.
    [[nodiscard]] transfer get(const moorage_list_descriptor *list,
                               const std::vector<moorage_span> &local, ticket &&done = ticket()) const {
        return start(moorage_rma_get, list, local, done);
    }
    [[nodiscard]] transfer put(const moorage_list_descriptor *list,
                               const std::vector<moorage_span> &local, ticket &&done = ticket()) const {
        return start(moorage_rma_put, list, local, done);
    }

  private:
    template <class Function>
    transfer start(Function function, const moorage_list_descriptor *list,
                   const std::vector<moorage_span> &local, ticket &done) const {
        moorage_ticket *offered = done.release();
        moorage_transfer *started = nullptr;
        const moorage_status status =
            function(get(), list, local.data(), local.size(), offered ? &offered : nullptr, &started);
        done.reset(offered);
        moorage::check(status);
        return transfer(started);
    }
};

// A domain on a context of its own, with what its backend has besides. It is for tools and tests.
class transport : public handle<moorage_transport, moorage_transport_destroy> {
  public:
    using handle::handle;

    transport(const char *name, const moorage_device *for_memory_of)
        : handle(detail::output_of<moorage_transport *>(moorage_transport_open, name, for_memory_of)) {}

    moorage::domain domain() const {
        return moorage::domain(detail::output_of<moorage_domain *>(moorage_transport_domain, get()));
    }
    moorage::source source() const {
        return moorage::source(detail::output_of<moorage_source *>(moorage_transport_source, get()));
    }
    rma loopback() const {
        return rma(detail::output_of<moorage_rma *>(moorage_transport_loopback, get()));
    }
};

using ucx_options = detail::defaults<moorage_ucx_options>;

// A UCX context with one worker.
class ucx_worker : public handle<moorage_ucx, moorage_ucx_destroy> {
  public:
    using handle::handle;

    explicit ucx_worker(const moorage_ucx_options &options = ucx_options())
        : handle(detail::output_of<moorage_ucx *>(moorage_ucx_open, &options)) {}
    // On your ucp_context_h, which must outlive all that comes from the result.
    static ucx_worker wrap(void *context) {
        return ucx_worker(detail::output_of<moorage_ucx *>(moorage_ucx_wrap, context));
    }
    static const char *version() { return detail::output_of<const char *>(moorage_ucx_version); }

    moorage::domain domain() const {
        return moorage::domain(detail::output_of<moorage_domain *>(moorage_ucx_domain, get()));
    }
    // Host memory that comes registered for `access`.
    moorage::source source(uint32_t access = MOORAGE_ACCESS_LOCAL) const {
        return moorage::source(detail::output_of<moorage_source *>(moorage_ucx_source, get(), access));
    }

    byte_view address() const & { return detail::byte_view_of(moorage_ucx_address, get()); }
    void address() const && = delete;
    [[nodiscard]] rma connect(byte_view peer) const {
        return rma(detail::output_of<moorage_rma *>(moorage_ucx_connect, get(), peer.data, peer.size));
    }
    void progress() const { moorage::check(moorage_ucx_progress(get())); }
};

// A UCX worker that serves one peer, and can be cut off from it with proof.
class ucx_link : public handle<moorage_link, moorage_link_destroy> {
  public:
    using handle::handle;

    explicit ucx_link(const moorage_ucx *beside)
        : handle(detail::output_of<moorage_link *>(moorage_link_create, beside)) {}

    byte_view address() const & { return detail::byte_view_of(moorage_link_address, get()); }
    void address() const && = delete;
    // Call it even if you only lend.
    rma connect(byte_view peer) const {
        return rma(detail::output_of<moorage_rma *>(moorage_link_connect, get(), peer.data, peer.size));
    }
    // Whether the peer is cut off. False if its process lives on, and may have mapped our memory.
    [[nodiscard]] bool disconnect(timeout time) const {
        return detail::succeeded(moorage_link_disconnect(get(), time.milliseconds()), MOORAGE_TIMEOUT);
    }
};

// Drives a UCX worker from an event loop: wait until fd() is readable, call serve(), and repeat.
class ucx_wakeups : public handle<moorage_wakeups, moorage_wakeups_destroy> {
  public:
    using handle::handle;

    explicit ucx_wakeups(const moorage_ucx *of)
        : handle(detail::output_of<moorage_wakeups *>(moorage_wakeups_create, of)) {}

    int fd() const noexcept { return moorage_wakeups_fd(get()); }
    void serve() const { moorage::check(moorage_wakeups_serve(get())); }
};

// A NIXL agent.
class nixl_agent : public handle<moorage_nixl, moorage_nixl_destroy> {
  public:
    using handle::handle;

    explicit nixl_agent(const char *name)
        : handle(detail::output_of<moorage_nixl *>(moorage_nixl_open, name)) {}
    // On your nixl_capi_agent_t, as moorage_nixl_wrap says.
    static nixl_agent wrap(void *agent) {
        return nixl_agent(detail::output_of<moorage_nixl *>(moorage_nixl_wrap, agent));
    }
    void *raw() const { return detail::output_of<void *>(moorage_nixl_raw, get()); }

    moorage::domain domain() const {
        return moorage::domain(detail::output_of<moorage_domain *>(moorage_nixl_domain, get()));
    }
    byte_view address() const & { return detail::byte_view_of(moorage_nixl_address, get()); }
    void address() const && = delete;
    [[nodiscard]] rma connect(byte_view peer) const {
        return rma(detail::output_of<moorage_rma *>(moorage_nixl_connect, get(), peer.data, peer.size));
    }
    void progress() const { moorage::check(moorage_nixl_progress(get())); }
};

// While this lives, a NIXL agent has a peer's keys for requests of your own.
class nixl_keys : public handle<moorage_nixl_keys, moorage_nixl_keys_destroy> {
  public:
    using handle::handle;

    nixl_keys(const moorage_rma *peer, const std::vector<const moorage_descriptor *> &ranges,
              timeout time = timeout::forever())
        : handle(detail::output_of<moorage_nixl_keys *>(moorage_nixl_keys_load, peer, ranges.data(),
                                                        ranges.size(), time.milliseconds())) {}

    const char *peer_name() const noexcept { return moorage_nixl_keys_peer_name(get()); }
};

} // namespace moorage

#endif
