// Buffers, and the guards under which kernels use them.

#ifndef MOORAGE_BUFFER_HPP
#define MOORAGE_BUFFER_HPP

#include <memory>
#include <type_traits>

#include "device.hpp"
#include "stream.hpp"

namespace moorage {

namespace detail {

template <bool Writes> class basic_use_guard {
    template <class T> using pointer = std::conditional_t<Writes, T, const T> *;

  public:
    basic_use_guard(pointer<moorage_buffer> used, const moorage_stream *on) {
        if constexpr (Writes) {
            moorage::check(moorage_buffer_use_on(used, on, &use_));
        } else {
            moorage::check(moorage_buffer_read_on(used, on, &use_));
        }
    }
    basic_use_guard(basic_use_guard &&other) noexcept : use_(std::exchange(other.use_, {})) {}
    basic_use_guard &operator=(basic_use_guard &&other) noexcept {
        basic_use_guard old(std::move(other));
        std::swap(use_, old.use_);
        return *this;
    }
    ~basic_use_guard() {
        if (use_.buffer) moorage_use_end(&use_);
    }

    // The address for a kernel's arguments, or null once the use has ended.
    template <class T = void> pointer<T> get() const noexcept {
        return static_cast<T *>(moorage_buffer_address(use_.buffer));
    }

    // Ends the use now, as the destructor would.
    void end() { moorage::check(moorage_use_end(&use_)); }
    // Ends it with an event, so that nothing which waits for the buffer waits for later work.
    fence finish() { return fence(detail::output_of<moorage_fence *>(moorage_use_finish, &use_)); }
    // Call this during a capture that lies wholly inside the guard's life.
    void note_capture() { moorage::check(moorage_use_note_capture(&use_)); }

  private:
    // Each constructor fills it or throws.
    moorage_use use_;
};

} // namespace detail

// While one lives, one stream may be given work on a buffer, and its end fences that work. As a lock
// does its mutex, it only borrows the buffer and the stream: both must outlive it.
using use_guard = detail::basic_use_guard<true>;
using read_guard = detail::basic_use_guard<false>;

// Memory that something else allocated. See moorage_adoption for what you promise.
struct adoption : detail::defaults<moorage_adoption> {
    adoption(const moorage_device *of, uint32_t its_kind, void *start, std::size_t bytes) noexcept {
        device = of;
        kind = its_kind;
        address = start;
        size = bytes;
    }
};

namespace detail {

// Gives `adopt` the memory, with a release that destroys `owner`. A failure leaves `owner` as it was.
template <class Owner, class Adopt> auto adopt_with(moorage_adoption memory, Owner &owner, Adopt adopt) {
    if (memory.release) throw error(MOORAGE_INVALID, "adopted memory has a release and an owner");
    auto kept = std::make_unique<Owner>(std::move(owner));
    memory.context = kept.get();
    memory.release = [](void *context) noexcept { delete static_cast<Owner *>(context); };
    try {
        auto adopted = adopt(memory);
        static_cast<void>(kept.release());
        return adopted;
    } catch (...) {
        owner = std::move(*kept);
        throw;
    }
}

// An owner is moved in, so it must be an rvalue.
template <class Owner>
using if_owner = std::enable_if_t<!std::is_reference_v<Owner> && !std::is_pointer_v<Owner>>;

} // namespace detail

// Bytes from a pool, together with the work that may still touch them. Its destructor never blocks.
class buffer : public handle<moorage_buffer, moorage_buffer_free> {
  public:
    using handle::handle;

    // A buffer of memory that you own, registered with `with`, which may be null.
    static buffer adopt(const moorage_adoption &memory, const moorage_domains *with = nullptr) {
        return buffer(detail::output_of<moorage_buffer *>(moorage_buffer_adopt, &memory, with));
    }
    // The same, and `owner` is destroyed once nothing can touch the memory any more.
    template <class Owner, class = detail::if_owner<Owner>>
    static buffer adopt_owned(const moorage_adoption &memory, Owner &&owner,
                              const moorage_domains *with = nullptr) {
        return detail::adopt_with(memory, owner,
                                  [&](const moorage_adoption &owned) { return adopt(owned, with); });
    }

