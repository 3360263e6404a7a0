// Groups of ranks, symmetric heaps, and typed allocations in them.

#ifndef MOORAGE_HEAP_HPP
#define MOORAGE_HEAP_HPP

#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "core.hpp"
#include "descriptor.hpp"
#include "device.hpp"
#include "kernel_view.h"

namespace moorage {

// The ranks of one job. Making one is collective.
class group : public handle<moorage_group, moorage_group_destroy> {
  public:
    using handle::handle;

    explicit group(const moorage_group_callbacks &callbacks)
        : handle(detail::output_of<moorage_group *>(moorage_group_create, &callbacks)) {}

    // The ranks that a launcher started on this machine, or a group of one.
    static group from_env() { return made_by(moorage_group_from_env); }
    static group from_env(timeout most) {
        return made_by(moorage_group_from_env_timeout, most.milliseconds());
    }
    // A local group of the ranks of another.
    static group from_group(const moorage_group *ranks, timeout most) {
        return made_by(moorage_group_from_group, ranks, most.milliseconds());
    }
    // Takes MPI_Comm_c2f(communicator). Call close() at the end.
    static group from_mpi(int communicator, timeout most) {
        return made_by(moorage_group_from_mpi, communicator, most.milliseconds());
    }
    static group from_mpi_world(timeout most) {
        return made_by(moorage_group_from_mpi_world, most.milliseconds());
    }

    std::size_t rank() const noexcept { return moorage_group_rank(get()); }
    std::size_t size() const noexcept { return moorage_group_size(get()); }

    // Ends an MPI group's communicator, which the destructor cannot. Collective.
    void close(timeout most) const { moorage::check(moorage_group_close(get(), most.milliseconds())); }

  private:
    template <class Function, class... Arguments>
    static group made_by(Function function, Arguments... arguments) {
        return group(detail::output_of<moorage_group *>(function, arguments...));
    }
};

using heap_options = detail::defaults<moorage_heap_options>;

// How a word, on the left, must compare with a value.
enum class comparison : uint32_t {
    eq = MOORAGE_CMP_EQ,
    ne = MOORAGE_CMP_NE,
    gt = MOORAGE_CMP_GT,
    ge = MOORAGE_CMP_GE,
    lt = MOORAGE_CMP_LT,
    le = MOORAGE_CMP_LE,
};

enum class signal_op : uint32_t { set = MOORAGE_ATOMIC_SET, add = MOORAGE_ATOMIC_ADD };

namespace detail {

// The C functions for one type of word.
template <class Word, auto Atomic, auto CompareSwap, auto WaitUntil, auto Test> struct word_calls {
    using type = Word;
    static constexpr auto atomic = Atomic;
    static constexpr auto compare_swap = CompareSwap;
    static constexpr auto wait_until = WaitUntil;
    static constexpr auto test = Test;
};

template <std::size_t Size, bool IsSigned> struct sized_word {
    static_assert(Size == 4 || Size == 8, "a word has 32 or 64 bits");
};
template <>
struct sized_word<4, true> : word_calls<int32_t, moorage_heap_atomic_i32, moorage_heap_compare_swap_i32,
                                        moorage_heap_wait_until_i32, moorage_heap_test_i32> {};
template <>
struct sized_word<4, false> : word_calls<uint32_t, moorage_heap_atomic_u32, moorage_heap_compare_swap_u32,
                                         moorage_heap_wait_until_u32, moorage_heap_test_u32> {};
template <>
struct sized_word<8, true> : word_calls<int64_t, moorage_heap_atomic_i64, moorage_heap_compare_swap_i64,
                                        moorage_heap_wait_until_i64, moorage_heap_test_i64> {};
template <>
struct sized_word<8, false> : word_calls<uint64_t, moorage_heap_atomic_u64, moorage_heap_compare_swap_u64,
                                         moorage_heap_wait_until_u64, moorage_heap_test_u64> {};

// Converts a T, such as a long long or a double, to and from the word of its size and sign.
template <class T> struct word_of : sized_word<sizeof(T), std::is_signed_v<T>> {
    static_assert(std::is_trivially_copyable_v<T>, "a word is copied as bytes");
    using bits = typename sized_word<sizeof(T), std::is_signed_v<T>>::type;

    static bits *at(const T *word) noexcept { return reinterpret_cast<bits *>(const_cast<T *>(word)); }
    static bits from(T value) noexcept { return same_bytes<bits>(value); }
    static T to(bits value) noexcept { return same_bytes<T>(value); }

  private:
    template <class To, class From> static To same_bytes(From value) noexcept {
        To copy;
        std::memcpy(&copy, &value, sizeof copy);
        return copy;
    }
};

// These keep an argument from deciding T, so that atomic_add(&a_long, 1, rank) compiles.
template <class T> using value_of = std::enable_if_t<std::is_trivially_copyable_v<T>, T>;
template <class T> using integer_of = std::enable_if_t<std::is_integral_v<T>, T>;

using heap_handle = handle<moorage_heap, moorage_heap_destroy>;

} // namespace detail

// Elements at the same offset on every rank. It moves, and keeps its heap alive.
//
// Its destructor is collective, so all ranks must end theirs in one order. No constructor runs.
template <class T> class symmetric {
    static_assert(std::is_trivially_copyable_v<T>, "peers write a symmetric allocation as bytes");

  public:
    symmetric() noexcept = default;
    symmetric(symmetric &&other) noexcept { swap(other); }
    symmetric &operator=(symmetric &&other) noexcept {
        symmetric(std::move(other)).swap(*this);
        return *this;
    }
    // If the ranks disagree here, the elements stay allocated until the heap ends.
    ~symmetric() {
        if (data_) moorage_heap_release(heap_->get(), data_);
    }

    // This rank's copy, and its name in the heap's calls. On a device's heap, only kernels reach it.
    T *data() const noexcept { return data_; }
    T &operator[](std::size_t index) const noexcept { return data_[index]; }
    T *begin() const noexcept { return data_; }
    T *end() const noexcept { return data_ + size_; }
    std::size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return size_ == 0; }

