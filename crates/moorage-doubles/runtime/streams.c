// Streams and events.

#include "runtime.h"

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return FORWARD(cuCtxGetStreamPriorityRange, least, greatest);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return FORWARD(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return FORWARD(cuStreamCreateWithPriority, stream, flags, priority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return FORWARD(cuStreamDestroy, stream); }

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
  return FORWARD(cuStreamGetFlags, stream, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  return FORWARD(cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return FORWARD(cuStreamQuery, stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return FORWARD(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return FORWARD(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
  return FORWARD(cuLaunchHostFunc, stream, function, data);
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void *data,
                                  unsigned flags) {
  return FORWARD(cuStreamAddCallback, stream, (CUstreamCallback)function, data, flags);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return FORWARD(cuEventCreate, event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return FORWARD(cuEventDestroy, event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return FORWARD(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  // The driver's double has no graph nodes that record an event for use outside the graph.
  if (flags != cudaEventRecordDefault) return report(cudaErrorNotSupported);
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return FORWARD(cuEventQuery, event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return FORWARD(cuEventSynchronize, event); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return FORWARD(cuEventElapsedTime, milliseconds, start, end);
}
