/* Memory by bare address: many at once, across threads, and freed wrongly.
 * Runs on: sim */

#include "expect.h"

#include <pthread.h>

enum { COUNT = 600, THREADS = 3 };

static moorage_pool *pools[2];
static void *addresses[COUNT];

static void *allocate_all(void *unused) {
    for (size_t it = 0; it < COUNT; it++) OK(moorage_pool_malloc(pools[0], 256, 0, NULL, 0, &addresses[it]));
    return unused;
}

static void *try_to_free_all(void *freed) {
    for (size_t it = 0; it < COUNT; it++) {
        *(size_t *)freed += moorage_pool_release(pools[0], addresses[it], NULL) == MOORAGE_OK;
    }
    return NULL;
}

static void one_of_several_threads_frees_each(void) {
    pthread_t threads[THREADS];
    size_t freed[THREADS] = {0}, total = 0;
    allocate_all(NULL);
    for (size_t it = 1; it < THREADS; it++) EXPECT(!pthread_create(&threads[it], NULL, try_to_free_all, &freed[it]));
    try_to_free_all(&freed[0]);
    for (size_t it = 1; it < THREADS; it++) EXPECT(!pthread_join(threads[it], NULL));
    for (size_t it = 0; it < THREADS; it++) total += freed[it];
    EXPECT(total == COUNT);

    /* What a thread allocated outlasts it. */
    EXPECT(!pthread_create(&threads[0], NULL, allocate_all, NULL) && !pthread_join(threads[0], NULL));
    total = 0;
    try_to_free_all(&total);
    EXPECT(total == COUNT);
}

/* The warm path opens after 256 calls in which nothing has looked into the thread's cache. */
static void open_warm_path(const moorage_pool *pool, const moorage_stream *stream) {
    for (int round = 0; round < 200; round++) {
        void *address;
        OK(moorage_pool_malloc(pool, 4096, 0, stream, 0, &address));
        OK(moorage_pool_release(pool, address, stream));
    }
}

/* The second round takes the warm path, which must refuse what the other does. */
static void wrong_calls_are_refused(const moorage_stream *stream) {
    for (int round = 0; round < 2; round++) {
        void *address, *untouched = NULL;
        moorage_buffer *buffer = NULL;
        OK(moorage_pool_malloc(pools[0], 4096, 0, stream, 0, &address));
        EXPECT(moorage_pool_release(pools[1], address, stream) == MOORAGE_INVALID);
        EXPECT(moorage_pool_release(pools[0], (char *)address + 256, stream) == MOORAGE_INVALID);
        EXPECT(moorage_default_release(address, stream) == MOORAGE_INVALID);
        FAILS(moorage_pool_release(pools[0], address, (void *)2), MOORAGE_INVALID, "moorage_stream_wrap");
        FAILS(moorage_pool_release(NULL, address, stream), MOORAGE_INVALID, "pool is null");
        OK(moorage_pool_release(pools[0], address, stream));
        EXPECT(moorage_pool_release(pools[0], address, stream) == MOORAGE_INVALID);
        OK(moorage_pool_release(pools[0], NULL, stream));

        FAILS(moorage_pool_malloc(pools[0], 4096, 3, stream, 0, &untouched), MOORAGE_INVALID, "alignment");
        FAILS(moorage_pool_malloc(pools[0], 4096, 0, stream, 64, &untouched), MOORAGE_INVALID, "flags");
        FAILS(moorage_pool_malloc(pools[0], 4096, 0, (void *)&round, 0, &untouched), MOORAGE_INVALID, "stream");
        FAILS(moorage_pool_malloc(pools[0], 4096, 0, stream, 0, NULL), MOORAGE_INVALID, "null");
        FAILS(moorage_pool_alloc(pools[0], 4096, 3, stream, 0, &buffer), MOORAGE_INVALID, "alignment");
        FAILS(moorage_pool_alloc(pools[0], 4096, 0, stream, 0, NULL), MOORAGE_INVALID, "null");
        EXPECT(!untouched && !buffer);
        open_warm_path(pools[0], stream);
    }
}

static void a_release_fences_its_stream(const moorage_stream *stream) {
    void *first, *elsewhere, *in_order;
    OK(moorage_pool_malloc(pools[1], 4096, 0, stream, 0, &first));
    for (int round = 0; round < 3; round++) {
        moorage_stats stats = {.struct_size = sizeof stats};
        OK(moorage_pool_release(pools[1], first, stream));
        OK(moorage_pool_stats(pools[1], &stats));
        OK(moorage_pool_malloc(pools[1], 4096, 0, NULL, 0, &elsewhere));
        OK(moorage_pool_malloc(pools[1], 4096, 0, stream, 0, &in_order));
        EXPECT(stats.pending == 4096 && elsewhere != first && in_order == first);
    }
}

static void a_warm_release_fences_its_stream(const moorage_stream *stream) {
    void *first, *elsewhere;
    moorage_buffer *buffer;
    open_warm_path(pools[1], stream);
    OK(moorage_pool_malloc(pools[1], 4096, 0, stream, 0, &first));
    OK(moorage_stream_synchronize(stream));
    OK(moorage_pool_release(pools[1], first, stream));
    OK(moorage_pool_alloc(pools[1], 4096, 0, stream, 0, &buffer));
    EXPECT(moorage_buffer_address(buffer) == first && moorage_buffer_size(buffer) == 4096);
    moorage_buffer_free(buffer);
    OK(moorage_pool_malloc(pools[1], 4096, 0, NULL, 0, &elsewhere));
    EXPECT(elsewhere != first);
}

int main(void) {
    moorage_device *device;
    moorage_source *source;
    moorage_stream *stream;
    OK(moorage_device_open("sim", &device));
    OK(moorage_source_create(device, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_stream_create(device, &stream));
    for (int it = 0; it < 2; it++) OK(moorage_pool_create(source, NULL, &pools[it]));
    one_of_several_threads_frees_each();
    wrong_calls_are_refused(NULL);
    wrong_calls_are_refused(stream);
    a_release_fences_its_stream(stream);
    a_warm_release_fences_its_stream(stream);
    moorage_stream_destroy(stream);
    EXPECT(!moorage_stream_raw(stream) && strstr(moorage_last_error(), "destroyed"));
    FAILS(moorage_stream_synchronize(stream), MOORAGE_INVALID, "destroyed");
    for (int it = 0; it < 2; it++) moorage_pool_destroy(pools[it]);
    moorage_source_destroy(source);
    moorage_device_destroy(device);
}
