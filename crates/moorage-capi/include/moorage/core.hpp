// What the other C++ headers share: errors, and the base of every handle.

#ifndef MOORAGE_CORE_HPP
#define MOORAGE_CORE_HPP

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <new>
#include <stdexcept>
#include <utility>

#include "../moorage.h"

// Marks a function that kernels can call too.
#if defined(__CUDACC__) || defined(__HIP__)
#define MOORAGE_HOST_DEVICE __attribute__((host)) __attribute__((device))
#else
#define MOORAGE_HOST_DEVICE
#endif

namespace moorage {

// Any failure but running out of memory.
class error : public std::runtime_error {
  public:
    error(moorage_status status, const char *cause) : std::runtime_error(cause), status_(status) {}
    moorage_status status() const noexcept { return status_; }

  private:
    moorage_status status_;
};

// A std::bad_alloc that has the pool's figures in what().
class out_of_memory : public std::bad_alloc {
  public:
    explicit out_of_memory(const char *cause) : cause_(cause) {}
    const char *what() const noexcept override { return cause_.what(); }

  private:
    std::runtime_error cause_;
};

// Calls here name the namespace, or they would also find a global check() of the user's.
inline void check(moorage_status status) {
    if (status == MOORAGE_OUT_OF_MEMORY) throw out_of_memory(moorage_last_error());
    if (status != MOORAGE_OK) throw error(status, moorage_last_error());
}

// How long to wait. Any std::chrono duration converts to it, rounded up to milliseconds.
class timeout {
  public:
    template <class Rep, class Period>
    constexpr timeout(std::chrono::duration<Rep, Period> time) noexcept {
        const double wanted = std::chrono::duration<double, std::milli>(time).count();
        if (wanted >= 1e18) return;
        milliseconds_ = wanted > 0 ? static_cast<int64_t>(wanted) : 0;
        if (static_cast<double>(milliseconds_) < wanted) milliseconds_++;
    }
    static constexpr timeout forever() noexcept { return std::chrono::hours::max(); }

    // As the C functions take it.
    constexpr int64_t milliseconds() const noexcept { return milliseconds_; }

  private:
    int64_t milliseconds_ = -1;
};

// Owns a C handle. It moves and is never copied, and a moved-from one is null.
//
// It converts to the const C pointer, so it can go to any function that only borrows one.
template <class C, auto Destroy> class handle {
  public:
    handle() noexcept = default;
    explicit handle(C *owned) noexcept : owned_(owned) {}
    handle(handle &&other) noexcept : owned_(other.release()) {}
    handle &operator=(handle &&other) noexcept {
        reset(other.release());
        return *this;
    }
    ~handle() { reset(); }

    C *get() noexcept { return owned_; }
    const C *get() const noexcept { return owned_; }
    operator const C *() const & noexcept { return owned_; }
    // The pointer would outlive a temporary.
    operator const C *() const && = delete;
    explicit operator bool() const noexcept { return owned_ != nullptr; }

    // Gives the C handle up to the caller.
    [[nodiscard]] C *release() noexcept { return std::exchange(owned_, nullptr); }
    void reset(C *owned = nullptr) noexcept {
        if (C *old = std::exchange(owned_, owned)) Destroy(old);
    }

  protected:
    // For a C function that takes the handle and nulls it, or leaves it on failure.
    C **place() noexcept { return &owned_; }

  private:
    C *owned_ = nullptr;
};

namespace detail {

template <class T> std::size_t bytes_of(std::size_t count) {
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(T)) {
        throw std::bad_array_new_length();
    }
    return count * sizeof(T);
}

// Calls a C function whose last argument is its output, and returns that.
template <class Output, class Function, class... Arguments>
Output output_of(Function function, Arguments &&...arguments) {
    Output output{};
    moorage::check(function(arguments..., &output));
    return output;
}

// Whether a call succeeded. It throws unless that gave MOORAGE_OK or `expected`.
inline bool succeeded(moorage_status status, moorage_status expected) {
    if (status != expected) moorage::check(status);
    return status == MOORAGE_OK;
}

// A struct that may grow, with every field at its default.
template <class Struct> Struct sized() noexcept {
    Struct value{};
    value.struct_size = sizeof value;
    return value;
}

// The same as a type, for options and callbacks.
template <class Struct> struct defaults : Struct {
    defaults() noexcept : Struct(detail::sized<Struct>()) {}
};

} // namespace detail

} // namespace moorage

#endif
