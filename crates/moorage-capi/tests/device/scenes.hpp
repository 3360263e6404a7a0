// What the tests make a double's streams do: be late, and capture graphs.

#ifndef SCENES_HPP
#define SCENES_HPP

#include <chrono>
#include <thread>

#include "../c/driver.h"

// A kernel that writes `byte` over a range a little later, with nobody's help. Code that waits for
// it goes on afterwards, and code that does not is ahead of it on all but the slowest run.
class late_write {
  public:
    late_write(void *stream, void *target, int byte, size_t size) : stream_(stream) {
        const auto pause = [](void *) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
        gpu_launch(stream, pause, nullptr);
        gpu_memset_async(target, byte, size, stream);
    }
    void await() const { gpu_stream_synchronize(stream_); }

  private:
    void *stream_;
};

// The work that `record` gives a stream, as a graph.
class captured_graph {
  public:
    template <class Record> captured_graph(void *stream, Record record) : stream_(stream) {
        const int global_mode = 0;
        EXPECT(!GPU_CALL("cuStreamBeginCapture_v2", "hipStreamBeginCapture", (void *, int))(
            stream, global_mode));
        record();
        void *graph = nullptr;
        EXPECT(!GPU_CALL("cuStreamEndCapture", "hipStreamEndCapture", (void *, void **))(stream, &graph));
        EXPECT(!GPU_CALL("cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags",
                         (void **, void *, uint64_t))(&executable_, graph, 0));
        EXPECT(!GPU_CALL("cuGraphDestroy", "hipGraphDestroy", (void *))(graph));
    }
    captured_graph(const captured_graph &) = delete;
    ~captured_graph() {
        EXPECT(!GPU_CALL("cuGraphExecDestroy", "hipGraphExecDestroy", (void *))(executable_));
    }

    void run() const {
        EXPECT(!GPU_CALL("cuGraphLaunch", "hipGraphLaunch", (void *, void *))(executable_, stream_));
        gpu_stream_synchronize(stream_);
    }

  private:
    void *stream_;
    void *executable_ = nullptr;
};

// Reads device memory on a stream of its own, so it waits for no other work.
template <class T> T peek(const T *address) {
    void *stream = gpu_stream_create();
    T value;
    gpu_memcpy_async(&value, address, sizeof value, stream);
    gpu_stream_synchronize(stream);
    gpu_stream_destroy(stream);
    return value;
}

#endif
