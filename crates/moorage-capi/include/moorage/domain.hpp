// Registration domains and sets of them, and the memory types that they tell apart.

#ifndef MOORAGE_DOMAIN_HPP
#define MOORAGE_DOMAIN_HPP

#include <algorithm>
#include <optional>
#include <vector>

#include "allocator.hpp"
#include "device.hpp"

namespace moorage {

// Bytes of ordinary host memory. Only what writes to a span needs them to be writable.
inline moorage_span host_span(const void *address, std::size_t bytes) noexcept {
    return {const_cast<void *>(address), bytes, {}};
}

inline moorage_span span_of(const moorage_buffer *whole) {
    return detail::output_of<moorage_span>(moorage_buffer_span, whole);
}

inline moorage_memory_type memory_type_of(const moorage_buffer *of) {
    return detail::output_of<moorage_memory_type>(moorage_buffer_memory_type, of);
}
inline moorage_memory_type memory_type_of(const moorage_source *of) {
    return detail::output_of<moorage_memory_type>(moorage_source_memory_type, of);
}

// What a driver knows of an allocation.
struct inspected {
    moorage_span span;
    // It differs when the address is handed out again.
    uint64_t id;
};

// The allocation that holds `address`, or nothing if it is the host's or another driver's.
inline std::optional<inspected> inspect(const moorage_device *asked, const void *address) {
    inspected found{};
    moorage::check(moorage_device_inspect(asked, address, &found.span, &found.id));
    return found.span.size ? std::optional<inspected>(found) : std::nullopt;
}

using domain_callbacks = detail::defaults<moorage_domain_callbacks>;

// Something with which memory is registered. The C functions say what each one needs.
class domain : public handle<moorage_domain, moorage_domain_destroy> {
  public:
    using handle::handle;

    // Opens "sim", "uring", "ucx", "verbs", "cuda" or "hip", on a context of its own.
    domain(const char *name, const moorage_device *for_memory_of)
        : handle(detail::output_of<moorage_domain *>(moorage_domain_open, name, for_memory_of)) {}
    explicit domain(const moorage_domain_callbacks &callbacks)
        : handle(detail::output_of<moorage_domain *>(moorage_domain_create, &callbacks)) {}

    static domain on_ucx(void *context) {
        return domain(detail::output_of<moorage_domain *>(moorage_domain_ucx, context));
    }
    static domain on_uring(int ring, std::size_t slots) {
        return domain(detail::output_of<moorage_domain *>(moorage_domain_uring, ring, slots));
    }
    static domain on_verbs(void *protection_domain, const moorage_device *gpu = nullptr) {
        return domain(detail::output_of<moorage_domain *>(moorage_domain_verbs, protection_domain, gpu));
    }

    bool supports(moorage_memory_type memory) const noexcept {
        return moorage_domain_supports(get(), memory);
    }
    std::size_t max_registration() const noexcept { return moorage_domain_max_registration(get()); }
};

// Up to 64 domains, each with its MOORAGE_ACCESS rights. For a domain that is added again, the last call
// holds. With remote rights, peers must touch only what is on loan to them.
class domains : public handle<moorage_domains, moorage_domains_destroy> {
  public:
    using handle::handle;

    domains() : handle(detail::output_of<moorage_domains *>(moorage_domains_create)) {}

    // Its refusal is an error.
    domains &require(const moorage_domain *added, uint32_t access = MOORAGE_ACCESS_LOCAL) & {
        moorage::check(moorage_domains_require(get(), added, access));
        return *this;
    }
    // It may refuse.
    domains &prefer(const moorage_domain *added, uint32_t access = MOORAGE_ACCESS_LOCAL) & {
        moorage::check(moorage_domains_prefer_with(get(), added, access));
        return *this;
    }
    // Has descriptors carry its keys under another name.
    domains &rename(const moorage_domain *member, const char *name) & {
        moorage::check(moorage_domains_rename(get(), member, name));
        return *this;
    }

    // These let one expression make a set.
    domains require(const moorage_domain *added, uint32_t access = MOORAGE_ACCESS_LOCAL) && {
        return std::move(require(added, access));
    }
    domains prefer(const moorage_domain *added, uint32_t access = MOORAGE_ACCESS_LOCAL) && {
        return std::move(prefer(added, access));
    }
    domains rename(const moorage_domain *member, const char *name) && {
        return std::move(rename(member, name));
    }
};

namespace detail {

template <class Function, class C> std::vector<moorage_refusal> refusals_by(Function list, const C *of) {
    std::vector<moorage_refusal> all(output_of<std::size_t>(list, of, nullptr, 0U));
    all.resize(std::min(all.size(), output_of<std::size_t>(list, of, all.data(), all.size())));
    return all;
}

} // namespace detail

// The preferred domains that would not register it, each with its cause.
inline std::vector<moorage_refusal> refusals_of(const moorage_buffer *refused) {
    return detail::refusals_by(moorage_buffer_refusals, refused);
}
inline std::vector<moorage_refusal> refusals_of(const moorage_region *refused) {
    return detail::refusals_by(moorage_region_refusals, refused);
}

} // namespace moorage

#endif
