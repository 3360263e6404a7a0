// Registered memory: regions, the registration cache, loans by address, and a pool's keys.

#ifndef MOORAGE_REGION_HPP
#define MOORAGE_REGION_HPP

#include <optional>
#include <vector>

#include "descriptor.hpp"
#include "domain.hpp"
#include "stream.hpp"
#include "transfer.hpp"

namespace moorage {

// A loan of a range. Send the descriptor, and complete the ticket once the peer has finished. If the
// ticket is destroyed instead, the range stays registered for good, and a pool never reuses it.
struct [[nodiscard]] range_loan {
    moorage::descriptor descriptor;
    moorage::ticket ticket;
};

namespace detail {

// Calls a C function whose last two arguments are a loan's outputs.
template <class Function, class... Arguments>
range_loan range_loan_of(Function function, Arguments &&...arguments) {
    moorage_descriptor *described = nullptr;
    moorage_ticket *promised = nullptr;
    moorage::check(function(arguments..., &described, &promised));
    return {descriptor(described), ticket(promised)};
}

} // namespace detail

// Memory that is registered with a set of domains.
class region : public handle<moorage_region, moorage_region_destroy> {
  public:
    using handle::handle;

    // Allocates and registers.
    region(const moorage_source *from, std::size_t bytes, const moorage_domains *with,
           std::size_t alignment = 0)
        : handle(detail::output_of<moorage_region *>(moorage_region_create, from, bytes, alignment,
                                                     with)) {}

    // Registers your own memory. Keep it mapped until the region and its loans have ended.
    static region borrow(const moorage_span &bytes, const moorage_domains *with) {
        return region(detail::output_of<moorage_region *>(moorage_region_borrow_span, &bytes, with));
    }

    void *address() const noexcept { return moorage_region_address(get()); }
    std::size_t size() const { return get() ? span().size : 0; }
    moorage_span span() const { return detail::output_of<moorage_span>(moorage_region_span, get()); }

    // Its handle in a domain, such as a ucp_mem_h. It throws if there is none.
    void *registration(const moorage_domain *in) const {
        return detail::output_of<void *>(moorage_region_handle, get(), in);
    }
    void *registration_or_null(const moorage_domain *in) const noexcept {
        return moorage_region_handle_or_null(get(), in);
    }
    // A bit for each domain of `among` with which it is registered.
    uint64_t domain_map(const moorage_domains *among) const noexcept {
        return moorage_region_domain_map(get(), among);
    }
    std::vector<moorage_refusal> refusals() const { return refusals_of(get()); }

    void set_domains(const moorage_domains *with) {
        moorage::check(moorage_region_set_domains(get(), with));
    }
    range_loan lend(uint32_t access) const {
        return detail::range_loan_of(moorage_region_lend, get(), access);
    }

    // Ends it as the destructor would, and throws if something could not be given back.
    void close() { moorage::check(moorage_region_release(release())); }
};

// A registration from a cache. It stays for as long as this lives, even if it is invalidated.
class cached : public handle<moorage_cached, moorage_cached_destroy> {
  public:
    using handle::handle;

    // The bytes that were asked for.
    moorage_span span() const { return detail::output_of<moorage_span>(moorage_cached_span, get()); }
    // The whole registration, which lasts as long as this.
    const moorage_region *whole() const & noexcept { return moorage_cached_region(get()); }
    void whole() const && = delete;

    // The cache may end a handle as soon as this is gone, so a temporary gives none.
    void *registration(const moorage_domain *in) const & {
        return detail::output_of<void *>(moorage_cached_handle, get(), in);
    }
    void *registration_or_null(const moorage_domain *in) const & noexcept {
        return moorage_region_handle_or_null(whole(), in);
    }
    void registration(const moorage_domain *) const && = delete;
    void registration_or_null(const moorage_domain *) const && = delete;

    range_loan lend(uint32_t access) const {
        return detail::range_loan_of(moorage_cached_lend, get(), access);
    }
};

using cache_options = detail::defaults<moorage_cache_options>;

// Keeps the registrations of memory that someone else allocated. See moorage_cache_get for what you
// promise.
class registration_cache : public handle<moorage_cache, moorage_cache_destroy> {
  public:
    using handle::get;
    using handle::handle;

    explicit registration_cache(const moorage_domains *with,
                                const moorage_cache_options &options = cache_options())
        : handle(detail::output_of<moorage_cache *>(moorage_cache_create, with, &options)) {}

