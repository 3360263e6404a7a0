/* Shadow pools with pinned twins, whose transfers wait behind a stalled stream. A call that wrongly waits
 * for those never returns.
 * Runs on: cuda hip7 */

#define _POSIX_C_SOURCE 200809L

#include "driver.h"

static moorage_pool *pools[2];
static moorage_stream *stream;
static void *raw;

static moorage_shadow_pool *new_pool(void) {
    moorage_shadow_pool *pool;
    OK(moorage_shadow_pool_create(pools[0], pools[1], &pool));
    return pool;
}

static int *new_int(moorage_shadow_pool *pool, int **twin) {
    void *object, *bytes;
    OK(moorage_shadow_alloc(pool, sizeof(int), 0, stream, &object, &bytes));
    *twin = bytes;
    EXPECT(**twin == 0);
    return object;
}

static int on_device(const int *object) {
    int value;
    gpu_memcpy_async(&value, object, sizeof value, raw);
    gpu_stream_synchronize(raw);
    return value;
}

static void allocating_waits_for_no_transfer(void) {
    moorage_shadow_pool *pool = new_pool();
    int *sent_twin, *freed_twin, *later_twin;
    void *seen;
    sem_t *stall = gpu_stall(raw);
    int *sent = new_int(pool, &sent_twin), *freed = new_int(pool, &freed_twin);
    *freed_twin = 5;
    OK(moorage_shadow_upload(pool, freed, stream));
    gpu_memcpy_async(sent, freed, sizeof *sent, raw);
    OK(moorage_shadow_to_host(pool, freed, &seen));
    OK(moorage_shadow_release(pool, freed, stream));
    new_int(pool, &later_twin);
    OK(moorage_shadow_download(pool, NULL, stream));
    new_int(pool, &later_twin);
    *later_twin = 7;
    gpu_resume(stall);
    EXPECT(seen == freed_twin && on_device(sent) == 5 && *sent_twin == 5 && *later_twin == 7);
    moorage_shadow_pool_destroy(pool);
}

static void a_freed_twin_stays_until_the_callers_own_copy_has_run(void) {
    moorage_shadow_pool *pool = new_pool();
    int *twin, *later_twin;
    int *target = new_int(pool, &later_twin), *object = new_int(pool, &twin);
    *twin = 5;
    sem_t *stall = gpu_stall(raw);
    gpu_memcpy_async(target, twin, sizeof *twin, raw);
    OK(moorage_shadow_release(pool, object, stream));
    new_int(pool, &later_twin);
    *later_twin = 7;
    gpu_resume(stall);
    EXPECT(on_device(target) == 5);
    moorage_shadow_pool_destroy(pool);
}

static void an_upload_finds_the_writes_through_a_kept_pointer(void) {
    moorage_shadow_pool *pool = new_pool();
    int *kept, *idle, *named;
    int *object = new_int(pool, &kept), *counter = new_int(pool, &idle), *third = new_int(pool, &named);
    void *again;
    *kept = 1;
    OK(moorage_shadow_upload(pool, third, stream));
    OK(moorage_shadow_upload(pool, NULL, stream));
    gpu_memset_async(counter, 1, sizeof *counter, raw);
    EXPECT(on_device(object) == 1);

    *kept = 2;
    *named = 3;
    OK(moorage_shadow_upload(pool, NULL, stream));
    EXPECT(on_device(object) == 2 && on_device(third) == 3 && on_device(counter) == 0x01010101);

    /* What a download wrote is no change of the caller's, and an edit always is one. */
    OK(moorage_shadow_download(pool, counter, stream));
    gpu_memset_async(counter, 2, sizeof *counter, raw);
    OK(moorage_stream_synchronize(stream));
    OK(moorage_shadow_upload(pool, NULL, stream));
    EXPECT(*idle == 0x01010101 && on_device(counter) == 0x02020202);
    OK(moorage_shadow_edit(pool, counter, &again));
    OK(moorage_shadow_upload(pool, NULL, stream));
    EXPECT(again == idle && on_device(counter) == 0x01010101);

    OK(moorage_shadow_release(pool, object, stream));
    OK(moorage_shadow_upload(pool, NULL, stream));
    moorage_shadow_pool_destroy(pool);
}

