/* A heap's options and groups, several allocations at once, fences, and buffers as the local side.
 * Runs on: sim ucx */

#define _GNU_SOURCE
#include "heap_ranks.h"

#include <pthread.h>
#include <stdatomic.h>

static moorage_group *group;

static int over_heap(void *carrier, const void *mine, void *all, size_t size, const moorage_wait *wait) {
    void *room;
    EXPECT(moorage_wait_timeout_ms(wait) == INT64_MAX);
    OK(moorage_heap_malloc(carrier, size, &room));
    OK(moorage_heap_put(carrier, room, mine, size, rank));
    OK(moorage_heap_barrier(carrier));
    for (size_t peer = 0; peer < ranks; peer++) {
        OK(moorage_heap_get(carrier, (char *)all + peer * size, room, size, peer));
    }
    return moorage_heap_release(carrier, room);
}

/* Callbacks pass no files, and a local group made of them does. Neither has a timeout here. */
static void globals_are_reached_through_either_kind_of_group(moorage_heap *carrier) {
    static int32_t counter;
    moorage_group_callbacks callbacks = {sizeof callbacks, rank, ranks, carrier, over_heap};
    moorage_heap_options options = {.struct_size = sizeof options, .size = 1, .timeout_ms = -1};
    moorage_group *groups[2];
    OK(moorage_group_create(&callbacks, &groups[0]));
    OK(moorage_group_from_group(groups[0], -1, &groups[1]));
    for (int kind = 1; kind >= 0; kind--) {
        moorage_heap *heap;
        OK(moorage_heap_create(groups[kind], &options, &heap));
        moorage_status status = moorage_heap_make_symmetric(heap, &counter, sizeof counter);
        /* A kernel may forbid a process to open its sibling's memory. */
        if (status != MOORAGE_OK && kind == 0) EXPECT(strstr(moorage_last_error(), "ptrace_scope"));
        if (status == MOORAGE_OK || kind == 1) {
            OK(moorage_heap_atomic_i32(heap, &counter, MOORAGE_ATOMIC_ADD, -1, next_rank, NULL));
            OK(moorage_heap_wait_until_i32(heap, &counter, MOORAGE_CMP_EQ, kind - 2, LONG_MS, NULL));
        }
        OK(moorage_heap_destroy(heap));
        OK(moorage_group_close(groups[kind], 0));
        moorage_group_destroy(groups[kind]);
    }
}

static void many_allocations_are_made_at_once_or_not_at_all(moorage_heap *heap) {
    size_t sizes[] = {100, 0, 5000}, alignments[] = {0, 0, 4096}, too_large[] = {100, 4 << 20};
    void *blocks[3] = {&blocks, &blocks, &blocks};
    EXPECT(moorage_heap_capacity(heap) == 2 << 20 && moorage_heap_allocated(heap) == 0);
    FAILS(moorage_heap_alloc_many(heap, too_large, NULL, 2, blocks), MOORAGE_OUT_OF_MEMORY, "size");
    FAILS(moorage_heap_alloc_many(heap, sizes, NULL, 1 + rank, blocks), MOORAGE_PEER, "alloc_many");
    FAILS(moorage_heap_alloc_many(heap, NULL, NULL, 1, blocks), MOORAGE_INVALID, "sizes");
    FAILS(moorage_heap_alloc_many(heap, sizes, NULL, 1, NULL), MOORAGE_INVALID, "addresses");
    EXPECT(blocks[0] == &blocks && moorage_heap_allocated(heap) == 0);
    OK(moorage_heap_alloc_many(heap, sizes, alignments, 3, blocks));
    EXPECT(blocks[0] && !blocks[1] && (uintptr_t)blocks[2] % 4096 == 0);
    EXPECT(moorage_heap_allocated(heap) == 112 + 5008);
    for (size_t at = 0; at < 3; at++) OK(moorage_heap_release(heap, blocks[at]));
    EXPECT(moorage_heap_allocated(heap) == 0 && moorage_heap_capacity(NULL) == 0);
}

static atomic_bool is_work_done;

static void *finish_work(void *ticket) {
    usleep(20000);
    is_work_done = true;
    OK(moorage_ticket_complete(ticket));
    return NULL;
}

static void a_release_waits_for_a_fence(moorage_heap *heap) {
    moorage_ticket *ticket;
    moorage_fence *fence;
    pthread_t thread;
    void *block;
    OK(moorage_heap_malloc(heap, 16, &block));
    OK(moorage_ticket_create(&ticket, &fence));
    OK(moorage_heap_hold_until(heap, (char *)block + 15, fence));
    FAILS(moorage_heap_hold_until(heap, block, NULL), MOORAGE_INVALID, "fence");
    moorage_fence_destroy(fence);
    EXPECT(!pthread_create(&thread, NULL, finish_work, ticket));
    OK(moorage_heap_release(heap, block));
    EXPECT(is_work_done && !pthread_join(thread, NULL));
}

