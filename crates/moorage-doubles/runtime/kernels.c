// Kernels, which compute nothing. nvcc's output calls the names that start with two underscores.

#include "runtime.h"

// What stands between <<< and >>>, on its way from the caller to the kernel's host function.
static _Thread_local struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
} configuration;

// Libraries register their kernels as they load. All get one handle, and the rest is ignored.
void **__cudaRegisterFatBinary(void *image) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void **handle) {}
void __cudaUnregisterFatBinary(void **handle) {}
void __cudaRegisterFunction(void **handle, ...) {}
void __cudaRegisterVar(void **handle, ...) {}
void __cudaRegisterHostVar(void **handle, ...) {}
void __cudaRegisterManagedVar(void **handle, ...) {}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  configuration = (struct Configuration){grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
  *kernel = (cudaKernel_t)function;
  return cudaSuccess;
}

static void compute_nothing(void *unused) {}

// A launch still takes its place in the stream, so it orders other work and is a node of a graph.
static cudaError_t launch_on(cudaStream_t stream) {
  return cudaLaunchHostFunc(stream, compute_nothing, NULL);
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return launch_on(stream);
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch_on(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *function,
                                void **arguments) {
  return launch_on(launch->stream);
}

// Every kernel looks as if it were built for this GPU, and used none of its resources.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  int device;
  struct cudaDeviceProp gpu;
  TRY(cudaGetDevice(&device) ?: cudaGetDeviceProperties(&gpu, device));
  int architecture = gpu.major * 10 + gpu.minor;
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = gpu.maxThreadsPerBlock,
                                            .ptxVersion = architecture,
                                            .binaryVersion = architecture};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute,
                                 int value) {
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks,
                                                                   const void *function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
  *blocks = 1;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function,
                                                          int threads, size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads,
                                                                shared_bytes, cudaOccupancyDefault);
}
