/* Buffers whose work Moorage was not told of, as in an allocator for a framework.
 * Runs on: cuda */

#define _POSIX_C_SOURCE 200809L

#include "driver.h"

enum { size = 1 << 20 };

static moorage_pool *pool;

static moorage_buffer *new_buffer(void) {
    moorage_buffer *buffer;
    OK(moorage_pool_alloc(pool, size, 0, NULL, 0, &buffer));
    return buffer;
}

static size_t pending(void) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_pool_trim(pool, NULL));
    OK(moorage_pool_stats(pool, &stats));
    return stats.pending;
}

int main(void) {
    moorage_device *gpu;
    moorage_source *source;
    moorage_stream *stream;
    moorage_ticket *ticket;
    moorage_fence *fence;
    gpu_set_device(0);
    void *raw = gpu_stream_create();
    OK(moorage_device_open(gpu_name(0), &gpu));
    OK(moorage_stream_wrap(gpu, raw, &stream));
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_pool_create(source, NULL, &pool));
    OK(moorage_ticket_create(&ticket, &fence));

    moorage_buffer *lent = new_buffer(), *on_stream = new_buffer(), *on_any = new_buffer();
    sem_t *stall = gpu_stall(raw);
    OK(moorage_buffer_hold_until(lent, fence));
    OK(moorage_buffer_hold_for_stream(lent, stream));
    OK(moorage_buffer_hold_for_stream(on_stream, stream));
    FAILS(moorage_buffer_hold_for_stream(on_stream, NULL), MOORAGE_INVALID, "null");
    bool is_passed = true;
    OK(moorage_buffer_pass_to_capture(on_stream, stream, &is_passed));
    EXPECT(!is_passed);
    moorage_buffer_free(lent);
    moorage_buffer_free(on_stream);
    OK(moorage_buffer_free_after_device(on_any));
    OK(moorage_buffer_free_after_device(NULL));
    EXPECT(pending() == 3 * size);

    gpu_resume(stall);
    EXPECT(!GPU_CALL("cuCtxSynchronize", "hipDeviceSynchronize", (void))());
    EXPECT(pending() == size);
    moorage_ticket_complete(ticket);
    EXPECT(pending() == 0);

    moorage_fence_destroy(fence);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_stream_destroy(stream);
    gpu_stream_destroy(raw);
    moorage_device_destroy(gpu);
    return 0;
}
