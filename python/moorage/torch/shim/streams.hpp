// PyTorch's CUDA streams and graph captures, as Moorage's.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "blocks.hpp"

namespace moorage_shim {

using c10::cuda::CUDAStream;
using StreamHandle = std::shared_ptr<moorage_stream>;

// PyTorch keeps its own streams for good. An external one may go at any time, and its id is its handle.
inline bool is_external(CUDAStream stream) {
    return stream.id() != 0 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

// A stream that is capturing a graph, or nothing.
struct Capturing {
    StreamHandle handle;
    unsigned long long id = 0;

    explicit operator bool() const { return id != 0; }
};

// Those of one GPU.
class Streams {
public:
    static Streams &of(c10::DeviceIndex gpu) {
        static auto &all = *new std::array<Streams, C10_COMPILE_TIME_MAX_GPUS>;
        return all.at(gpu);
    }

    StreamHandle handle(CUDAStream stream) {
        std::lock_guard held(lock_);
        return handle_locked(stream);
    }

    bool has_captures() {
        if (route_count_ == 0) return false;
        std::lock_guard held(lock_);
        // PyTorch 2.11 does not end the route of a capture that has failed.
        routes_.remove_if([](Route &route) { return route.has_ended(); });
        return (route_count_ = routes_.size()) > 0;
    }

    // It calls no driver unless PyTorch has announced a capture.
    Capturing capturing(CUDAStream stream) {
        unsigned long long id = has_captures() ? capture_id(stream) : 0;
        if (id == 0) return {};
        std::lock_guard held(lock_);
        for (Route &route : routes_) {
            if (route.joined.contains(stream) || (route.filter(stream) && join(route, stream))) {
                return {route.joined[stream].first, id};
            }
        }
        return {handle_locked(stream), id};
    }

    // Blocks until the work that PyTorch's own streams have so far is known to be over.
    void synchronize() {
        std::unique_lock held(lock_);
        auto all = kept_;
        held.unlock();
        for (auto &[raw, handle] : all) check(moorage_stream_synchronize(handle.get()));
    }

    void retain_graph_pool(c10::MempoolId_t id) {
        std::lock_guard held(lock_);
        GraphPool &graphs = graph_pools_[id];
        if (graphs.uses++ > 0) return;
        moorage_graph_pool *made = nullptr;
        check(moorage_graph_pool_create(&made));
        graphs.handle.reset(made, moorage_graph_pool_destroy);
    }

    void release_graph_pool(c10::MempoolId_t id) {
        std::lock_guard held(lock_);
        auto found = graph_pools_.find(id);
        if (found != graph_pools_.end() && --found->second.uses == 0) graph_pools_.erase(found);
    }

    int uses_of_graph_pool(c10::MempoolId_t id) {
        std::lock_guard held(lock_);
        auto found = graph_pools_.find(id);
        return found == graph_pools_.end() ? 0 : found->second.uses;
    }

    void begin_route(c10::MempoolId_t id, std::function<bool(cudaStream_t)> filter, CUDAStream current) {
        has_captures();
        retain_graph_pool(id);
        std::lock_guard held(lock_);
        Route &route = routes_.emplace_front(Route{id, graph_pools_[id].handle, std::move(filter), {}});
        ++route_count_;
        // use_mem_pool comes here too. Unlike a graph, it takes a stream that is not capturing.
        bool is_of_graph = capture_id(current) != 0 || !route.filter(current);
        if (is_of_graph && join(route, current)) route.origin = current;
    }

    void end_route(c10::MempoolId_t id) {
        std::lock_guard held(lock_);
        auto found = std::ranges::find(routes_, id, &Route::id);
        if (found != routes_.end()) routes_.erase(found);
        route_count_ = routes_.size();
    }

private:
    struct GraphPool {
        std::shared_ptr<moorage_graph_pool> handle;
        int uses = 0;
    };

    // PyTorch's word that the allocations on some streams are a graph pool's.
    struct Route {
        c10::MempoolId_t id;
        std::shared_ptr<moorage_graph_pool> graphs;
        std::function<bool(cudaStream_t)> filter;
        std::map<cudaStream_t, std::pair<StreamHandle, std::shared_ptr<moorage_capture_scope>>> joined;
        // The stream on which its capture begins, if it is a graph's.
        cudaStream_t origin = nullptr;
        std::thread::id thread = std::this_thread::get_id();
        bool has_begun = false;

        bool has_ended() {
            cudaStreamCaptureStatus status;
            if (!origin || cudaStreamIsCapturing(origin, &status) != cudaSuccess) return false;
            // PyTorch announces a capture just before it begins, so only another thread can come too early.
            has_begun |= status != cudaStreamCaptureStatusNone || thread == std::this_thread::get_id();
            return has_begun && status == cudaStreamCaptureStatusNone;
        }
    };

    static unsigned long long capture_id(CUDAStream stream) {
        cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
        unsigned long long id = 0;
        // The default stream never captures, and asking it may be an error while another does.
        if (stream.stream()) C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, &id));
        return status == cudaStreamCaptureStatusActive ? id : 0;
    }

