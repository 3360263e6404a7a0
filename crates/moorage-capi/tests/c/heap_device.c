/* Device memory as the local side of puts and gets, and as the heap. Runs on: sim cuda hip7 ucx */

#define _GNU_SOURCE
#include "heap_ranks.h"

#include <moorage/kernel_view.h>
#include <sys/mman.h>

#include "driver.h"

enum { SIZE = 4096 };

static moorage_group *group;
static moorage_device *device;
static char globals[SIZE];

static bool is_filled(const char *bytes, size_t size, size_t with) {
    while (size > 0 && bytes[size - 1] == (char)with) size--;
    return size == 0;
}

/* Whether this rank's copy of `symmetric` has only that byte. */
static bool holds(const moorage_heap *heap, const void *symmetric, size_t byte) {
    char bytes[SIZE];
    OK(moorage_heap_get(heap, bytes, symmetric, SIZE, rank));
    return is_filled(bytes, SIZE, byte);
}

/* Each call sends what the one before has fetched, so no byte passes through the CPU's hands. */
static void pass_through(moorage_heap *heap, char *symmetric, char *on_device) {
    char bytes[SIZE];
    void *flag;
    OK(moorage_heap_calloc(heap, 1, 8, &flag));
    memset(bytes, 1 + (int)rank, SIZE);
    OK(moorage_heap_put(heap, symmetric, bytes, SIZE, rank));
    OK(moorage_heap_barrier(heap));
    OK(moorage_heap_get(heap, on_device, symmetric, SIZE, next_rank));
    OK(moorage_heap_barrier(heap));
    OK(moorage_heap_put(heap, symmetric, on_device, SIZE, rank));
    OK(moorage_heap_barrier(heap));
    EXPECT(holds(heap, symmetric, 1 + next_rank));

    OK(moorage_heap_start_get(heap, on_device, symmetric, SIZE, next_rank));
    OK(moorage_heap_barrier(heap));
    OK(moorage_heap_start_put(heap, symmetric, on_device, SIZE, rank));
    OK(moorage_heap_flush(heap));
    EXPECT(holds(heap, symmetric, 1 + rank));
    OK(moorage_heap_barrier(heap));

    OK(moorage_heap_put_with_signal(heap, symmetric, on_device, SIZE, flag, 9, MOORAGE_ATOMIC_SET,
                                    next_rank));
    OK(moorage_heap_wait_until_u64(heap, flag, MOORAGE_CMP_EQ, 9, LONG_MS, NULL));
    EXPECT(holds(heap, symmetric, 1 + previous_rank));
    OK(moorage_heap_release(heap, flag));
}

static void use_a_host_heap(char *on_device) {
    moorage_heap_options options = small_heap();
    moorage_heap *heap;
    void *block;
    OK(moorage_heap_create(group, &options, &heap));
    OK(moorage_heap_malloc(heap, SIZE, &block));
    pass_through(heap, block, on_device);
    OK(moorage_heap_make_symmetric(heap, globals, SIZE));
    pass_through(heap, globals, on_device);
    EXPECT(moorage_heap_make_symmetric(heap, on_device, SIZE) != MOORAGE_OK);
    EXPECT(strstr(moorage_last_error(), "writable"));

    /* An address that was the host's need not stay so. */
    char *page = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(moorage_heap_get(heap, page, block, SIZE, rank));
    EXPECT(is_filled(page, SIZE, 1 + previous_rank));
    bool can_kernel_tell = madvise(page, SIZE, MADV_POPULATE_READ) == 0;
    EXPECT(!mprotect(page, SIZE, PROT_NONE));
    if (can_kernel_tell) {
        FAILS(moorage_heap_put(heap, block, page, SIZE, rank), MOORAGE_INVALID, "no driver knows");
    }
    FAILS(moorage_heap_start_put(heap, block, NULL, SIZE, rank), MOORAGE_INVALID, "no array");
    OK(moorage_heap_destroy(heap));
}

static void use_a_device_heap(char *on_device) {
    moorage_heap_options options = small_heap();
    moorage_heap *heap;
    moorage_stream *stream;
    moorage_kernel_view view;
    void *block, *other, *word, *remote;
    int32_t old;
    OK(moorage_stream_create(device, &stream));
    options.device = device;
    options.stream = stream;
    OK(moorage_heap_create(group, &options, &heap));
    OK(moorage_heap_malloc(heap, SIZE, &block));
    OK(moorage_heap_malloc(heap, SIZE, &other));
    pass_through(heap, block, on_device);
    pass_through(heap, block, other);

    OK(moorage_heap_calloc(heap, 1, 8, &word));
    OK(moorage_heap_atomic_i32(heap, word, MOORAGE_ATOMIC_SET, -3, next_rank, NULL));
    OK(moorage_heap_wait_until_i32(heap, word, MOORAGE_CMP_LT, 0, LONG_MS, NULL));
    FAILS(moorage_heap_atomic_i32(heap, word, MOORAGE_ATOMIC_ADD, 1, rank, NULL),
          MOORAGE_UNSUPPORTED, "cannot reach");
    FAILS(moorage_heap_put_with_signal(heap, word, "abcd", 4, word, 1, MOORAGE_ATOMIC_ADD, rank),
          MOORAGE_UNSUPPORTED, "cannot reach");
    OK(moorage_heap_atomic_i32(heap, word, MOORAGE_ATOMIC_FETCH, 0, rank, &old));
    EXPECT(old == -3);
    FAILS(moorage_heap_make_symmetric(heap, globals, SIZE), MOORAGE_UNSUPPORTED, "on the host");

    OK(moorage_heap_kernel_view(heap, &view));
    OK(moorage_heap_ptr(heap, block, next_rank, &remote));
    EXPECT(remote && moorage_kernel_view_ptr(&view, block, next_rank) == remote);
    if (getenv("MOORAGE_DOUBLE")) {
        /* The put returns while the stream is held up, and follows that stream's earlier work. */
        void *raw = moorage_stream_raw(stream);
        sem_t *stall = gpu_stall(raw);
        size_t copies = gpu_calls("Memcpy");
        gpu_memset_async(on_device, 77, SIZE, raw);
        OK(moorage_heap_start_put(heap, block, on_device, SIZE, next_rank));
        gpu_resume(stall);
        OK(moorage_heap_barrier(heap));
        EXPECT(gpu_calls("Memcpy") == copies + 1 && holds(heap, block, 77));
    }
    moorage_stream_destroy(stream);
    OK(moorage_heap_destroy(heap));
}

int main(void) {
    moorage_source *source;
    moorage_pool *pool;
    void *on_device;
    start_ranks(2);
    OK(moorage_group_from_env(&group));
    bool has_gpus = getenv("MOORAGE_DOUBLE");
    if (has_gpus) {
        /* Memory of the second GPU, that Moorage has not allocated or heard of. */
        gpu_set_device(1);
        EXPECT(!GPU_CALL("cuMemAlloc_v2", "hipMalloc", (void **, size_t))(&on_device, SIZE));
        use_a_host_heap(on_device);
        gpu_set_device(0);
    }
    OK(moorage_device_open(has_gpus ? gpu_name(0) : "sim", &device));
    OK(moorage_source_create(device, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_pool_create(source, NULL, &pool));
    OK(moorage_pool_malloc(pool, SIZE, 0, NULL, 0, &on_device));
    use_a_host_heap(on_device);
    if (!is_over_ucx()) use_a_device_heap(on_device);

    OK(moorage_pool_release(pool, on_device, NULL));
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_device_destroy(device);
    moorage_group_destroy(group);
    end_ranks();
    return 0;
}
