/* Fences, tickets, the sorts of stream, and uses.
 * Runs on: cuda hip7 */

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "driver.h"

static moorage_device *gpu;
static moorage_pool *pool;

static moorage_stream *owned_stream(void) {
    moorage_stream *stream;
    OK(moorage_stream_create(gpu, &stream));
    return stream;
}

static moorage_buffer *zeroed_buffer(void) {
    moorage_buffer *buffer;
    OK(moorage_pool_alloc(pool, 64, 0, NULL, MOORAGE_ALLOC_ZEROED, &buffer));
    return buffer;
}

static char first_byte(const moorage_buffer *buffer) {
    const void *data;
    OK(moorage_buffer_const_data(buffer, &data));
    return *(const char *)data;
}

struct notice {
    sem_t given;
    moorage_status status;
    bool names_cause;
};

static void take_notice(void *context, moorage_status status) {
    struct notice *notice = context;
    notice->status = status;
    notice->names_cause = strstr(moorage_last_error(), "ticket was dropped");
    sem_post(&notice->given);
}

static void notify(const moorage_fence *fence, struct notice *notice) {
    EXPECT(!sem_init(&notice->given, 0, 0));
    OK(moorage_fence_notify(fence, take_notice, notice));
}

static bool was_given(struct notice *notice) { return !sem_trywait(&notice->given); }

static void tickets(void) {
    moorage_ticket *ticket;
    moorage_fence *fence, *clone;
    moorage_buffer *buffer = zeroed_buffer();
    void *address = moorage_buffer_address(buffer);
    struct notice early, late;
    bool passed;
    FAILS(moorage_ticket_create(&ticket, NULL), MOORAGE_INVALID, "fence is null");
    OK(moorage_ticket_create(&ticket, &fence));
    OK(moorage_fence_clone(fence, &clone));
    OK(moorage_buffer_hold_until(buffer, fence));
    notify(fence, &early);
    FAILS(moorage_fence_notify(fence, NULL, NULL), MOORAGE_INVALID, "callback is null");
    moorage_fence_destroy(fence);
    moorage_buffer_free(buffer);
    buffer = zeroed_buffer();
    OK(moorage_fence_poll(clone, &passed));
    EXPECT(!passed && !was_given(&early) && moorage_buffer_address(buffer) != address);
    FAILS(moorage_fence_wait(clone, 1), MOORAGE_TIMEOUT, "fence");

    OK(moorage_ticket_complete(ticket));
    OK(moorage_fence_poll(clone, &passed));
    notify(clone, &late);
    EXPECT(passed && was_given(&early) && early.status == MOORAGE_OK && !was_given(&early));
    EXPECT(was_given(&late));
    moorage_fence_destroy(clone);

    OK(moorage_ticket_create(&ticket, &fence));
    notify(fence, &late);
    moorage_ticket_destroy(ticket);
    EXPECT(was_given(&late) && late.status == MOORAGE_ABANDONED && late.names_cause);
    FAILS(moorage_fence_wait(fence, -1), MOORAGE_ABANDONED, "dropped");
    moorage_fence_destroy(fence);
    moorage_buffer_free(buffer);
}

static void stream_waits(void) {
    moorage_stream *first = owned_stream(), *second = owned_stream(), *third = owned_stream(), *clone;
    moorage_fence *fence, *last;
    struct notice notice;
    sem_t *stall = gpu_stall(moorage_stream_raw(first));
    OK(moorage_stream_fence(first, &fence));
    OK(moorage_stream_wait(second, fence));
    OK(moorage_stream_wait_for_stream(third, second));
    OK(moorage_stream_clone(third, &clone));
    moorage_stream_destroy(third);
    OK(moorage_stream_fence(clone, &last));
    notify(last, &notice);
    FAILS(moorage_fence_wait(last, 5), MOORAGE_TIMEOUT, "fence");
    FAILS(moorage_stream_wait_for_stream(first, NULL), MOORAGE_INVALID, "other is null");
    EXPECT(!was_given(&notice));

    gpu_resume(stall);
    while (sem_wait(&notice.given)) continue;
    EXPECT(notice.status == MOORAGE_OK);
    OK(moorage_fence_wait(fence, 0));
    moorage_fence_destroy(fence);
    moorage_fence_destroy(last);
    moorage_stream_destroy(first);
    moorage_stream_destroy(second);
    moorage_stream_destroy(clone);
}