    StreamHandle handle_locked(CUDAStream stream) {
        bool is_kept = !is_external(stream);
        if (auto known = kept_.find(stream); is_kept && known != kept_.end()) return known->second;
        if (!device_) {
            check(moorage_device_open(c10::str("cuda:", +stream.device_index()).c_str(), &device_));
        }
        moorage_stream *made = nullptr;
        check((is_kept ? moorage_stream_keep : moorage_stream_wrap)(device_, stream.stream(), &made));
        StreamHandle handle(made, moorage_stream_destroy);
        // The default stream has no captures to report, and its tensors then cost no call to the driver.
        if (!stream.stream()) check(moorage_stream_report_captures(made));
        if (is_kept) kept_[stream] = handle;
        return handle;
    }

    // False if the stream's capture belongs to another graph pool.
    bool join(Route &route, CUDAStream stream) {
        StreamHandle handle = handle_locked(stream);
        moorage_capture_scope *scope = nullptr;
        moorage_status status = moorage_graph_pool_capture_on(route.graphs.get(), handle.get(), &scope);
        if (status == MOORAGE_INVALID) return false;
        check(status);
        route.joined[stream] = {handle, {scope, moorage_capture_scope_destroy}};
        return true;
    }

    std::mutex lock_;
    moorage_device *device_ = nullptr;
    std::map<cudaStream_t, StreamHandle> kept_;
    std::map<c10::MempoolId_t, GraphPool> graph_pools_;
    // The latest first.
    std::list<Route> routes_;
    std::atomic<int> route_count_ = 0;
};

// Memory that is asleep has no work, so it needs no hold.
inline void check_hold(moorage_status status) {
    if (status != MOORAGE_SUSPENDED) check(status);
}

// Holds a buffer for the graph that a stream is capturing. As a read, it makes the stream wait for no other.
inline void hold_for_graph(moorage_buffer *buffer, const moorage_stream *stream) {
    moorage_use use;
    moorage_status status = moorage_buffer_read_on(buffer, stream, &use);
    check_hold(status == MOORAGE_OK ? moorage_use_end(&use) : status);
}

// The work that a stream has so far. Holding a buffer for it leaves the order of all streams as it is.
class WorkSoFar {
public:
    explicit WorkSoFar(CUDAStream stream) {
        Streams &streams = Streams::of(stream.device_index());
        Capturing capturing = streams.capturing(stream);
        stream_ = capturing ? capturing.handle : streams.handle(stream);
        moorage_fence *fence = nullptr;
        // Captured work has no fence.
        moorage_status status = capturing ? MOORAGE_BUSY : moorage_stream_fence(stream_.get(), &fence);
        if (status != MOORAGE_BUSY) check(status);
        fence_.reset(fence);
    }

    void hold(moorage_buffer *buffer) const {
        if (!fence_) return hold_for_graph(buffer, stream_.get());
        check(moorage_buffer_hold_until(buffer, fence_.get()));
    }

private:
    StreamHandle stream_;
    std::unique_ptr<moorage_fence, void (*)(moorage_fence *)> fence_{nullptr, moorage_fence_destroy};
};

}  // namespace moorage_shim
