// The GPUs: which one is current, what each is like, and access between them.

#include <string.h>

#include "runtime.h"

cudaError_t cudaGetDeviceCount(int *count) {
  *count = 0;
  return report(start_driver() ?: DRIVER(cuDeviceGetCount, count));
}

// It makes no context, which PyTorch relies on to leave unused GPUs alone.
cudaError_t cudaGetDevice(int *device) {
  CUcontext context;
  TRY(start_driver() ?: DRIVER(cuCtxGetCurrent, &context));
  *device = 0;
  return context ? report(DRIVER(cuCtxGetDevice, device)) : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  return report(primary_context(device, &context) ?: DRIVER(cuCtxSetCurrent, context));
}

cudaError_t cudaDeviceSynchronize(void) { return FORWARD(cuCtxSynchronize); }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  TRY(start_driver());
  return report(DRIVER(cuDeviceGetAttribute, value, (CUdevice_attribute)attribute, device));
}

// The fields that are not named here stay zero.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  TRY(start_driver());
  memset(properties, 0, sizeof *properties);
  TRY(DRIVER(cuDeviceGetName, properties->name, sizeof properties->name, device));
  TRY(DRIVER(cuDeviceGetUuid, &properties->uuid, device));
  TRY(DRIVER(cuDeviceTotalMem, &properties->totalGlobalMem, device));
  int value;
#define READ(field, attribute)                                         \
  TRY(cudaDeviceGetAttribute(&value, cudaDevAttr##attribute, device)); \
  properties->field = value
  READ(major, ComputeCapabilityMajor);
  READ(minor, ComputeCapabilityMinor);
  READ(integrated, Integrated);
  READ(unifiedAddressing, UnifiedAddressing);
  READ(managedMemory, ManagedMemory);
  READ(l2CacheSize, L2CacheSize);
  READ(memoryBusWidth, GlobalMemoryBusWidth);
  READ(warpSize, WarpSize);
  READ(maxThreadsPerBlock, MaxThreadsPerBlock);
  READ(maxThreadsDim[0], MaxBlockDimX);
  READ(maxThreadsDim[1], MaxBlockDimY);
  READ(maxThreadsDim[2], MaxBlockDimZ);
  READ(maxGridSize[0], MaxGridDimX);
  READ(maxGridSize[1], MaxGridDimY);
  READ(maxGridSize[2], MaxGridDimZ);
  READ(regsPerBlock, MaxRegistersPerBlock);
  READ(sharedMemPerBlock, MaxSharedMemoryPerBlock);
  READ(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
  READ(multiProcessorCount, MultiProcessorCount);
  READ(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
  READ(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
  READ(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
  READ(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
#undef READ
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int owner) {
  return report(start_driver() ?: DRIVER(cuDeviceCanAccessPeer, can, device, owner));
}

cudaError_t cudaDeviceEnablePeerAccess(int owner, unsigned flags) {
  CUcontext context;
  TRY(primary_context(owner, &context));
  return FORWARD(cuCtxEnablePeerAccess, context, flags);
}
