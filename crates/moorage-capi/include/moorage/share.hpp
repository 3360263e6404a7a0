// Memory of other processes on this machine.

#ifndef MOORAGE_SHARE_HPP
#define MOORAGE_SHARE_HPP

#include "buffer.hpp"

namespace moorage {

// Another process's loan, mapped with no copy. The destructor waits for its work, and unmaps it.
class imported_loan : public handle<moorage_import, moorage_import_destroy> {
  public:
    using handle::handle;

    // `like` supplies the same kind of memory as the owner's pool.
    imported_loan(const moorage_descriptor *lent, const moorage_source *like,
                  timeout time = std::chrono::seconds(10))
        : handle(detail::output_of<moorage_import *>(moorage_import_open, lent, like,
                                                     time.milliseconds())) {}

    // Give the fence of your own work on these bytes to hold_until.
    void *address() const noexcept { return moorage_import_address(get()); }
    std::size_t size() const noexcept { return moorage_import_size(get()); }
    uint32_t access() const noexcept { return moorage_import_access(get()); }
    bool is_owner_gone() const { return detail::output_of<bool>(moorage_import_is_owner_gone, get()); }

    // These block until the bytes have arrived. Memory that the CPU can reach needs no stream.
    void upload(std::size_t offset, const void *from, std::size_t bytes,
                const moorage_stream *on = nullptr) {
        moorage::check(moorage_import_upload(get(), offset, from, bytes, on));
    }
    void download(std::size_t offset, void *to, std::size_t bytes,
                  const moorage_stream *on = nullptr) const {
        moorage::check(moorage_import_download(get(), offset, to, bytes, on));
    }

    // These are asynchronous. The first offset is in the import.
    void copy_from(std::size_t offset, const moorage_buffer *from, std::size_t from_offset,
                   std::size_t bytes, const moorage_stream *on) {
        moorage::check(moorage_buffer_copy_to_import(get(), offset, from, from_offset, bytes, on));
    }
    void copy_to(std::size_t offset, buffer &to, std::size_t to_offset, std::size_t bytes,
                 const moorage_stream *on) const {
        moorage::check(moorage_buffer_copy_from_import(to.get(), to_offset, get(), offset, bytes, on));
    }

    void hold_until(const moorage_fence *end) {
        moorage::check(moorage_import_hold_until(get(), end));
    }
    void hold_until(const fence &end) { hold_until(end.get()); }
    void wait() { moorage::check(moorage_import_wait(get())); }
};

// One rank's part of a device's own memory, and its mappings of the others. It has no fences, so finish
// all work on them before you detach or destroy it.
class shared_memory : public handle<moorage_shared_memory, moorage_shared_memory_destroy> {
  public:
    using handle::handle;

    // `how` is a MOORAGE_SHARE, and `bytes` a multiple of its granularity.
    shared_memory(const moorage_device *of, uint32_t how, std::size_t bytes, std::size_t rank,
                  std::size_t ranks)
        : handle(detail::output_of<moorage_shared_memory *>(moorage_shared_memory_create, of, how,
                                                            bytes, rank, ranks)) {}
    static std::size_t granularity(const moorage_device *of, uint32_t how) {
        return detail::output_of<std::size_t>(moorage_shared_memory_granularity, of, how);
    }

    void *address() const noexcept { return moorage_shared_memory_address(get()); }

    // If the result has a file, you close it.
    [[nodiscard]] moorage_export export_part() const {
        return detail::output_of<moorage_export>(moorage_shared_memory_export, get());
    }
    // Maps another rank's part, and gives its address.
    void *attach(const moorage_export &theirs) {
        return detail::output_of<void *>(moorage_shared_memory_attach, get(), &theirs);
    }
    void detach() { moorage::check(moorage_shared_memory_detach(get())); }
};

} // namespace moorage

#endif
