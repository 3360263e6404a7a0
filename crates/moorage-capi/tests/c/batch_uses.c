/* What a batch's uses and copies order, and what they cost the driver.
 * Runs on: cuda hip7 */

#define _POSIX_C_SOURCE 200809L

#include "driver.h"

enum { size = 4096, count = 32 };

static moorage_device *gpu;
static moorage_stream *first, *second;
static moorage_block_pool *pool;
static moorage_buffer *blocks[2 * count];
static const moorage_buffer *prefix[count];
static const moorage_batch step = {sizeof step, prefix, count, blocks + count, count};

static int first_byte(const moorage_buffer *buffer) {
    uint8_t byte;
    OK(moorage_buffer_download(buffer, 0, &byte, 1, first));
    return byte;
}

static void a_use_follows_earlier_work_and_fences_its_kernels(void) {
    moorage_batch_use *use;
    moorage_fence *fence;
    void *kernels = moorage_stream_raw(second);
    sem_t *stall = gpu_stall(moorage_stream_raw(first));
    for (int at = 0; at < count; at++) OK(moorage_buffer_fill(blocks[at], (uint8_t)(at + 1), first));

    const size_t waits = gpu_calls("StreamWaitEvent"), records = gpu_calls("EventRecord");
    OK(moorage_batch_use_on(&step, second, &use));
    gpu_memcpy_async(moorage_buffer_address(blocks[count]), moorage_buffer_address(prefix[count - 1]),
                     size, kernels);
    OK(moorage_batch_use_finish(&use, &fence));
    EXPECT(gpu_calls("StreamWaitEvent") == waits + 1 && gpu_calls("EventRecord") == records + 1);
    FAILS(moorage_batch_use_end(&use), MOORAGE_INVALID, "*use is null");
    FAILS(moorage_fence_wait(fence, 0), MOORAGE_TIMEOUT, "");
    gpu_resume(stall);
    EXPECT(first_byte(blocks[count]) == count);
    moorage_fence_destroy(fence);
}

static void a_write_waits_for_the_batchs_reads(void) {
    moorage_batch_use *use;
    void *kernels = moorage_stream_raw(second);
    OK(moorage_batch_use_on(&step, second, &use));
    sem_t *stall = gpu_stall(kernels);
    gpu_memcpy_async(moorage_buffer_address(blocks[count]), moorage_buffer_address(prefix[0]), size,
                     kernels);
    OK(moorage_batch_use_end(&use));
    EXPECT(!use && first_byte(prefix[0]) == 1);
    OK(moorage_buffer_fill(blocks[0], 99, first));
    EXPECT(!gpu_stream_is_idle(moorage_stream_raw(first)));
    gpu_resume(stall);
    EXPECT(first_byte(blocks[count]) == 1);
}

static void neighbours_are_copied_at_once(void) {
    const size_t copies = gpu_calls("Memcpy");
    OK(moorage_buffer_copy_batch(blocks + count, prefix, count, second));
    EXPECT(gpu_calls("Memcpy") == copies + 1 && first_byte(blocks[2 * count - 1]) == count);
}

static size_t pending_bytes(void) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_block_pool_stats(pool, &stats));
    return stats.pending;
}

static void a_graph_that_is_captured_within_a_use_holds_the_buffers(void) {
    moorage_stream *wrapped;
    moorage_batch_use *use;
    void *raw = gpu_stream_create(), *graph;
    OK(moorage_stream_wrap(gpu, raw, &wrapped));
    OK(moorage_batch_use_on(&step, wrapped, &use));
    EXPECT(!GPU_CALL("cuStreamBeginCapture_v2", "hipStreamBeginCapture", (void *, int))(raw, 2));
    gpu_memset_async(moorage_buffer_address(blocks[count]), 0, size, raw);
    OK(moorage_batch_use_note_capture(use));
    EXPECT(!GPU_CALL("cuStreamEndCapture", "hipStreamEndCapture", (void *, void **))(raw, &graph));
    OK(moorage_batch_use_end(&use));
    OK(moorage_stream_synchronize(wrapped));
    for (int at = 0; at < 2 * count; at++) moorage_buffer_free(blocks[at]);
    OK(moorage_block_pool_trim(pool, NULL));
    EXPECT(pending_bytes() == 2 * count * size);
    EXPECT(!GPU_CALL("cuGraphDestroy", "hipGraphDestroy", (void *))(graph));
    moorage_stream_destroy(wrapped);
    gpu_stream_destroy(raw);
}

int main(void) {
    moorage_source *source;
    moorage_block_pool_options options = {.struct_size = sizeof options, .blocks_per_segment = 2 * count};
    gpu_set_device(0);
    OK(moorage_device_open(gpu_name(0), &gpu));
    OK(moorage_stream_create(gpu, &first));
    OK(moorage_stream_create(gpu, &second));
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_block_pool_create(source, size, &options, &pool));
    OK(moorage_block_pool_acquire_batch_on(pool, 2 * count, NULL, blocks));
    for (int at = 0; at < count; at++) prefix[at] = blocks[at];

    a_use_follows_earlier_work_and_fences_its_kernels();
    a_write_waits_for_the_batchs_reads();
    neighbours_are_copied_at_once();
    a_graph_that_is_captured_within_a_use_holds_the_buffers();

    moorage_block_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_stream_destroy(first);
    moorage_stream_destroy(second);
    moorage_device_destroy(gpu);
    return 0;
}