static void a_refused_download_loses_no_write(void) {
    moorage_shadow_pool *pool = new_pool();
    moorage_device *host;
    moorage_stream *on_host;
    int *twin, *object = new_int(pool, &twin);
    OK(moorage_device_open("host", &host));
    OK(moorage_stream_create(host, &on_host));
    OK(moorage_shadow_upload(pool, NULL, stream));
    for (int value = 1; value <= 2; value++) {
        OK(moorage_stream_synchronize(stream));
        *twin = value;
        FAILS(moorage_shadow_download(pool, value == 1 ? object : NULL, on_host), MOORAGE_INVALID, "");
        OK(moorage_shadow_upload(pool, NULL, stream));
        EXPECT(on_device(object) == value);
    }
    moorage_stream_destroy(on_host);
    moorage_device_destroy(host);
    moorage_shadow_pool_destroy(pool);
}

static void the_output_for_a_twin_may_be_null(void) {
    moorage_shadow_pool *pool = new_pool();
    void *object, *twin;
    OK(moorage_shadow_alloc(pool, sizeof(int), 0, stream, &object, NULL));
    OK(moorage_shadow_twin(pool, object, NULL));
    OK(moorage_shadow_to_host(pool, object, NULL));
    OK(moorage_shadow_to_host(pool, object, &twin));
    *(int *)twin = 4;
    OK(moorage_shadow_edit(pool, object, NULL));
    OK(moorage_shadow_upload(pool, NULL, stream));
    EXPECT(on_device(object) == 4);
    moorage_shadow_pool_destroy(pool);
}

static size_t pending_bytes(void) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_pool_trim(pools[0], NULL));
    OK(moorage_pool_stats(pools[0], &stats));
    return stats.pending;
}

static void destruction_waits_for_no_work_that_it_knows_of(void) {
    for (int is_empty = 0; is_empty < 2; is_empty++) {
        moorage_shadow_pool *pool = new_pool();
        int *twin, *object = new_int(pool, &twin);
        sem_t *stall = gpu_stall(raw);
        if (!is_empty) OK(moorage_shadow_begin_use(pool, stream));
        gpu_memset_async(object, 1, sizeof *object, raw);
        OK(is_empty ? moorage_shadow_release(pool, object, stream) : moorage_shadow_end_use(pool, stream));
        moorage_shadow_pool_destroy(pool);
        EXPECT(pending_bytes() == 64 << 10);
        gpu_resume(stall);
        OK(moorage_stream_synchronize(stream));
    }
}

static void destruction_waits_for_no_ticket(void) {
    moorage_shadow_pool *pool = new_pool();
    moorage_ticket *ticket;
    moorage_fence *end;
    int *twin;
    new_int(pool, &twin);
    OK(moorage_ticket_create(&ticket, &end));
    OK(moorage_shadow_hold_until(pool, end));
    moorage_shadow_pool_destroy(pool);
    EXPECT(pending_bytes() == 64 << 10);
    OK(moorage_ticket_complete(ticket));
    EXPECT(pending_bytes() == 0);
    moorage_fence_destroy(end);
}

/* A use tells nothing of a later one that never ends, or of a later object. */
static void destruction_waits_for_the_gpu_after_a_later_beginning_or_allocation(void) {
    for (int allocates = 0; allocates < 2; allocates++) {
        moorage_shadow_pool *pool = new_pool();
        int *twin;
        new_int(pool, &twin);
        OK(moorage_shadow_begin_use(pool, stream));
        OK(moorage_shadow_end_use(pool, stream));
        if (allocates) new_int(pool, &twin);
        else OK(moorage_shadow_begin_use(pool, stream));
        const size_t before = gpu_calls("CtxRecordEvent") + gpu_calls("DeviceSynchronize");
        moorage_shadow_pool_destroy(pool);
        EXPECT(gpu_calls("CtxRecordEvent") + gpu_calls("DeviceSynchronize") == before + 1);
    }
}