/* The driver's calls with `part` in their names, in one use of a buffer that the stream had last. */
static size_t calls_in_a_use(const moorage_stream *stream, const char *part) {
    moorage_buffer *buffer = zeroed_buffer();
    moorage_use use;
    size_t before = 0;
    for (int round = 0; round < 2; round++) {
        before = gpu_calls(part);
        OK(moorage_buffer_use_on(buffer, stream, &use));
        OK(moorage_use_end(&use));
    }
    size_t calls = gpu_calls(part) - before;
    OK(moorage_buffer_wait(buffer));
    moorage_buffer_free(buffer);
    return calls;
}

static void sorts_of_stream(void) {
    void *raw = gpu_stream_create();
    moorage_stream *owned = owned_stream(), *wrapped, *kept, *again;
    OK(moorage_stream_wrap(gpu, raw, &wrapped));
    OK(moorage_stream_keep(gpu, raw, &kept));
    OK(moorage_stream_keep(gpu, raw, &again));
    FAILS(moorage_stream_keep(gpu, (void *)2, &again), MOORAGE_INVALID, "per-thread");
    EXPECT(moorage_stream_raw(kept) == raw && calls_in_a_use(wrapped, "EventRecord") > 0);
    EXPECT(calls_in_a_use(kept, "EventRecord") == 0 && calls_in_a_use(kept, "Captur") > 0);
    OK(moorage_stream_report_captures(again));
    EXPECT(calls_in_a_use(kept, "") == 0 && calls_in_a_use(owned, "") == 0);
    OK(moorage_stream_set_eager(owned, true));
    EXPECT(calls_in_a_use(owned, "EventRecord") == 1);
    OK(moorage_stream_set_eager(owned, false));
    EXPECT(calls_in_a_use(owned, "") == 0);
    moorage_stream_destroy(owned);
    moorage_stream_destroy(wrapped);
    moorage_stream_destroy(kept);
    moorage_stream_destroy(again);
    gpu_stream_destroy(raw);
}

static void a_finished_use_waits_for_no_later_work(void) {
    moorage_stream *stream = owned_stream();
    moorage_buffer *finished = zeroed_buffer(), *lazy = zeroed_buffer();
    moorage_fence *fence;
    moorage_use use;
    void *raw = moorage_stream_raw(stream), *data;
    OK(moorage_buffer_use_on(finished, stream, &use));
    gpu_memset_async(moorage_buffer_address(finished), 1, 64, raw);
    OK(moorage_use_finish(&use, &fence));
    FAILS(moorage_use_end(&use), MOORAGE_INVALID, "has ended");
    OK(moorage_buffer_use_on(lazy, stream, &use));
    gpu_memset_async(moorage_buffer_address(lazy), 2, 64, raw);
    OK(moorage_use_end(&use));

    sem_t *stall = gpu_stall(raw);
    OK(moorage_fence_wait(fence, -1));
    OK(moorage_buffer_try_data(finished, &data));
    EXPECT(*(char *)data == 1);
    FAILS(moorage_buffer_try_data(lazy, &data), MOORAGE_BUSY, "unfinished");
    gpu_resume(stall);
    EXPECT(first_byte(lazy) == 2);
    moorage_fence_destroy(fence);
    moorage_buffer_free(finished);
    moorage_buffer_free(lazy);
    moorage_stream_destroy(stream);
}

static char read_by_kernel;

static void read_first_byte(void *address) { read_by_kernel = *(char *)address; }

static void readers_overlap_and_a_writer_follows_them(void) {
    moorage_stream *slow = owned_stream(), *quick = owned_stream();
    moorage_buffer *buffer = zeroed_buffer();
    moorage_use first, second;
    const void *seen;
    void *data;
    OK(moorage_buffer_fill(buffer, 1, quick));
    OK(moorage_buffer_read_on(buffer, slow, &first));
    sem_t *stall = gpu_stall(moorage_stream_raw(slow));
    gpu_launch(moorage_stream_raw(slow), read_first_byte, moorage_buffer_address(buffer));
    OK(moorage_buffer_read_on(buffer, quick, &second));
    OK(moorage_use_end(&first));
    OK(moorage_use_finish(&second, NULL));
    OK(moorage_stream_synchronize(quick));
    OK(moorage_buffer_try_const_data(buffer, &seen));
    FAILS(moorage_buffer_try_data(buffer, &data), MOORAGE_BUSY, "unfinished");

    OK(moorage_buffer_fill_range(buffer, 0, 1, 2, quick));
    FAILS(moorage_buffer_fill_range(buffer, 1, SIZE_MAX, 2, quick), MOORAGE_INVALID, "bounds");
    FAILS(moorage_buffer_try_const_data(buffer, &seen), MOORAGE_BUSY, "unfinished");
    gpu_resume(stall);
    EXPECT(first_byte(buffer) == 2 && ((const char *)seen)[1] == 1 && read_by_kernel == 1);
    moorage_buffer_free(buffer);
    moorage_stream_destroy(slow);
    moorage_stream_destroy(quick);
}

