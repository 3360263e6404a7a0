// Device objects with twins on the host.

#ifndef MOORAGE_SHADOW_HPP
#define MOORAGE_SHADOW_HPP

#include <type_traits>

#include "stream.hpp"

namespace moorage {

// Both halves of a new object. They last until it is freed, or its pool is destroyed.
template <class T> struct shadow {
    T *object; // on the device
    T *twin;
};

// While this lives, one stream's kernels may use every object of a shadow pool, and its end fences
// them. It only borrows the pool and the stream: both must outlive it.
class shadow_guard {
  public:
    shadow_guard(moorage_shadow_pool *objects, const moorage_stream *on)
        : objects_(objects), on_(on) {
        moorage::check(moorage_shadow_begin_use(objects, on));
    }
    shadow_guard(shadow_guard &&other) noexcept
        : objects_(std::exchange(other.objects_, nullptr)), on_(other.on_) {}
    shadow_guard &operator=(shadow_guard &&other) noexcept {
        shadow_guard old(std::move(other));
        std::swap(objects_, old.objects_);
        std::swap(on_, old.on_);
        return *this;
    }
    ~shadow_guard() {
        if (objects_) moorage_shadow_end_use(objects_, on_);
    }

    // Ends the use now, as the destructor would.
    void end() { moorage::check(moorage_shadow_end_use(std::exchange(objects_, nullptr), on_)); }
    // Ends it with an event, so that nothing which waits for the objects waits for later work.
    fence finish() {
        return fence(detail::output_of<moorage_fence *>(moorage_shadow_finish_use,
                                                        std::exchange(objects_, nullptr), on_));
    }

  private:
    moorage_shadow_pool *objects_;
    const moorage_stream *on_;
};

// Objects are known by their device pointers. A null one has a null twin, and nothing to free or to
// copy. A null stream is the GPU's default stream. The destructor may wait for the GPU, as
// moorage_shadow_pool_destroy says.
class shadow_pool : public handle<moorage_shadow_pool, moorage_shadow_pool_destroy> {
  public:
    using handle::handle;

    // With pinned twins, leave a twin alone until your own copy of it has run.
    shadow_pool(const moorage_pool *objects, const moorage_pool *twins)
        : handle(detail::output_of<moorage_shadow_pool *>(moorage_shadow_pool_create, objects,
                                                          twins)) {}
    // With pageable twins, as NCCL has.
    static shadow_pool pageable(const moorage_pool *objects) {
        return shadow_pool(
            detail::output_of<moorage_shadow_pool *>(moorage_shadow_pool_create_pageable, objects));
    }

    // One object of `count` zeroed elements. Its twin is marked as changed.
    template <class T> [[nodiscard]] shadow<T> alloc(const moorage_stream *on, std::size_t count = 1) {
        static_assert(std::is_trivially_copyable_v<T>, "no constructor or destructor is run");
        void *object = nullptr, *its_twin = nullptr;
        moorage::check(moorage_shadow_alloc(get(), detail::bytes_of<T>(count), alignof(T), on,
                                            &object, &its_twin));
        return {static_cast<T *>(object), static_cast<T *>(its_twin)};
    }
    // Both halves are reused only after the work that the stream has so far.
    void free(void *object, const moorage_stream *on) {
        moorage::check(moorage_shadow_release(get(), object, on));
    }

    // These three are the C functions of their names. They throw if the object is too small for a T.
    template <class T> const T *twin(const T *object) const {
        return checked_twin<const void>(moorage_shadow_twin, get(), object);
    }
    template <class T> T *to_host(const T *object) const {
        return checked_twin<void>(moorage_shadow_to_host, get(), object);
    }
    template <class T> T *edit(const T *object) {
        return checked_twin<void>(moorage_shadow_edit, get(), object);
    }

    // These four are asynchronous.
    void upload(const void *object, const moorage_stream *on) {
        if (object) moorage::check(moorage_shadow_upload(get(), object, on));
    }
    void download(const void *object, const moorage_stream *on) {
        if (object) moorage::check(moorage_shadow_download(get(), object, on));
    }
    void upload_changed(const moorage_stream *on) {
        moorage::check(moorage_shadow_upload(get(), nullptr, on));
    }
    void download_all(const moorage_stream *on) {
        moorage::check(moorage_shadow_download(get(), nullptr, on));
    }

    [[nodiscard]] shadow_guard use_on(const moorage_stream *on) & { return shadow_guard(get(), on); }
    // Later uses, and the reuse of the objects, come after this work that Moorage did not see.
    void hold_until(const moorage_fence *end) {
        moorage::check(moorage_shadow_hold_until(get(), end));
    }
    void hold_until(const fence &end) { hold_until(end.get()); }
    void wait() { moorage::check(moorage_shadow_wait(get())); }

    std::size_t count() const noexcept { return moorage_shadow_count(get()); }
    // The bytes of an object.
    std::size_t size(const void *object) const {
        return detail::output_of<std::size_t>(moorage_shadow_size, get(), object);
    }

  private:
    template <class Void, class Find, class Pool, class T>
    std::conditional_t<std::is_const_v<Void>, const T, T> *checked_twin(Find find, Pool *objects,
                                                                        const T *object) const {
        if constexpr (!std::is_void_v<T>) {
            if (object && size(object) < sizeof(T)) {
                throw error(MOORAGE_INVALID, "the shadow object is smaller than its pointer's type");
            }
        }
        using Twin = std::conditional_t<std::is_const_v<Void>, const T, T>;
        return static_cast<Twin *>(detail::output_of<Void *>(find, objects, object));
    }
};

} // namespace moorage

#endif