static void bad_arguments(void) {
    moorage_shadow_pool *pool = new_pool();
    void *object = NULL;
    size_t size;
    FAILS(moorage_shadow_alloc(pool, 4, 3, stream, &object, NULL), MOORAGE_INVALID, "3");
    FAILS(moorage_shadow_alloc(pool, SIZE_MAX, 0, stream, &object, NULL), MOORAGE_INVALID, "overflow");
    FAILS(moorage_shadow_alloc(pool, 4, 0, raw, &object, NULL), MOORAGE_INVALID, "moorage_stream_wrap");
    FAILS(moorage_shadow_pool_create_pageable(NULL, &pool), MOORAGE_INVALID, "device is null");
    EXPECT(!object && moorage_shadow_count(pool) == 0);
    OK(moorage_shadow_alloc(pool, 5, 4096, NULL, &object, NULL));
    OK(moorage_shadow_size(pool, object, &size));
    EXPECT(size == 5 && (uintptr_t)object % 4096 == 0);
    FAILS(moorage_shadow_to_host(pool, (char *)object + 1, &object), MOORAGE_INVALID, "no live object");
    moorage_shadow_pool_destroy(pool);
}

static void a_capture_scope_puts_off_the_wait_and_the_reuse(void) {
    moorage_shadow_pool *pool = new_pool();
    moorage_capture_scope *scope;
    void *unseen = gpu_stream_create();
    int *twin, *object = new_int(pool, &twin);
    OK(moorage_stream_synchronize(stream));
    sem_t *stall = gpu_stall(unseen);
    gpu_memset_async(object, 1, sizeof *object, unseen);
    OK(moorage_stream_capture_scope(stream, &scope));
    moorage_shadow_pool_destroy(pool);
    EXPECT(pending_bytes() == 64 << 10);
    moorage_capture_scope_destroy(scope);
    gpu_resume(stall);
    gpu_stream_synchronize(unseen);
    gpu_stream_destroy(unseen);
}

/* After a wait that fails, work may still write the objects. */
static void a_failed_wait_quarantines_the_objects(void) {
    moorage_shadow_pool *pool = new_pool();
    moorage_stats stats = {.struct_size = sizeof stats};
    int *twin;
    new_int(pool, &twin);
    gpu_fail("GetDevice", 0, 999);
    moorage_shadow_pool_destroy(pool);
    OK(moorage_pool_stats(pools[0], &stats));
    EXPECT(stats.quarantined == 64 << 10);
}

int main(void) {
    moorage_device *gpu;
    gpu_set_device(0);
    OK(moorage_device_open(gpu_name(0), &gpu));
    for (int at = 0; at < 2; at++) {
        moorage_source *source;
        OK(moorage_source_create(gpu, at ? MOORAGE_KIND_PINNED : MOORAGE_KIND_DEVICE, &source));
        OK(moorage_pool_create(source, NULL, &pools[at]));
        moorage_source_destroy(source);
    }
    OK(moorage_stream_create(gpu, &stream));
    raw = moorage_stream_raw(stream);

    allocating_waits_for_no_transfer();
    a_freed_twin_stays_until_the_callers_own_copy_has_run();
    an_upload_finds_the_writes_through_a_kept_pointer();
    a_refused_download_loses_no_write();
    the_output_for_a_twin_may_be_null();
    destruction_waits_for_no_work_that_it_knows_of();
    destruction_waits_for_no_ticket();
    destruction_waits_for_the_gpu_after_a_later_beginning_or_allocation();
    bad_arguments();
    a_capture_scope_puts_off_the_wait_and_the_reuse();
    a_failed_wait_quarantines_the_objects();

    moorage_stream_destroy(stream);
    moorage_pool_destroy(pools[0]);
    moorage_pool_destroy(pools[1]);
    moorage_device_destroy(gpu);
    return 0;
}
