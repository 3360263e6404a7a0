// Captures, temporaries, graph pools and launches.
// Runs on: cuda hip7

#include <moorage/pool.hpp>
#include <thread>

#include "driver.h"

using moorage::error;

constexpr std::size_t MiB = 1 << 20;

static void destroy_graph(void *made) {
    EXPECT(!GPU_CALL("cuGraphExecDestroy", "hipGraphExecDestroy", (void *))(made));
}

using graph = moorage::handle<void, destroy_graph>;

// Captures what `work` enqueues, and gives the executable.
template <class Work> static graph capture(const moorage::stream &stream, Work work) {
    void *captured, *executable;
    EXPECT(!GPU_CALL("cuStreamBeginCapture_v2", "hipStreamBeginCapture", (void *, int))(stream.raw(), 0));
    work();
    EXPECT(!GPU_CALL("cuStreamEndCapture", "hipStreamEndCapture", (void *, void **))(
        stream.raw(), &captured));
    EXPECT(!GPU_CALL("cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags",
                     (void **, void *, uint64_t))(&executable, captured, 0));
    EXPECT(!GPU_CALL("cuGraphDestroy", "hipGraphDestroy", (void *))(captured));
    return graph(executable);
}

static void launch(graph &executable, const moorage::stream &stream) {
    EXPECT(!GPU_CALL("cuGraphLaunch", "hipGraphLaunch", (void *, void *))(executable.get(), stream.raw()));
}

static moorage::pool pool_of(const moorage::device &gpu, uint32_t kind) {
    return moorage::pool(moorage::source(gpu, kind));
}

static std::size_t pending(const moorage::pool &pool, const moorage::stream &stream) {
    stream.synchronize();
    pool.trim();
    return pool.stats().pending;
}

static void a_graph_holds_its_buffers(const moorage::device &gpu) {
    const auto pool = pool_of(gpu, MOORAGE_KIND_DEVICE);
    const moorage::stream stream(gpu);
    auto buffer = pool.alloc(256);
    auto scope = stream.capture_scope();
    auto executable = capture(stream, [&] {
        auto guard = buffer.use_on(stream);
        gpu_memset_async(guard.get(), 1, 256, stream.raw());
        EXPECT(throws<error>([&] { guard.finish(); }, "graph capture") && !guard.get());
        EXPECT(throws<error>([&] { static_cast<void>(stream.fence()); }, "graph capture"));
    });
    scope.reset();
    buffer.reset();
    EXPECT(pending(pool, stream) == 256);
    executable.reset();
    while (pending(pool, stream) != 0) std::this_thread::yield();
}

// The bytes that a graph holds of a buffer whose use spans its whole capture.
template <class Begin>
static std::size_t held_by_a_spanned_capture(const moorage::device &gpu, bool notes, Begin begin) {
    const auto pool = pool_of(gpu, MOORAGE_KIND_DEVICE);
    const moorage::stream owned(gpu), stream = moorage::stream::wrap(gpu, owned.raw());
    auto buffer = pool.alloc(256);
    auto guard = begin(buffer, stream);
    const auto executable = capture(stream, [&] {
        gpu_launch(stream.raw(), [](void *) {}, nullptr);
        if (notes) guard.note_capture();
    });
    guard.end();
    buffer.reset();
    return pending(pool, stream);
}

static void uses_that_span_a_capture(const moorage::device &gpu) {
    const auto write = [](auto &buffer, auto &stream) { return buffer.use_on(stream); };
    const auto read = [](auto &buffer, auto &stream) { return buffer.read_on(stream); };
    EXPECT(held_by_a_spanned_capture(gpu, true, write) == 256);
    EXPECT(held_by_a_spanned_capture(gpu, true, read) == 256);
    EXPECT(held_by_a_spanned_capture(gpu, false, write) == 0);

    // A scope inside the use shows that there may have been a capture.
    const auto pool = pool_of(gpu, MOORAGE_KIND_DEVICE);
    const moorage::stream stream(gpu);
    auto buffer = pool.alloc(256);
    auto guard = buffer.use_on(stream);
    stream.capture_scope().reset();
    guard.end();
    buffer.reset();
    EXPECT(pending(pool, stream) == 256);
}