/* `source` is registered with the heap's own worker, or else is a device's. */
static void buffers_are_held_until_the_flush(moorage_heap *heap, const moorage_source *source,
                                             const moorage_stream *stream) {
    moorage_pool *pool;
    moorage_buffer *halves[2], *whole;
    moorage_loan *loan;
    moorage_ticket *ticket;
    void *block;
    char text[6];
    OK(moorage_heap_calloc(heap, 1, 6, &block));
    OK(moorage_pool_create(source, NULL, &pool));
    for (size_t at = 0; at < 2; at++) {
        OK(moorage_pool_alloc(pool, 3, 0, NULL, 0, &halves[at]));
        OK(moorage_buffer_upload(halves[at], 0, at ? "lo" : "hel", 3, stream));
    }
    OK(moorage_pool_alloc(pool, 6, 0, NULL, 0, &whole));
    moorage_batch sent = {sizeof sent, (const moorage_buffer *const *)halves, 2, NULL, 0};
    moorage_batch fetched = {sizeof fetched, NULL, 0, &whole, 1};
    FAILS(moorage_heap_start_get_batch(heap, &sent, block, next_rank), MOORAGE_INVALID, "only reads");
    OK(moorage_heap_start_put_batch(heap, block, &sent, next_rank));
    moorage_buffer_free(halves[0]);
    moorage_buffer_free(halves[1]);
    OK(moorage_heap_barrier(heap));
    OK(moorage_heap_start_get_batch(heap, &fetched, block, next_rank));
    EXPECT(moorage_buffer_try_lend(&whole, MOORAGE_ACCESS_LOCAL, &loan, &ticket) == MOORAGE_BUSY);
    OK(moorage_heap_flush(heap));
    OK(moorage_buffer_download(whole, 0, text, 6, stream));
    EXPECT(strcmp(text, "hello") == 0);
    moorage_buffer_free(whole);
    moorage_pool_destroy(pool);
    OK(moorage_heap_release(heap, block));
}

static void a_spinning_rank_serves_its_peers_when_asked(moorage_heap *heap) {
    void *word;
    OK(moorage_heap_calloc(heap, 1, 8, &word));
    for (int turn = 0; turn < 10 && rank == 1; turn++) OK(moorage_heap_fetch_add(heap, word, 1, 0, NULL));
    while (rank == 0 && *(volatile uint64_t *)word != 10) {
        OK(moorage_heap_progress(heap));
        sched_yield();
    }
    OK(moorage_heap_release(heap, word));
}

static void flags_and_rights_take_effect(const moorage_device *device) {
    moorage_heap_options options = small_heap();
    moorage_descriptor_info info = {.struct_size = sizeof info};
    moorage_descriptor *descriptor;
    moorage_domain *domain;
    moorage_heap *heap;
    void *block, *remote;
    options.flags = 4;
    FAILS(moorage_heap_create(group, &options, &heap), MOORAGE_INVALID, "MOORAGE_HEAP flags");
    options.flags = MOORAGE_HEAP_UNCHECKED | MOORAGE_HEAP_HOST_DATA;
    options.domain_access = MOORAGE_ACCESS_READ;
    FAILS(moorage_heap_create(group, &options, &heap), MOORAGE_INVALID, "needs a domain");
    OK(moorage_domain_open("sim", device, &domain));
    options.domain = domain;
    options.stream = (const moorage_stream *)&options;
    FAILS(moorage_heap_create(group, &options, &heap), MOORAGE_INVALID, "no moorage_stream");
    options.stream = NULL;
    OK(moorage_heap_create(group, &options, &heap));
    moorage_domain_destroy(domain);

    /* Both are aligned so already, which only a heap that compares arguments would mind. */
    OK(moorage_heap_align(heap, 64 << rank, 8, &block));
    OK(moorage_heap_put(heap, block, &block, 8, rank));
    OK(moorage_heap_get(heap, &remote, block, 8, rank));
    OK(moorage_heap_descriptor(heap, block, 8, next_rank, &descriptor));
    OK(moorage_descriptor_describe(descriptor, &info));
    EXPECT(remote == block && info.access == MOORAGE_ACCESS_READ);
    moorage_descriptor_destroy(descriptor);
    OK(moorage_heap_destroy(heap));
}

int main(void) {
    moorage_heap_options options;
    moorage_device *device;
    moorage_source *source;
    moorage_stream *stream;
    moorage_ucx *ucx = NULL;
    moorage_heap *heap;
    start_ranks(2);
    OK(moorage_group_from_env(&group));
    OK(moorage_device_open("sim", &device));
    OK(moorage_stream_create(device, &stream));
    options = small_heap();
    if (is_over_ucx()) {
        OK(moorage_ucx_open(NULL, &ucx));
        OK(moorage_ucx_source(ucx, MOORAGE_ACCESS_LOCAL, &source));
        options.transport = 0;
        options.ucx = ucx;
    } else {
        OK(moorage_source_create(device, MOORAGE_KIND_DEVICE, &source));
    }
    OK(moorage_heap_create(group, &options, &heap));
    moorage_ucx_destroy(ucx);

    many_allocations_are_made_at_once_or_not_at_all(heap);
    a_release_waits_for_a_fence(heap);
    buffers_are_held_until_the_flush(heap, source, stream);
    a_spinning_rank_serves_its_peers_when_asked(heap);
    if (!is_over_ucx()) globals_are_reached_through_either_kind_of_group(heap);
    OK(moorage_heap_destroy(heap));
    flags_and_rights_take_effect(device);

    moorage_group *absent = NULL;
    FAILS(moorage_group_from_mpi(0, 0, &absent), MOORAGE_UNAVAILABLE, "MPI");
    moorage_source_destroy(source);
    moorage_stream_destroy(stream);
    moorage_device_destroy(device);
    moorage_group_destroy(group);
    end_ranks();
    return 0;
}
