// Turns raw CUDA streams into Moorage's, for cuda_mr.hpp. Nothing here is for users.

#ifndef MOORAGE_CUDA_STREAMS_HPP
#define MOORAGE_CUDA_STREAMS_HPP

#include <algorithm>
#include <cuda_runtime_api.h>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "device.hpp"
#include "stream.hpp"

namespace moorage::detail {

// The wrappers of the streams that were used last.
//
// A pool reuses busy bytes only for the wrapper that freed them, so a stream must get the same one
// each time. Its raw handle cannot say which, since the driver gives a destroyed stream's handle to
// the next one, while the old work may still run. CUDA's ids can: it never gives one out twice.
//
// A wrapper here may outlive its stream. It is then never found again, and neither its fences nor
// its destruction touch the raw handle.
class cuda_streams {
  public:
    using shared_stream = std::shared_ptr<const stream>;

    // Never destroyed, since the destructor of a static buffer may still need it.
    static cuda_streams &instance() {
        static cuda_streams *const streams = new cuda_streams;
        return *streams;
    }

    // `raw` is a live stream of the current GPU, or of `pools_gpu`.
    shared_stream wrap(cudaStream_t raw, uint32_t pools_gpu) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
        if (!raw) raw = cudaStreamPerThread;
#endif
        int current = 0;
        const uint32_t gpu =
            cudaGetDevice(&current) == cudaSuccess ? static_cast<uint32_t>(current) : pools_gpu;
        const std::optional<identity> id = identify(raw, gpu);
        if (shared_stream known = id ? find(*id) : nullptr) return known;

        shared_stream made;
        try {
            made = wrap_on(gpu, raw);
        } catch (const error &) {
            if (gpu == pools_gpu) throw;
            made = wrap_on(pools_gpu, raw);
        }
        if (id) remember(*id, made);
        return made;
    }

  private:
    // What the number of an identity is.
    enum class number_of { gpu, capture, stream };
    using identity = std::tuple<number_of, unsigned long long, cudaStream_t>;
    using entry = std::pair<identity, shared_stream>;

    // A stream that drops out is as safe as before. Its freed bytes only wait for their work.
    static constexpr std::size_t capacity = 64;

    // Empty if the runtime does not say. The stream then gets a new wrapper each time.
    static std::optional<identity> identify(cudaStream_t raw, uint32_t gpu) {
        if (!raw || raw == cudaStreamLegacy) return identity{number_of::gpu, gpu, nullptr};

        // CUDA does not promise that a capture allows the question for a stream's id.
        cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
        unsigned long long id = 0;
        if (cudaStreamGetCaptureInfo(raw, &capture, &id) != cudaSuccess) return {};
        if (capture == cudaStreamCaptureStatusActive) return identity{number_of::capture, id, raw};
        if (capture != cudaStreamCaptureStatusNone) return {};
        if (cudaStreamGetId(raw, &id) != cudaSuccess) return {};
        return identity{number_of::stream, id, raw};
    }

    static shared_stream wrap_on(uint32_t gpu, cudaStream_t raw) {
        const device opened("cuda:" + std::to_string(gpu));
        return std::make_shared<const stream>(stream::wrap(opened, raw));
    }

    shared_stream find(const identity &id) {
        const std::lock_guard<std::mutex> lock(mutex_);
        const auto found = std::find_if(entries_.begin(), entries_.end(),
                                        [&](const entry &known) { return known.first == id; });
        if (found == entries_.end()) return nullptr;
        std::rotate(entries_.begin(), found, found + 1);
        return entries_.front().second;
    }

    void remember(const identity &id, const shared_stream &wrapper) {
        // Destroying a wrapper calls the driver, so this one goes after the lock does.
        shared_stream oldest;
        const std::lock_guard<std::mutex> lock(mutex_);
        if (entries_.size() == capacity) {
            oldest = std::move(entries_.back().second);
            entries_.pop_back();
        }
        entries_.emplace(entries_.begin(), id, wrapper);
    }

    std::mutex mutex_;
    // The one that was used last comes first.
    std::vector<entry> entries_;
};

} // namespace moorage::detail

#endif