    // The bytes are the host's, unless the cache's device knows them.
    [[nodiscard]] cached get(const void *address, std::size_t bytes) const {
        return cached(
            detail::output_of<moorage_cached *>(moorage_cache_get, get(), address, bytes, nullptr));
    }
    [[nodiscard]] cached get(const moorage_span &bytes) const {
        return cached(detail::output_of<moorage_cached *>(moorage_cache_get, get(), bytes.address,
                                                          bytes.size, &bytes.memory));
    }

    // Whether the memory may be freed. False while a registration of it is held or on loan: call again
    // once that is over. If these throw, a key may work for good, so never free that memory.
    [[nodiscard]] bool invalidate(const void *address, std::size_t bytes) const {
        return detail::succeeded(moorage_cache_invalidate(get(), address, bytes), MOORAGE_BUSY);
    }
    [[nodiscard]] bool clear() const {
        return detail::succeeded(moorage_cache_clear(get()), MOORAGE_BUSY);
    }

    moorage_cache_stats stats() const {
        auto figures = detail::sized<moorage_cache_stats>();
        moorage::check(moorage_cache_read_stats(get(), &figures));
        return figures;
    }
};

// Lends bytes anywhere inside one allocation that the pool gave by address, as its allocators do.
inline range_loan lend_at(const moorage_pool *from, const void *address, std::size_t bytes,
                          uint32_t access) {
    return detail::range_loan_of(moorage_pool_lend, from, address, bytes, access);
}

// The handle in a domain of such an allocation.
inline void *registration_at(const moorage_pool *from, const void *address, const moorage_domain *in) {
    return detail::output_of<void *>(moorage_pool_handle, from, address, in);
}

// Lends pointers of unknown origin, as moorage_address_lend does. It only borrows the pools, the cache
// and the domains, which must outlive it.
class lenders {
  public:
    struct [[nodiscard]] loan : range_loan {
        // One for each domain, or null. They are valid until the ticket is completed.
        std::vector<void *> registrations;
    };

    // `for_the_rest` may be null.
    lenders(std::vector<const moorage_pool *> pools, const moorage_cache *for_the_rest,
            std::vector<const moorage_domain *> wanted = {})
        : pools_(std::move(pools)), cache_(for_the_rest), domains_(std::move(wanted)) {}

    loan lend(const void *address, std::size_t bytes, uint32_t access) const {
        const moorage_lenders all{sizeof all, pools_.data(),   pools_.size(),
                                  cache_,     domains_.data(), domains_.size()};
        std::vector<void *> found(domains_.size());
        auto lent = detail::range_loan_of(moorage_address_lend, &all, address, bytes, access, found.data());
        return {std::move(lent), std::move(found)};
    }

  private:
    std::vector<const moorage_pool *> pools_;
    const moorage_cache *cache_;
    std::vector<const moorage_domain *> domains_;
};

// A run of a pool's memory that has one key in each domain. It keeps nothing registered.
class extent : public handle<moorage_extent, moorage_extent_destroy> {
  public:
    using handle::handle;

    uint64_t generation() const noexcept { return moorage_extent_generation(get()); }
    moorage_span span() const { return detail::output_of<moorage_span>(moorage_extent_span, get()); }
    descriptor describe(uint32_t access) const {
        return descriptor(
            detail::output_of<moorage_descriptor *>(moorage_extent_describe, get(), access));
    }
};

// Tells which of a pool's keys came and went. It does not keep the pool alive.
class key_watch : public handle<moorage_key_watch, moorage_key_watch_destroy> {
  public:
    using handle::handle;

    struct change {
        moorage::extent extent;
        bool removed;
    };

    explicit key_watch(const moorage_pool *of)
        : handle(detail::output_of<moorage_key_watch *>(moorage_pool_watch_keys, of)) {}

    // Nothing once all changes so far have been given.
    std::optional<change> next() {
        moorage_extent *changed = nullptr;
        const bool removed = detail::output_of<bool>(moorage_key_watch_next, get(), &changed);
        if (!changed) return std::nullopt;
        return change{extent(changed), removed};
    }
};

// Whether a descriptor that the pool made still has keys that work.
inline bool is_current(const moorage_pool *of, const moorage_descriptor *described) {
    return detail::output_of<bool>(moorage_pool_is_current, of, described);
}

} // namespace moorage

#endif
