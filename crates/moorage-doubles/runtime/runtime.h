// A test double of the CUDA runtime, over the double of the driver in ../src.
//
// NVIDIA's runtime cannot run on that driver, as it asks for undocumented tables. This one forwards
// each call to the public function that does the same. Handles, flags and statuses pass unchanged,
// since both libraries number them alike. scripts/with-runtime-double builds it.

#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#define INTERNAL __attribute__((visibility("hidden")))

// A function of the driver. It loads on first use, so a program that merely inherits the preload,
// such as a compiler, never meets it.
INTERNAL void *driver_function(const char *name);

// Initialises the driver.
INTERNAL CUresult start_driver(void);

// Also makes the primary context of GPU 0 current, on a thread that has no context.
INTERNAL CUresult enter_context(void);

// The primary context of a GPU, which stays retained for the life of the process.
INTERNAL CUresult primary_context(int device, CUcontext *context);

// Keeps a failure for cudaGetLastError, and gives the status as the runtime's.
INTERNAL cudaError_t report(int status);

#define QUOTE(name) #name

// Calls the driver. cuda.h turns `name` into its versioned form before it is quoted.
#define DRIVER(name, ...)                                                 \
  ({                                                                      \
    static void *_Atomic cached;                                          \
    void *function_ = cached;                                             \
    if (!function_) cached = function_ = driver_function(QUOTE(name));    \
    ((__typeof__(&name))function_)(__VA_ARGS__);                          \
  })

// Returns from a function of the runtime if `call` fails.
#define TRY(call)                                 \
  do {                                            \
    int status_ = (call);                         \
    if (status_ != 0) return report(status_);     \
  } while (0)

// The whole of a function that the driver has under another name.
#define FORWARD(...) report(enter_context() ?: DRIVER(__VA_ARGS__))
