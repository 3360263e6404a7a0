/* Default pools, and frees that wait for a whole GPU. Each case has a process of its own, since the pools
 * last as long as that.
 * Runs on: cuda hip7 */

#define _GNU_SOURCE
#include "driver.h"

#include <sys/wait.h>
#include <unistd.h>

static void *device_malloc(void) {
    void *address;
    OK(moorage_default_malloc(MOORAGE_KIND_DEVICE, 4096, 0, NULL, &address));
    return address;
}

static void a_named_device_overrides_the_current_one(void) {
    const moorage_pool *first, *second;
    setenv("MOORAGE_DEVICE", gpu_name(1), 1);
    gpu_set_device(0);
    OK(moorage_default_pool(MOORAGE_KIND_DEVICE, &first));
    gpu_set_device(1);
    OK(moorage_default_pool(MOORAGE_KIND_DEVICE, &second));
    EXPECT(first == second && moorage_pool_is_default(first) && !moorage_pool_is_default(NULL));
    gpu_memset_async(device_malloc(), 0, 4096, NULL);
    gpu_stream_synchronize(NULL);
    FAILS(moorage_default_pool(9, &first), MOORAGE_INVALID, "MOORAGE_KIND");
}

static void a_default_pool_cannot_be_destroyed(void) {
    const moorage_pool *pool;
    void *address = device_malloc();
    OK(moorage_default_pool(MOORAGE_KIND_DEVICE, &pool));
    moorage_pool_destroy((moorage_pool *)pool);
    OK(moorage_default_release(address, NULL));
}

static void an_unused_gpu_is_left_alone(void) {
    unsigned flags;
    int is_active;
    void *pinned;
    gpu_set_device(1);
    OK(moorage_default_release(device_malloc(), NULL));
    OK(moorage_default_malloc(MOORAGE_KIND_PINNED, 1, 0, NULL, &pinned));
    OK(moorage_default_release(pinned, NULL));
    EXPECT(!GPU_CALL("cuDevicePrimaryCtxGetState", "hipDevicePrimaryCtxGetState",
                     (int, unsigned *, int *))(0, &flags, &is_active));
    EXPECT(!is_active);
}

static void a_driver_without_the_fence_synchronises(void) {
    if (!gpu_is_hip()) setenv("MOORAGE_DOUBLE_VERSION", "12.4", 1);
    void *first = device_malloc();
    size_t waits = gpu_calls("Synchronize");
    OK(moorage_default_release(first, NULL));
    EXPECT(gpu_calls("Synchronize") == waits + 1 && device_malloc() == first);

    gpu_fail("Synchronize", 0, 719);
    EXPECT(moorage_default_release(first, NULL) == MOORAGE_DRIVER && device_malloc() != first);
}

static void a_free_with_a_stream_waits_for_no_other(void) {
    moorage_device *device;
    moorage_stream *stream;
    void *first, *second;
    OK(moorage_device_open(gpu_name(0), &device));
    OK(moorage_stream_create(device, &stream));
    gpu_set_device(0);
    sem_t *stall = gpu_stall(gpu_stream_create());
    OK(moorage_default_malloc(MOORAGE_KIND_DEVICE, 4096, 0, stream, &first));
    OK(moorage_default_release(first, stream));
    OK(moorage_default_malloc(MOORAGE_KIND_DEVICE, 4096, 0, stream, &second));
    EXPECT(second == first && gpu_calls("CtxRecord") + gpu_calls("Synchronize") == 0);
    gpu_resume(stall);
}

static void a_free_in_a_capture_scope_leaves_the_capture_whole(void) {
    moorage_device *device;
    moorage_stream *stream;
    moorage_capture_scope *scope;
    void *graph, *first = device_malloc();
    gpu_set_device(0);
    OK(moorage_device_open(gpu_name(0), &device));
    OK(moorage_stream_create(device, &stream));
    void *raw = moorage_stream_raw(stream);
    OK(moorage_stream_capture_scope(stream, &scope));
    EXPECT(!GPU_CALL("cuStreamBeginCapture_v2", "hipStreamBeginCapture", (void *, int))(raw, 0));
    OK(moorage_default_release(first, NULL));
    void *second = device_malloc();
    size_t released;
    OK(moorage_default_trim(&released));
    EXPECT(second != first);
    EXPECT(!GPU_CALL("cuStreamEndCapture", "hipStreamEndCapture", (void *, void **))(raw, &graph));
    moorage_capture_scope_destroy(scope);

    const moorage_pool *pool;
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_default_pool(MOORAGE_KIND_DEVICE, &pool));
    OK(moorage_pool_release_after_device(pool, second));
    EXPECT(!GPU_CALL("cuCtxSynchronize", "hipDeviceSynchronize", (void))());
    OK(moorage_default_trim(NULL));
    OK(moorage_pool_stats(pool, &stats));
    EXPECT(stats.reserved == 0);
}

int main(void) {
    void (*const cases[])(void) = {
        a_named_device_overrides_the_current_one,
        a_default_pool_cannot_be_destroyed,
        an_unused_gpu_is_left_alone,
        a_driver_without_the_fence_synchronises,
        a_free_with_a_stream_waits_for_no_other,
        a_free_in_a_capture_scope_leaves_the_capture_whole,
    };
    for (size_t number = 0; number < sizeof cases / sizeof *cases; number++) {
        int status;
        if (fork() == 0) cases[number](), _exit(0);
        EXPECT(wait(&status) > 0 && status == 0);
    }
}
