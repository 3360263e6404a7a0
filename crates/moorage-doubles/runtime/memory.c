// Allocating, pinning, copying and filling memory, and telling it by its address.

#include "runtime.h"

// The driver's double has it. It waits for a GPU's work, and leaves captures alone.
CUresult moorage_double_drain(int device);

// The real runtime waits for queued work before it frees, and PyTorch's allocator counts on that.
// Any GPU may be using host memory.
static cudaError_t wait_for_users(const void *address) {
  struct cudaPointerAttributes memory;
  int count;
  TRY(cudaPointerGetAttributes(&memory, address) ?: cudaGetDeviceCount(&count));
  if (memory.type == cudaMemoryTypeUnregistered) return cudaSuccess;
  for (int device = 0; device < count; device++) {
    if (memory.type != cudaMemoryTypeDevice || device == memory.device) {
      TRY(DRIVER(moorage_double_drain, device));
    }
  }
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) {
  *address = NULL;
  return size ? FORWARD(cuMemAlloc, (CUdeviceptr *)address, size) : report(enter_context());
}

cudaError_t cudaFree(void *address) {
  return wait_for_users(address) ?: FORWARD(cuMemFree, (CUdeviceptr)address);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  return FORWARD(cuMemGetInfo, free, total);
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  *address = NULL;
  return size ? FORWARD(cuMemHostAlloc, address, size, flags) : report(enter_context());
}

cudaError_t cudaMallocHost(void **address, size_t size) {
  return cudaHostAlloc(address, size, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *address) {
  return wait_for_users(address) ?: FORWARD(cuMemFreeHost, address);
}

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
  return FORWARD(cuMemHostRegister, address, size, flags);
}

cudaError_t cudaHostUnregister(void *address) {
  return wait_for_users(address) ?: FORWARD(cuMemHostUnregister, address);
}

cudaError_t cudaHostGetDevicePointer(void **seen, void *host, unsigned flags) {
  return FORWARD(cuMemHostGetDevicePointer, (CUdeviceptr *)seen, host, flags);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
  unsigned type, is_managed;
  *out = (struct cudaPointerAttributes){0};
  CUpointer_attribute questions[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
  void *answers[] = {&type, &is_managed, &out->device, &out->devicePointer};
  TRY(start_driver());
  TRY(DRIVER(cuPointerGetAttributes, sizeof questions / sizeof *questions, questions, answers,
             (CUdeviceptr)address));
  out->type = is_managed ? cudaMemoryTypeManaged : type;
  if (out->type == cudaMemoryTypeUnregistered) out->device = cudaInvalidDeviceId;
  if (out->type != cudaMemoryTypeDevice) out->hostPointer = (void *)address;
  return cudaSuccess;
}

// The addresses tell the direction, so `kind` is not needed.
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return FORWARD(cuMemcpy, (CUdeviceptr)to, (CUdeviceptr)from, size);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return FORWARD(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream) {
  CUcontext writer, reader;
  TRY(primary_context(to_device, &writer) ?: primary_context(from_device, &reader));
  return FORWARD(cuMemcpyPeerAsync, (CUdeviceptr)to, writer, (CUdeviceptr)from, reader, size,
                 stream);
}

cudaError_t cudaMemset(void *address, int value, size_t size) {
  return cudaMemsetAsync(address, value, size, cudaStreamLegacy);
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t size, cudaStream_t stream) {
  return FORWARD(cuMemsetD8Async, (CUdeviceptr)address, value, size, stream);
}
