// What a peer needs to reach one range of memory, or many.

#ifndef MOORAGE_DESCRIPTOR_HPP
#define MOORAGE_DESCRIPTOR_HPP

#include <string>
#include <vector>

#include "core.hpp"

namespace moorage {

// Bytes that belong to the handle that gave them, so a temporary gives none.
struct byte_view {
    const void *data;
    std::size_t size;
};

namespace detail {

template <class Function, class C> std::vector<unsigned char> wire_form_by(Function write, const C *of) {
    std::vector<unsigned char> bytes(output_of<std::size_t>(write, of, nullptr, 0U));
    output_of<std::size_t>(write, of, bytes.data(), bytes.size());
    return bytes;
}

// Calls a C function whose last two arguments get an address and a size.
template <class Function, class... Arguments>
byte_view byte_view_of(Function function, Arguments &&...arguments) {
    byte_view view{};
    moorage::check(function(arguments..., &view.data, &view.size));
    return view;
}

} // namespace detail

// A range of some process's memory, with its keys. It keeps nothing registered.
class descriptor : public handle<moorage_descriptor, moorage_descriptor_destroy> {
  public:
    using handle::handle;

    // Of a buffer that is not lent. Keep that until the peer has finished.
    descriptor(const moorage_buffer *of, uint32_t access)
        : handle(detail::output_of<moorage_descriptor *>(moorage_buffer_describe, of, access)) {}

    static descriptor from_bytes(const void *data, std::size_t bytes) {
        return descriptor(detail::output_of<moorage_descriptor *>(moorage_descriptor_parse, data, bytes));
    }
    std::vector<unsigned char> to_bytes() const {
        return detail::wire_form_by(moorage_descriptor_write, get());
    }

    moorage_descriptor_info info() const {
        auto all = detail::sized<moorage_descriptor_info>();
        moorage::check(moorage_descriptor_describe(get(), &all));
        return all;
    }
    uint64_t address() const { return info().address; }
    std::size_t size() const { return info().size; }
    uint32_t access() const { return info().access; }
    uint64_t generation() const { return info().generation; }
    moorage_memory_type memory_type() const {
        return detail::output_of<moorage_memory_type>(moorage_descriptor_memory_type, get());
    }

    // The names of the domains for which it has a key.
    std::vector<std::string> domains() const {
        std::vector<std::string> names(info().domains);
        for (std::size_t index = 0; index < names.size(); index++) {
            const char *name = nullptr;
            const auto length =
                detail::output_of<std::size_t>(moorage_descriptor_domain, get(), index, &name);
            names[index].assign(name, length);
        }
        return names;
    }
    // A bit for each domain of `among` for which it has a key.
    uint64_t domain_map(const moorage_domains *among) const noexcept {
        return moorage_descriptor_domain_map(get(), among);
    }
    byte_view key(const char *domain_name) const & {
        return detail::byte_view_of(moorage_descriptor_key, get(), domain_name);
    }
    void key(const char *) const && = delete;

    [[nodiscard]] descriptor part(std::size_t offset, std::size_t bytes) const {
        return descriptor(
            detail::output_of<moorage_descriptor *>(moorage_descriptor_part, get(), offset, bytes));
    }
    // The same range with only the key named `from`, which is now named `to`.
    [[nodiscard]] descriptor rename(const char *from, const char *to) const {
        return descriptor(
            detail::output_of<moorage_descriptor *>(moorage_descriptor_rename, get(), from, to));
    }
    [[nodiscard]] descriptor clone() const { return part(0, size()); }
};

// Ranges of some process's memory, with each key that reaches them named once.
class list_descriptor : public handle<moorage_list_descriptor, moorage_list_descriptor_destroy> {
  public:
    using handle::handle;

    // Of single descriptors from one process, each of which gives `access`.
    list_descriptor(const std::vector<const moorage_descriptor *> &members, uint32_t access)
        : list_descriptor(made_by(moorage_list_descriptor_create, members.data(), members.size(), access)) {}

    static list_descriptor from_bytes(const void *data, std::size_t bytes) {
        return made_by(moorage_list_descriptor_parse, data, bytes);
    }
    std::vector<unsigned char> to_bytes() const {
        return detail::wire_form_by(moorage_list_descriptor_write, get());
    }

    uint32_t access() const noexcept { return moorage_list_descriptor_access(get()); }
    // How many entries it has.
    std::size_t size() const noexcept { return moorage_list_descriptor_entry_count(get()); }
    std::size_t group_count() const noexcept { return moorage_list_descriptor_group_count(get()); }

    moorage_list_entry entry(std::size_t index) const {
        return detail::output_of<moorage_list_entry>(moorage_list_descriptor_entry, get(), index);
    }
    descriptor describe_entry(std::size_t index) const {
        return descriptor(
            detail::output_of<moorage_descriptor *>(moorage_list_descriptor_describe_entry, get(), index));
    }
    descriptor describe_group(std::size_t index) const {
        return descriptor(
            detail::output_of<moorage_descriptor *>(moorage_list_descriptor_describe_group, get(), index));
    }

    [[nodiscard]] list_descriptor select(const std::vector<std::size_t> &indices) const {
        return made_by(moorage_list_descriptor_select, get(), indices.data(), indices.size());
    }
    [[nodiscard]] list_descriptor part_of_each(std::size_t offset, std::size_t bytes) const {
        return made_by(moorage_list_descriptor_part_of_each, get(), offset, bytes);
    }
    [[nodiscard]] list_descriptor rename(const char *from, const char *to) const {
        return made_by(moorage_list_descriptor_rename, get(), from, to);
    }

  private:
    template <class Function, class... Arguments>
    static list_descriptor made_by(Function function, Arguments... arguments) {
        return list_descriptor(detail::output_of<moorage_list_descriptor *>(function, arguments...));
    }
};

} // namespace moorage

#endif
