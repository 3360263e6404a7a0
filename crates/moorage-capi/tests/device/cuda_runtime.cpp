// The calls of the CUDA runtime that rmm.cpp makes, over the double. The real runtime needs
// undocumented tables of the driver's, so it refuses a double.

#include <cuda_runtime_api.h>
#include <map>
#include <mutex>

#include "../c/driver.h"

static std::mutex ids_mutex;
static std::map<cudaStream_t, unsigned long long> ids;

// The two interfaces share their codes.
static cudaError_t status_of(int driver_status) { return static_cast<cudaError_t>(driver_status); }

static unsigned long long new_id() {
    static unsigned long long last = 0;
    return ++last;
}

cudaError_t cudaGetDevice(int *device) {
    return status_of(GPU_CALL("cuCtxGetDevice", "", (int *))(device));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    const int status = GPU_CALL("cuStreamCreate", "", (cudaStream_t *, unsigned))(stream, flags);
    const std::lock_guard<std::mutex> lock(ids_mutex);
    if (status == 0) ids[*stream] = new_id();
    return status_of(status);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const std::lock_guard<std::mutex> lock(ids_mutex);
    ids.erase(stream);
    return status_of(GPU_CALL("cuStreamDestroy_v2", "", (cudaStream_t))(stream));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *, const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
    return status_of(GPU_CALL("cuStreamGetCaptureInfo_v2", "",
                              (void *, void *, void *, void *, void *, void *))(
        stream, status, id, nullptr, nullptr, nullptr));
}

// A stream that was made through the driver has no id here, which lets a test see a failure.
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long *id) {
    cudaStreamCaptureStatus capture;
    EXPECT(!cudaStreamGetCaptureInfo(stream, &capture) && capture == cudaStreamCaptureStatusNone);
    const std::lock_guard<std::mutex> lock(ids_mutex);
    if (stream == cudaStreamPerThread) {
        thread_local const unsigned long long per_thread = new_id();
        *id = per_thread;
    } else if (ids.count(stream)) {
        *id = ids[stream];
    } else {
        return cudaErrorInvalidResourceHandle;
    }
    return cudaSuccess;
}
