/* Other threads use a heap while one is in its collectives. Runs on: sim ucx */

#define _GNU_SOURCE
#include "heap_ranks.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { ARRAYS = 20, ROUNDS = 40 };

static moorage_heap *heap;
static uint64_t *words;
static void *arrays[ARRAYS];
static atomic_bool is_over;

/* Rank 1 enters the collective only once it has heard from this thread, so that is still running. */
static void *release_rank_1(void *unused) {
    uint64_t sent = 7, seen;
    while (moorage_heap_release(heap, NULL) != MOORAGE_BUSY) sched_yield();
    EXPECT(strstr(moorage_last_error(), "another collective"));
    OK(moorage_heap_put(heap, &words[0], &sent, sizeof sent, 1));
    OK(moorage_heap_flush(heap));
    OK(moorage_heap_get(heap, &seen, &words[0], sizeof seen, 1));
    EXPECT(seen == 7 && moorage_heap_allocated(heap) == 32);
    OK(moorage_heap_fetch_add(heap, &words[1], 1, 1, NULL));
    OK(moorage_heap_wait_until_u64(heap, &words[1], MOORAGE_CMP_EQ, 1, LONG_MS, NULL));
    OK(moorage_heap_fetch_add(heap, &words[1], 1, 1, NULL));
    return unused;
}

static void converse_during_a_collective(void) {
    pthread_t thread;
    void *block;
    moorage_status status;
    if (rank == 0) {
        EXPECT(!pthread_create(&thread, NULL, release_rank_1, NULL));
    } else {
        OK(moorage_heap_wait_until_u64(heap, &words[1], MOORAGE_CMP_EQ, 1, LONG_MS, NULL));
        OK(moorage_heap_fetch_add(heap, &words[1], 1, 0, NULL));
        OK(moorage_heap_wait_until_u64(heap, &words[1], MOORAGE_CMP_EQ, 2, LONG_MS, NULL));
    }
    /* The thread's own look for a collective counts as one. */
    while ((status = moorage_heap_malloc(heap, 100, &block)) == MOORAGE_BUSY) continue;
    OK(status);
    EXPECT(rank == 1 || !pthread_join(thread, NULL));
    OK(moorage_heap_release(heap, block));
}

/* Counts up in each array of the other rank, and gives how far it came. */
static void *count_up(void *counted) {
    uint64_t *count = counted;
    do {
        for (size_t at = 0; at < ARRAYS; at++) {
            uint64_t old;
            OK(moorage_heap_fetch_add(heap, arrays[at], 1, next_rank, &old));
            OK(moorage_heap_put(heap, (uint64_t *)arrays[at] + 1, &old, sizeof old, next_rank));
            EXPECT(old == *count);
        }
        ++*count;
        sched_yield();
    } while (!is_over);
    return NULL;
}

static void count_while_the_heap_changes(void) {
    pthread_t thread;
    uint64_t count = 0, seen[2];
    void *blocks[ROUNDS];
    for (size_t at = 0; at < ARRAYS; at++) OK(moorage_heap_calloc(heap, 2, 8, &arrays[at]));
    EXPECT(!pthread_create(&thread, NULL, count_up, &count));
    for (size_t round = 0; round < ROUNDS; round++) {
        void *kept;
        OK(moorage_heap_malloc(heap, 64, &blocks[round]));
        OK(moorage_heap_malloc(heap, 64, &kept));
        OK(moorage_heap_malloc(heap, 64, &kept));
        OK(moorage_heap_realloc(heap, blocks[round], 4096, &blocks[round]));
        if (round % 8 == 0) OK(moorage_heap_grow(heap, 1));
        if (round > 0) OK(moorage_heap_release(heap, blocks[round - 1]));
    }
    is_over = true;
    EXPECT(!pthread_join(thread, NULL));
    OK(moorage_heap_barrier(heap));
    for (size_t at = 0; at < ARRAYS; at++) {
        OK(moorage_heap_get(heap, seen, arrays[at], sizeof seen, next_rank));
        EXPECT(seen[0] == count && seen[1] == count - 1);
    }
    /* This thread has just found that address, and must forget it. */
    OK(moorage_heap_release(heap, arrays[ARRAYS - 1]));
    FAILS(moorage_heap_get(heap, seen, arrays[ARRAYS - 1], 8, rank), MOORAGE_INVALID, "0x");
}

int main(void) {
    moorage_group *group;
    void *memory;
    start_ranks(2);
    moorage_heap_options options = small_heap();
    OK(moorage_group_from_env(&group));
    OK(moorage_heap_create(group, &options, &heap));
    moorage_group_destroy(group);
    OK(moorage_heap_calloc(heap, 4, sizeof *words, &memory));
    words = memory;
    converse_during_a_collective();
    count_while_the_heap_changes();
    OK(moorage_heap_destroy(heap));
    end_ranks();
    return 0;
}
