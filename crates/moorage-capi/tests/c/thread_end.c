/* Calls from the destructor of a pthread key, which may run after all of the library's own.
 * Runs on: cuda hip7 */

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "driver.h"

#define PER_THREAD_STREAM ((void *)2)

static moorage_device *gpu;
static moorage_pool *pool;
static pthread_key_t key;
static int rounds;

static void free_under_work(const moorage_stream *stream) {
    moorage_current_gpu *current;
    void *busy, *other;
    OK(moorage_device_make_current(gpu, &current));
    OK(moorage_pool_malloc(pool, 64, 0, stream, 0, &busy));
    sem_t *stall = gpu_stall(PER_THREAD_STREAM);
    OK(moorage_pool_release(pool, busy, stream));
    OK(moorage_pool_malloc(pool, 64, 0, NULL, 0, &other));
    EXPECT(other != busy);
    gpu_resume(stall);
    OK(moorage_stream_synchronize(stream));
    moorage_current_gpu_destroy(current);
}

/* Setting the key again gives it another round, after those of the other keys. */
static void at_thread_end(void *stream) {
    free_under_work(stream);
    FAILS(moorage_pool_release(pool, &rounds, stream), MOORAGE_INVALID, "no live object");
    if (++rounds < 3) {
        EXPECT(!pthread_setspecific(key, stream));
    } else {
        moorage_stream_destroy(stream);
    }
}

static void *wrap_own_stream(void *unused) {
    moorage_stream *stream;
    gpu_set_device(0);
    OK(moorage_stream_wrap(gpu, PER_THREAD_STREAM, &stream));
    free_under_work(stream);
    FAILS(moorage_pool_trim(NULL, NULL), MOORAGE_INVALID, "null");
    EXPECT(!pthread_key_create(&key, at_thread_end) && !pthread_setspecific(key, stream));
    return unused;
}

int main(void) {
    moorage_source *source;
    pthread_t thread;
    OK(moorage_device_open(gpu_name(0), &gpu));
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_pool_create(source, NULL, &pool));
    EXPECT(!pthread_create(&thread, NULL, wrap_own_stream, NULL) && !pthread_join(thread, NULL));
    EXPECT(rounds == 3);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_device_destroy(gpu);
    return 0;
}