    // shmem_realloc. Collective. If it throws, the allocation is as it was.
    void resize(std::size_t count) {
        if (!heap_) throw error(MOORAGE_INVALID, "the allocation is of no heap");
        const std::size_t bytes = bytes_for(count);
        data_ = static_cast<T *>(
            data_ ? detail::output_of<void *>(moorage_heap_realloc, heap_->get(), data_, bytes)
                  : detail::output_of<void *>(moorage_heap_align, heap_->get(), alignof(T), bytes));
        size_ = count;
    }
    // What the destructor does, but it reports a failure. Collective.
    void free() {
        if (data_) resize(0);
        heap_.reset();
    }

    void swap(symmetric &other) noexcept {
        heap_.swap(other.heap_);
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
    }

  private:
    friend class heap;

    symmetric(std::shared_ptr<detail::heap_handle> of, void *address, std::size_t count) noexcept
        : heap_(std::move(of)), data_(static_cast<T *>(address)), size_(count) {}

    // A count that overflows still takes part in the collective, which refuses it on every rank.
    static std::size_t bytes_for(std::size_t count) noexcept {
        return count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T);
    }

    std::shared_ptr<detail::heap_handle> heap_;
    T *data_ = nullptr;
    std::size_t size_ = 0;
};

// Memory at the same offset on every rank. It moves, and ends with the last of its allocations.
//
// Making and ending it are collective, and so are the methods that are not const. Other threads may
// call the const ones meanwhile. A pointer names a rank's copy by this rank's address of it.
class heap {
  public:
    heap() noexcept = default;
    explicit heap(const moorage_group *ranks, const moorage_heap_options &options = heap_options())
        : owned_(std::make_shared<detail::heap_handle>()) {
        owned_->reset(detail::output_of<moorage_heap *>(moorage_heap_create, ranks, &options));
    }
    explicit heap(const group &ranks, const moorage_heap_options &options = heap_options())
        : heap(ranks.get(), options) {}
    heap(heap &&) noexcept = default;
    heap &operator=(heap &&) noexcept = default;

    // What the destructor does, but it reports a failure. Its allocations must have ended.
    void destroy() {
        if (owned_.use_count() > 1) throw error(MOORAGE_BUSY, "the heap still has allocations");
        if (auto last = std::move(owned_)) moorage::check(moorage_heap_destroy(last->release()));
    }