    void *address() const noexcept { return moorage_buffer_address(get()); }
    std::size_t size() const noexcept { return moorage_buffer_size(get()); }
    // The address at which that device's kernels see it.
    void *device_address(const moorage_device *seen_by) const {
        return detail::output_of<void *>(moorage_buffer_device_address, get(), seen_by);
    }
    // Its registration in a domain, as moorage_buffer_handle gives it.
    void *registration(const moorage_domain *in) const {
        return detail::output_of<void *>(moorage_buffer_handle, get(), in);
    }

    // Its bytes for the CPU, once all work on them has finished.
    template <class T = void> T *data() {
        return static_cast<T *>(detail::output_of<void *>(moorage_buffer_data, get()));
    }
    // Its bytes to read, once the work that may write them has finished.
    template <class T = void> const T *const_data() const {
        return static_cast<const T *>(
            detail::output_of<const void *>(moorage_buffer_const_data, get()));
    }
    // These give null rather than wait.
    template <class T = void> T *try_data() {
        void *bytes = nullptr;
        check_unless_busy(moorage_buffer_try_data(get(), &bytes));
        return static_cast<T *>(bytes);
    }
    template <class T = void> const T *try_const_data() const {
        const void *bytes = nullptr;
        check_unless_busy(moorage_buffer_try_const_data(get(), &bytes));
        return static_cast<const T *>(bytes);
    }
    void wait() { moorage::check(moorage_buffer_wait(get())); }

    // Launch kernels while the guard lives. Several streams may read at once.
    [[nodiscard]] use_guard use_on(const moorage_stream *on) & { return use_guard(get(), on); }
    [[nodiscard]] read_guard read_on(const moorage_stream *on) const & {
        return read_guard(get(), on);
    }
    // The guard would outlive a temporary.
    void read_on(const moorage_stream *) const && = delete;

    // Later uses, and the reuse of its bytes, come after this work that Moorage did not see.
    void hold_until(const moorage_fence *end) {
        moorage::check(moorage_buffer_hold_until(get(), end));
    }
    void hold_until(const fence &end) { hold_until(end.get()); }
    // The same for the work that one stream has so far, as a stream-ordered free does.
    void hold_for_stream(const moorage_stream *on) {
        moorage::check(moorage_buffer_hold_for_stream(get(), on));
    }
    // The same for all the work that any stream has so far. See moorage_buffer_hold_for_device.
    void hold_for_device() { moorage::check(moorage_buffer_hold_for_device(get())); }

    // Makes an earlier graph's temporary one of the graph that the stream is capturing, and says whether
    // it did. See moorage_buffer_pass_to_capture.
    bool pass_to_capture(const moorage_stream *on) {
        return detail::output_of<bool>(moorage_buffer_pass_to_capture, get(), on);
    }

    // These are asynchronous. Offsets and sizes are in bytes.
    void fill(uint8_t byte, const moorage_stream *on) {
        moorage::check(moorage_buffer_fill(get(), byte, on));
    }
    void fill_range(std::size_t offset, std::size_t bytes, uint8_t byte, const moorage_stream *on) {
        moorage::check(moorage_buffer_fill_range(get(), offset, bytes, byte, on));
    }
    void copy_from(const moorage_buffer *from, const moorage_stream *on) {
        if (from && get() && moorage_buffer_size(from) != size()) {
            throw error(MOORAGE_INVALID, "the source and the target differ in size");
        }
        copy_range_from(0, from, 0, size(), on);
    }
    void copy_range_from(std::size_t offset, const moorage_buffer *from, std::size_t from_offset,
                         std::size_t bytes, const moorage_stream *on) {
        moorage::check(moorage_buffer_copy(get(), offset, from, from_offset, bytes, on));
    }

    // These block until the bytes have arrived.
    void upload(std::size_t offset, const void *from, std::size_t bytes, const moorage_stream *on) {
        moorage::check(moorage_buffer_upload(get(), offset, from, bytes, on));
    }
    void download(std::size_t offset, void *to, std::size_t bytes, const moorage_stream *on) const {
        moorage::check(moorage_buffer_download(get(), offset, to, bytes, on));
    }

  private:
    static void check_unless_busy(moorage_status status) {
        if (status != MOORAGE_BUSY) moorage::check(status);
    }
};

} // namespace moorage

#endif