static void graphs_of_a_pool_share_temporaries(const moorage::device &gpu) {
    const auto pool = pool_of(gpu, MOORAGE_KIND_DEVICE);
    const auto stream = moorage::stream(gpu), kept = moorage::stream::keep(gpu, stream.raw());
    kept.report_captures();
    const moorage::graph_pool shared;
    std::vector<graph> graphs;
    for (int count = 0; count < 3; count++) {
        const auto scope = shared.capture_on(kept);
        graphs.push_back(capture(kept, [&] {
            for (int layer = 0; layer < 4; layer++) pool.alloc(2 * MiB, kept).fill(0, kept);
        }));
    }
    EXPECT(pool.stats().pending == 2 * MiB);

    const auto scope = shared.capture_on(kept);
    graphs.push_back(capture(kept, [&] {
        void *temporary = pool.alloc(2 * MiB, kept).address();
        EXPECT(pool.alloc(2 * MiB, kept).address() == temporary);
        EXPECT(pool.alloc(2 * MiB, kept, MOORAGE_ALLOC_LASTING).address() != temporary);
        EXPECT(throws<error>([&] { static_cast<void>(shared.launch_on(kept)); }, "graph capture"));
    }));
}

static void a_later_graph_reuses_a_passed_output(const moorage::device &gpu) {
    const auto pool = pool_of(gpu, MOORAGE_KIND_DEVICE);
    const moorage::stream stream(gpu);
    const moorage::graph_pool shared;
    const auto scope = shared.capture_on(stream);
    moorage::buffer output;
    const auto forward = capture(stream, [&] {
        output = pool.alloc(2 * MiB, stream);
        output.fill(1, stream);
    });
    EXPECT(!output.pass_to_capture(stream));
    OK(moorage_buffer_pass_to_capture(output.get(), stream, nullptr));
    const auto backward = capture(stream, [&] {
        void *address = output.address();
        EXPECT(output.pass_to_capture(stream));
        output.reset();
        EXPECT(pool.alloc(2 * MiB, stream).address() == address);
    });
}

static bool a_capture_reuses_blocks(const moorage::device &gpu, uint32_t kind) {
    const moorage::block_pool pool(moorage::source(gpu, kind), 256);
    const moorage::stream stream(gpu);
    const auto scope = stream.capture_scope();
    bool reuses = false;
    capture(stream, [&] {
        auto first = pool.acquire(stream);
        void *address = first.address();
        first.fill(0, stream);
        first.reset();
        reuses = pool.acquire(stream).address() == address;
    });
    return reuses;
}

static void launches_are_ordered(const moorage::device &gpu) {
    const auto pool = pool_of(gpu, MOORAGE_KIND_PINNED);
    const moorage::stream stream(gpu), side(gpu), other(gpu);
    auto input = pool.alloc(64), output = pool.alloc(64);
    moorage::graph_pool graphs;
    auto scope = graphs.capture_on(stream), side_scope = graphs.capture_on(side);
    auto executable = capture(stream, [&] {
        side.wait_for_stream(stream);
        output.copy_from(input, side);
        stream.wait_for_stream(side);
    });
    scope.reset();
    side_scope.reset();

    sem_t *stall = gpu_stall(other.raw());
    input.fill(7, other);
    auto guard = graphs.launch_on(stream);
    launch(executable, stream);
    EXPECT(throws<error>([&] { output.data(); }, "launch guard"));
    EXPECT(throws<error>([&] { static_cast<void>(graphs.launch_on(other)); }, "launch guard"));
    const auto launched = guard.finish();
    EXPECT(!guard && !launched.poll() && throws<error>([&] { guard.finish(); }, "has ended"));
    gpu_resume(stall);
    EXPECT(output.data<char>()[63] == 7);

    // A guard keeps its graph pool and its stream, and stays on its thread if the stream does.
    auto per_thread = moorage::stream::wrap(gpu, reinterpret_cast<void *>(2));
    input.data<char>()[63] = 8;
    guard = graphs.launch_on(per_thread);
    launch(executable, per_thread);
    per_thread.reset();
    graphs.reset();
    std::thread([&] { EXPECT(throws<error>([&] { guard.finish(); }, "another thread") && guard); }).join();
    guard.reset();
    EXPECT(output.data<char>()[63] == 8);
}

int main() {
    const moorage::device gpu(gpu_name(0));
    const auto current = gpu.make_current();
    a_graph_holds_its_buffers(gpu);
    uses_that_span_a_capture(gpu);
    graphs_of_a_pool_share_temporaries(gpu);
    a_later_graph_reuses_a_passed_output(gpu);
    EXPECT(a_capture_reuses_blocks(gpu, MOORAGE_KIND_DEVICE));
    EXPECT(!a_capture_reuses_blocks(gpu, MOORAGE_KIND_PINNED));
    launches_are_ordered(gpu);
}