    moorage_heap *get() noexcept { return owned_ ? owned_->get() : nullptr; }
    const moorage_heap *get() const noexcept { return owned_ ? owned_->get() : nullptr; }
    explicit operator bool() const noexcept { return owned_ != nullptr; }

    std::size_t rank() const noexcept { return moorage_heap_rank(get()); }
    std::size_t ranks() const noexcept { return moorage_heap_ranks(get()); }
    std::size_t capacity() const noexcept { return moorage_heap_capacity(get()); }
    std::size_t allocated() const noexcept { return moorage_heap_allocated(get()); }

    template <class T>
    [[nodiscard]] symmetric<T> malloc(std::size_t count, std::size_t alignment = alignof(T)) {
        const std::size_t bytes = symmetric<T>::bytes_for(count);
        const std::size_t least = alignment < alignof(T) ? alignof(T) : alignment;
        return {owned_, detail::output_of<void *>(moorage_heap_align, get(), least, bytes), count};
    }
    template <class T> [[nodiscard]] symmetric<T> calloc(std::size_t count) {
        static_assert(alignof(T) <= 16, "calloc aligns to 16 bytes; use malloc");
        return {owned_, detail::output_of<void *>(moorage_heap_calloc, get(), count, sizeof(T)), count};
    }
    // One allocation for each count, in a single collective.
    template <class T>
    [[nodiscard]] std::vector<symmetric<T>> alloc_many(const std::vector<std::size_t> &counts) {
        std::vector<std::size_t> sizes, alignments(counts.size(), alignof(T));
        for (std::size_t count : counts) sizes.push_back(symmetric<T>::bytes_for(count));
        std::vector<void *> addresses(counts.size());
        std::vector<symmetric<T>> all(counts.size());
        moorage::check(moorage_heap_alloc_many(get(), sizes.data(), alignments.data(), sizes.size(),
                                               addresses.data()));
        for (std::size_t at = 0; at < all.size(); at++) all[at] = {owned_, addresses[at], counts[at]};
        return all;
    }
    // Makes objects that each rank has already symmetric. They must outlive the heap.
    template <class T> void make_symmetric(T *objects, std::size_t count = 1) {
        moorage::check(moorage_heap_make_symmetric(get(), objects, symmetric<T>::bytes_for(count)));
    }
    void grow(std::size_t bytes) { moorage::check(moorage_heap_grow(get(), bytes)); }
    void barrier() { moorage::check(moorage_heap_barrier(get())); }

    // Where loads and stores reach that rank's copy, or null.
    template <class T> T *ptr(T *address, std::size_t on) const {
        return static_cast<T *>(detail::output_of<void *>(moorage_heap_ptr, get(), address, on));
    }
    moorage_kernel_view kernel_view() const {
        return detail::output_of<moorage_kernel_view>(moorage_heap_kernel_view, get());
    }
    template <class T>
    moorage::descriptor descriptor(const T *address, std::size_t count, std::size_t on) const {
        return moorage::descriptor(detail::output_of<moorage_descriptor *>(
            moorage_heap_descriptor, get(), address, symmetric<T>::bytes_for(count), on));
    }
    // Freeing or resizing the allocation at `address` waits for that work of this rank.
    void hold_until(const void *address, const moorage_fence *work) const {
        moorage::check(moorage_heap_hold_until(get(), address, work));
    }

