/* A C program that allocates and frees, through libmoorage.so or through whichever malloc it is linked
 * with. Usage: c_calls PATH STEPS THREADS. It prints the nanoseconds of a step on each thread. */

#include <moorage.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SIZE = 4096, LIVE = 200, MOST_THREADS = 2 };

static const char *path;
static long steps;
static moorage_pool *pool;
static moorage_block_pool *blocks;
static moorage_stream *stream;

#define OK(call)                                                                                   \
    if (__builtin_expect((call) != MOORAGE_OK, 0)) {                                               \
        fprintf(stderr, "%s\n", moorage_last_error());                                             \
        exit(1);                                                                                   \
    }

#define REPEAT for (long left = steps; left > 0; left--)

static void by_address(const moorage_stream *on) {
    void *address;
    REPEAT {
        OK(moorage_pool_malloc(pool, SIZE, 0, on, 0, &address));
        OK(moorage_pool_release(pool, address, on));
    }
}

/* Replaces a random one of many live allocations, of 256 B to 8 KiB. */
static void churn(void) {
    void *live[LIVE] = {0};
    uint64_t random = (uintptr_t)live;
    REPEAT {
        random = random * 6364136223846793005u + 1;
        void **place = &live[(random >> 40) % LIVE];
        OK(moorage_pool_release(pool, *place, NULL));
        OK(moorage_pool_malloc(pool, ((random >> 59) + 1) * 256, 0, NULL, 0, place));
    }
}

static void *run(void *unused) {
    moorage_buffer *buffer;
    if (!strcmp(path, "alloc")) {
        REPEAT {
            OK(moorage_pool_alloc(pool, SIZE, 0, NULL, 0, &buffer));
            moorage_buffer_free(buffer);
        }
    } else if (!strcmp(path, "block")) {
        REPEAT {
            OK(moorage_block_pool_acquire(blocks, 0, &buffer));
            moorage_buffer_free(buffer);
        }
    } else if (!strcmp(path, "malloc")) {
        by_address(NULL);
    } else if (!strcmp(path, "malloc-stream")) {
        by_address(stream);
    } else if (!strcmp(path, "malloc-churn")) {
        churn();
    } else {
        REPEAT {
            void *volatile address = malloc(SIZE);
            free(address);
        }
    }
    return unused;
}

int main(int count, char **arguments) {
    if (count != 4 || atoi(arguments[3]) > MOST_THREADS) return 2;
    path = arguments[1];
    steps = atol(arguments[2]);
    int threads = atoi(arguments[3]);
    moorage_device *device;
    moorage_source *source;
    OK(moorage_device_open("sim", &device));
    OK(moorage_source_create(device, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_pool_create(source, NULL, &pool));
    OK(moorage_block_pool_create(source, SIZE, NULL, &blocks));
    OK(moorage_stream_create(device, &stream));

    pthread_t all[MOST_THREADS];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int thread = 0; thread < threads; thread++) pthread_create(&all[thread], NULL, run, NULL);
    for (int thread = 0; thread < threads; thread++) pthread_join(all[thread], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / steps);
}
