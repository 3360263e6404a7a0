/* The program's own side of a GPU: the few calls of the CUDA or the HIP double that tests make, under
 * one set of names, and ways to hold a stream up and to count calls. */

#ifndef DRIVER_H
#define DRIVER_H

#include <dlfcn.h>
#include <semaphore.h>

#include "expect.h"

#ifdef __cplusplus
#define CAST(type, value) reinterpret_cast<type>(value)
#else
#define CAST(type, value) ((type)(value))
#endif

static inline bool gpu_is_hip(void) { return strncmp(getenv("MOORAGE_DOUBLE"), "hip", 3) == 0; }

/* "cuda:N" or "hip:N". */
static inline const char *gpu_name(int ordinal) {
    static const char *const names[2][2] = {{"cuda:0", "cuda:1"}, {"hip:0", "hip:1"}};
    return names[gpu_is_hip()][ordinal];
}

typedef void (*gpu_function)(void);

static inline gpu_function gpu_symbol(const char *cuda, const char *hip) {
    void *library = dlopen(gpu_is_hip() ? "libamdhip64.so" : "libcuda.so.1", RTLD_NOW);
    void *symbol = library ? dlsym(library, gpu_is_hip() ? hip : cuda) : NULL;
    gpu_function function;
    EXPECT(symbol);
    memcpy(&function, &symbol, sizeof function);
    return function;
}

/* GPU_CALL("cuX", "hipX", (void *, size_t))(pointer, size) gives the driver's status. */
#define GPU_CALL(cuda, hip, parameters) CAST(int(*) parameters, gpu_symbol(cuda, hip))

/* As cudaSetDevice. Call it on each thread before the others here. */
static inline void gpu_set_device(int ordinal) {
    void *context;
    if (gpu_is_hip()) {
        EXPECT(!GPU_CALL("", "hipSetDevice", (int))(ordinal));
        return;
    }
    EXPECT(!GPU_CALL("cuInit", "", (unsigned))(0));
    EXPECT(!GPU_CALL("cuDevicePrimaryCtxRetain", "", (void **, int))(&context, ordinal));
    EXPECT(!GPU_CALL("cuCtxSetCurrent", "", (void *))(context));
}

/* A non-blocking stream. */
static inline void *gpu_stream_create(void) {
    void *stream;
    EXPECT(!GPU_CALL("cuStreamCreate", "hipStreamCreateWithFlags", (void **, unsigned))(&stream, 1));
    return stream;
}

static inline void gpu_stream_destroy(void *stream) {
    EXPECT(!GPU_CALL("cuStreamDestroy_v2", "hipStreamDestroy", (void *))(stream));
}

static inline void gpu_stream_synchronize(void *stream) {
    EXPECT(!GPU_CALL("cuStreamSynchronize", "hipStreamSynchronize", (void *))(stream));
}

static inline bool gpu_stream_is_idle(void *stream) {
    return !GPU_CALL("cuStreamQuery", "hipStreamQuery", (void *))(stream);
}

static inline void gpu_memset_async(void *target, int byte, size_t size, void *stream) {
    EXPECT(!GPU_CALL("cuMemsetD8Async", "hipMemsetAsync", (void *, int, size_t, void *))(
        target, byte, size, stream));
}

static inline void gpu_memcpy_async(void *target, const void *source, size_t size, void *stream) {
    enum { by_address = 4 };
    EXPECT(!(gpu_is_hip()
                 ? GPU_CALL("", "hipMemcpyAsync", (void *, const void *, size_t, int, void *))(
                       target, source, size, by_address, stream)
                 : GPU_CALL("cuMemcpyAsync", "", (void *, const void *, size_t, void *))(
                       target, source, size, stream)));
}

/* Runs `work` in the stream's order, as a kernel would run. It may not call the driver. */
static inline void gpu_launch(void *stream, void (*work)(void *), void *argument) {
    EXPECT(!GPU_CALL("cuLaunchHostFunc", "hipLaunchHostFunc", (void *, void (*)(void *), void *))(
        stream, work, argument));
}

static inline void gpu_await_resume(void *stall) {
    while (sem_wait(CAST(sem_t *, stall))) continue;
    free(stall);
}

/* Holds up the stream's later work until gpu_resume. */
static inline sem_t *gpu_stall(void *stream) {
    sem_t *stall = CAST(sem_t *, malloc(sizeof *stall));
    EXPECT(stall && !sem_init(stall, 0, 0));
    gpu_launch(stream, gpu_await_resume, stall);
    return stall;
}

static inline void gpu_resume(sem_t *stall) { EXPECT(!sem_post(stall)); }

/* How many of the driver's calls so far had `part` in their names. */
static inline size_t gpu_calls(const char *part) {
    const char *name = "moorage_double_calls";
    return CAST(size_t(*)(const char *), gpu_symbol(name, name))(part);
}

/* Lets `skip` calls with `part` in their names pass, and answers the next with `status`. */
static inline void gpu_fail(const char *part, size_t skip, int status) {
    const char *name = "moorage_double_fail";
    CAST(void (*)(const char *, size_t, int), gpu_symbol(name, name))(part, skip, status);
}

#endif