    // `data` may be device memory, here and below.
    template <class T> void put(T *target, const T *data, std::size_t count, std::size_t on) const {
        moorage::check(moorage_heap_put(get(), target, data, symmetric<T>::bytes_for(count), on));
    }
    template <class T> void get(T *data, const T *source, std::size_t count, std::size_t on) const {
        moorage::check(moorage_heap_get(get(), data, source, symmetric<T>::bytes_for(count), on));
    }
    template <class T> void put_value(T *target, const detail::value_of<T> &value, std::size_t on) const {
        put(target, &value, 1, on);
    }
    template <class T> T get_value(const T *source, std::size_t on) const {
        T value{};
        get(&value, source, 1, on);
        return value;
    }
    // These use `data`, or the batch's buffers, where they lie and until flush().
    template <class T> void start_put(T *target, const T *data, std::size_t count, std::size_t on) const {
        moorage::check(moorage_heap_start_put(get(), target, data, symmetric<T>::bytes_for(count), on));
    }
    template <class T> void start_get(T *data, const T *source, std::size_t count, std::size_t on) const {
        moorage::check(moorage_heap_start_get(get(), data, source, symmetric<T>::bytes_for(count), on));
    }
    void start_put(void *target, const moorage_batch &buffers, std::size_t on) const {
        moorage::check(moorage_heap_start_put_batch(get(), target, &buffers, on));
    }
    void start_get(const moorage_batch &buffers, const void *source, std::size_t on) const {
        moorage::check(moorage_heap_start_get_batch(get(), &buffers, source, on));
    }
    template <class T>
    void put_with_signal(T *target, const T *data, std::size_t count, uint64_t *word, uint64_t value,
                         signal_op operation, std::size_t on) const {
        moorage::check(moorage_heap_put_with_signal(get(), target, data, symmetric<T>::bytes_for(count),
                                                    word, value, static_cast<uint32_t>(operation), on));
    }
    void fence() const { moorage::check(moorage_heap_fence(get())); }
    void flush() const { moorage::check(moorage_heap_flush(get())); }
    void progress() const { moorage::check(moorage_heap_progress(get())); }

    // These three take any type of 4 or 8 bytes, such as a double, and the rest take integers. All
    // but atomic_set return what the word held.
    template <class T> T atomic_fetch(const T *word, std::size_t on) const {
        return atomic(word, MOORAGE_ATOMIC_FETCH, T{}, on);
    }
    template <class T> void atomic_set(T *word, detail::value_of<T> value, std::size_t on) const {
        using as = detail::word_of<T>;
        moorage::check(as::atomic(get(), as::at(word), MOORAGE_ATOMIC_SET, as::from(value), on, nullptr));
    }
    template <class T> T atomic_swap(T *word, detail::value_of<T> value, std::size_t on) const {
        return atomic(word, MOORAGE_ATOMIC_SWAP, value, on);
    }
    template <class T> T atomic_add(T *word, detail::integer_of<T> value, std::size_t on) const {
        return atomic(word, MOORAGE_ATOMIC_ADD, value, on);
    }
    template <class T> T atomic_and(T *word, detail::integer_of<T> value, std::size_t on) const {
        return atomic(word, MOORAGE_ATOMIC_AND, value, on);
    }
    template <class T> T atomic_or(T *word, detail::integer_of<T> value, std::size_t on) const {
        return atomic(word, MOORAGE_ATOMIC_OR, value, on);
    }
    template <class T> T atomic_xor(T *word, detail::integer_of<T> value, std::size_t on) const {
        return atomic(word, MOORAGE_ATOMIC_XOR, value, on);
    }
    template <class T>
    T atomic_compare_swap(T *word, detail::integer_of<T> expected, detail::integer_of<T> value,
                          std::size_t on) const {
        using as = detail::word_of<T>;
        return as::to(detail::output_of<typename as::bits>(as::compare_swap, get(), as::at(word),
                                                           as::from(expected), as::from(value), on));
    }

    // Waits until this rank's copy of a word compares so, and returns it. Running out of time throws.
    template <class T>
    T wait_until(const T *word, comparison how, detail::integer_of<T> value,
                 timeout most = timeout::forever()) const {
        using as = detail::word_of<T>;
        return as::to(detail::output_of<typename as::bits>(as::wait_until, get(), as::at(word),
                                                           static_cast<uint32_t>(how), as::from(value),
                                                           most.milliseconds()));
    }
    template <class T> bool test(const T *word, comparison how, detail::integer_of<T> value) const {
        using as = detail::word_of<T>;
        return detail::output_of<bool>(as::test, get(), as::at(word), static_cast<uint32_t>(how),
                                       as::from(value));
    }

  private:
    template <class T> T atomic(const T *word, uint32_t operation, T value, std::size_t on) const {
        using as = detail::word_of<T>;
        return as::to(detail::output_of<typename as::bits>(as::atomic, get(), as::at(word), operation,
                                                           as::from(value), on));
    }

    std::shared_ptr<detail::heap_handle> owned_;
};

} // namespace moorage

#endif