static size_t quarantined(void) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_pool_trim(pool, NULL));
    OK(moorage_pool_stats(pool, &stats));
    return stats.quarantined;
}

static void *end_elsewhere(void *use) {
    FAILS(moorage_use_end(use), MOORAGE_INVALID, "another thread");
    return NULL;
}

static void misuse(void) {
    moorage_stream *owned = owned_stream(), *per_thread;
    moorage_buffer *buffer = zeroed_buffer();
    moorage_use use = {0}, second;
    pthread_t thread;
    void *data;
    FAILS(moorage_use_note_capture(&use), MOORAGE_INVALID, "never began");
    FAILS(moorage_use_finish(NULL, NULL), MOORAGE_INVALID, "null");
    FAILS(moorage_buffer_read_on(buffer, NULL, &use), MOORAGE_INVALID, "stream is null");

    OK(moorage_stream_wrap(gpu, (void *)2, &per_thread));
    OK(moorage_buffer_use_on(buffer, per_thread, &use));
    FAILS(moorage_buffer_fill(buffer, 0, per_thread), MOORAGE_BUSY, "not ended");
    FAILS(moorage_buffer_read_on(buffer, owned, &second), MOORAGE_BUSY, "not ended");
    FAILS(moorage_buffer_end_use(buffer, per_thread), MOORAGE_BUSY, "not ended");
    EXPECT(!pthread_create(&thread, NULL, end_elsewhere, &use) && !pthread_join(thread, NULL));
    OK(moorage_use_end(&use));

    OK(moorage_buffer_read_on(buffer, per_thread, &use));
    FAILS(moorage_buffer_data(buffer, &data), MOORAGE_BUSY, "not ended");
    FAILS(moorage_buffer_use_on(buffer, owned, &second), MOORAGE_BUSY, "not ended");
    EXPECT(first_byte(buffer) == 0);
    OK(moorage_use_end(&use));

    /* The pair without a struct may be unbalanced. */
    OK(moorage_buffer_begin_use(buffer, per_thread));
    OK(moorage_buffer_begin_use(buffer, per_thread));
    OK(moorage_buffer_wait(buffer));
    moorage_buffer_free(buffer);
    EXPECT(quarantined() == 0);

    buffer = zeroed_buffer();
    OK(moorage_buffer_use_on(buffer, per_thread, &use));
    moorage_stream_destroy(per_thread);
    FAILS(moorage_use_end(&use), MOORAGE_INVALID, "destroyed");
    moorage_buffer_free(buffer);
    EXPECT(quarantined() == 256);
    moorage_stream_destroy(owned);
}

static void a_failed_stream_quarantines_what_it_used(void) {
    moorage_stream *stream = owned_stream();
    moorage_buffer *buffer = zeroed_buffer();
    moorage_fence *none = NULL;
    moorage_use use;
    size_t before = quarantined();
    OK(moorage_buffer_use_on(buffer, stream, &use));
    gpu_fail("EventRecord", 0, 719);
    FAILS(moorage_use_finish(&use, &none), MOORAGE_DRIVER, "EventRecord");
    FAILS(moorage_buffer_wait(buffer), MOORAGE_DRIVER, "EventRecord");
    moorage_buffer_free(buffer);
    EXPECT(!none && !use.buffer && quarantined() == before + 256);
    moorage_stream_destroy(stream);
}

int main(void) {
    moorage_source *source;
    gpu_set_device(0);
    OK(moorage_device_open(gpu_name(0), &gpu));
    OK(moorage_source_create(gpu, MOORAGE_KIND_PINNED, &source));
    OK(moorage_pool_create(source, NULL, &pool));
    tickets();
    stream_waits();
    sorts_of_stream();
    a_finished_use_waits_for_no_later_work();
    readers_overlap_and_a_writer_follows_them();
    misuse();
    a_failed_stream_quarantines_what_it_used();
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_device_destroy(gpu);
    return 0;
}
