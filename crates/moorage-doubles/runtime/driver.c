// Loading the driver, and each thread's context and last error.

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

enum { MOST_GPUS = 8 };

static CUresult start_status;
static _Thread_local cudaError_t last_error;

void *driver_function(const char *name) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  // A real driver must not be taken for the double: kernels would silently compute nothing on it.
  bool is_double = library && dlsym(library, "moorage_double_drain");
  void *function = is_double ? dlsym(library, name) : NULL;
  if (!function) {
    fprintf(stderr, "runtime double: found no double of the driver with %s\n", name);
    abort();
  }
  return function;
}

// The real runtime fails in the child of a fork, where the driver's double would abort.
static void refuse_after_fork(void) { start_status = CUDA_ERROR_NOT_INITIALIZED; }

static void start_once(void) {
  start_status = DRIVER(cuInit, 0);
  pthread_atfork(NULL, NULL, refuse_after_fork);
}

CUresult start_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_once);
  return start_status;
}

CUresult primary_context(int device, CUcontext *context) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static CUcontext retained[MOST_GPUS];
  if (device < 0 || device >= MOST_GPUS) return CUDA_ERROR_INVALID_DEVICE;
  CUresult status = start_driver();
  if (status != CUDA_SUCCESS) return status;
  pthread_mutex_lock(&lock);
  if (!retained[device]) status = DRIVER(cuDevicePrimaryCtxRetain, &retained[device], device);
  *context = retained[device];
  pthread_mutex_unlock(&lock);
  return status;
}

CUresult enter_context(void) {
  CUcontext context = NULL;
  CUresult status = start_driver() ?: DRIVER(cuCtxGetCurrent, &context);
  if (status != CUDA_SUCCESS || context) return status;
  return primary_context(0, &context) ?: DRIVER(cuCtxSetCurrent, context);
}

cudaError_t report(int status) {
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return status;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  const char *text = NULL;
  DRIVER(cuGetErrorString, (CUresult)error, &text);
  return text;
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  return report(start_driver() ?: DRIVER(cuDriverGetVersion, version));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  TRY(start_driver());
  return report(DRIVER(cuGetProcAddress, name, function, version, flags,
                       (CUdriverProcAddressQueryResult *)result));
}
