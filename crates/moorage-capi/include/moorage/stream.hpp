// Streams, fences, tickets and graphs.

#ifndef MOORAGE_STREAM_HPP
#define MOORAGE_STREAM_HPP

#include <memory>

#include "device.hpp"

namespace moorage {

// The end of some work. Waiting for one that has failed throws.
class fence : public handle<moorage_fence, moorage_fence_destroy> {
  public:
    using handle::handle;

    fence clone() const {
        return fence(detail::output_of<moorage_fence *>(moorage_fence_clone, get()));
    }

    // Whether it has passed.
    [[nodiscard]] bool poll() const { return detail::output_of<bool>(moorage_fence_poll, get()); }
    void wait() const { moorage::check(moorage_fence_wait(get(), -1)); }
    // False if the time runs out.
    [[nodiscard]] bool wait_for(timeout time) const {
        const moorage_status status = moorage_fence_wait(get(), time.milliseconds());
        if (status != MOORAGE_TIMEOUT) moorage::check(status);
        return status == MOORAGE_OK;
    }

    // Calls callback(status) once, as moorage_fence_notify does. It must not throw.
    template <class Callback> void notify(Callback callback) const {
        auto owned = std::make_unique<Callback>(std::move(callback));
        const auto call = [](void *context, moorage_status status) noexcept {
            (*std::unique_ptr<Callback>(static_cast<Callback *>(context)))(status);
        };
        moorage::check(moorage_fence_notify(get(), call, owned.get()));
        static_cast<void>(owned.release());
    }
};

// A promise to say when some work is over. If it is destroyed uncompleted, its fence fails, and the
// memory behind that is never reused.
class ticket : public handle<moorage_ticket, moorage_ticket_destroy> {
  public:
    using handle::handle;

    // A ticket, and the fence that passes when it is completed.
    [[nodiscard]] static std::pair<ticket, fence> create() {
        moorage_ticket *made = nullptr;
        fence its(detail::output_of<moorage_fence *>(moorage_ticket_create, &made));
        return {ticket(made), std::move(its)};
    }

    // Promises that the work will not touch the memory again. The ticket is null afterwards.
    void complete() { moorage::check(moorage_ticket_complete(release())); }
};

// While this lives, its stream may capture a graph.
using capture_scope = handle<moorage_capture_scope, moorage_capture_scope_destroy>;

// A queue of asynchronous work.
class stream : public handle<moorage_stream, moorage_stream_destroy> {
  public:
    using handle::handle;

    // A new stream, which Moorage owns.
    explicit stream(const moorage_device *of)
        : handle(detail::output_of<moorage_stream *>(moorage_stream_create, of)) {}
    explicit stream(const device &of) : stream(of.get()) {}

    // Your own stream, which must outlive the result. Null is a GPU's default stream.
    static stream wrap(const moorage_device *of, void *raw_stream) {
        return stream(detail::output_of<moorage_stream *>(moorage_stream_wrap, of, raw_stream));
    }
    // The same with cheaper uses, for the promises that moorage_stream_keep lists.
    static stream keep(const moorage_device *of, void *raw_stream) {
        return stream(detail::output_of<moorage_stream *>(moorage_stream_keep, of, raw_stream));
    }
    stream clone() const {
        return stream(detail::output_of<moorage_stream *>(moorage_stream_clone, get()));
    }

    // The driver's handle, as in raw<cudaStream_t>().
    template <class Raw = void *> Raw raw() const noexcept {
        return static_cast<Raw>(moorage_stream_raw(get()));
    }
    uint64_t id() const noexcept { return moorage_stream_id(get()); }

    void set_eager(bool eager) const { moorage::check(moorage_stream_set_eager(get(), eager)); }
    void report_captures() const { moorage::check(moorage_stream_report_captures(get())); }

    void synchronize() const { moorage::check(moorage_stream_synchronize(get())); }
    // A fence after the work so far.
    [[nodiscard]] moorage::fence fence() const {
        return moorage::fence(detail::output_of<moorage_fence *>(moorage_stream_fence, get()));
    }

    // Makes later work wait for a fence, or for the work that another stream has so far.
    void wait(const moorage_fence *end) const { moorage::check(moorage_stream_wait(get(), end)); }
    void wait(const moorage::fence &end) const { wait(end.get()); }
    void wait_for_stream(const moorage_stream *other) const {
        moorage::check(moorage_stream_wait_for_stream(get(), other));
    }

    [[nodiscard]] moorage::capture_scope capture_scope() const {
        return moorage::capture_scope(
            detail::output_of<moorage_capture_scope *>(moorage_stream_capture_scope, get()));
    }
};

namespace detail {

inline void end_launch(moorage_launch *launch) noexcept { moorage_launch_finish(&launch, nullptr); }

} // namespace detail

// While this lives, one stream may launch the graphs of a graph pool. Its end fences them.
class launch_guard : public handle<moorage_launch, detail::end_launch> {
  public:
    using handle::handle;

    // Ends it now, and gives the fence of the launches.
    fence finish() {
        return fence(detail::output_of<moorage_fence *>(moorage_launch_finish, place()));
    }
};

// Graphs that never run at the same time, and so share the memory of their temporaries.
class graph_pool : public handle<moorage_graph_pool, moorage_graph_pool_destroy> {
  public:
    using handle::handle;

    graph_pool() : handle(detail::output_of<moorage_graph_pool *>(moorage_graph_pool_create)) {}

    [[nodiscard]] capture_scope capture_on(const moorage_stream *on) const {
        return capture_scope(
            detail::output_of<moorage_capture_scope *>(moorage_graph_pool_capture_on, get(), on));
    }
    [[nodiscard]] launch_guard launch_on(const moorage_stream *on) const {
        return launch_guard(
            detail::output_of<moorage_launch *>(moorage_graph_pool_launch_on, get(), on));
    }
};

} // namespace moorage

#endif
