/* Sleep, limits that move, caches, patience, and the figures of running out.
 * Runs on: sim cuda */

#define _XOPEN_SOURCE 700
#include <unistd.h>

#include "expect.h"

#define MIB ((size_t)1 << 20)

static moorage_source *on_device;
static moorage_stream *stream;
static moorage_pool *store;

static moorage_status try_pool(moorage_pool_options options, moorage_pool **pool) {
    options.struct_size = sizeof options;
    return moorage_pool_create(on_device, &options, pool);
}

static moorage_pool *pool_with(moorage_pool_options options) {
    moorage_pool *pool;
    OK(try_pool(options, &pool));
    return pool;
}

static moorage_buffer *buffer_of(const moorage_pool *pool, size_t size) {
    moorage_buffer *buffer;
    OK(moorage_pool_alloc(pool, size, 0, NULL, 0, &buffer));
    return buffer;
}

static moorage_stats stats_of(const moorage_pool *pool) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_pool_stats(pool, &stats));
    return stats;
}

static void sleep_keeps_contents(void) {
    moorage_pool *pool = pool_with((moorage_pool_options){.flags = MOORAGE_POOL_SUSPENDABLE});
    moorage_buffer *weights = buffer_of(pool, 64), *none;
    moorage_use use;
    void *address, *outlasting;
    size_t released;
    char seen = 0;
    OK(moorage_buffer_fill(weights, 7, stream));
    OK(moorage_pool_malloc(pool, 64, 0, NULL, 0, &address));
    OK(moorage_pool_malloc(pool, 64, 0, stream, 0, &outlasting));
    FAILS(moorage_pool_suspend(pool, NULL, stream, NULL), MOORAGE_INVALID, "both");
    FAILS(moorage_pool_suspend(store, NULL, NULL, NULL), MOORAGE_UNSUPPORTED, "cannot sleep");
    OK(moorage_pool_suspend(pool, store, stream, &released));
    EXPECT(released == 2 * MIB && moorage_pool_reserved(pool) == 0);
    EXPECT(moorage_pool_is_suspended(pool) && stats_of(pool).suspended == 2 * MIB);
    OK(moorage_pool_release(pool, address, NULL));
    FAILS(moorage_pool_release(pool, outlasting, stream), MOORAGE_SUSPENDED, "suspended");
    FAILS(moorage_pool_alloc(pool, 64, 0, NULL, 0, &none), MOORAGE_SUSPENDED, "suspended");
    FAILS(moorage_pool_malloc(pool, 64, 0, NULL, 0, &address), MOORAGE_SUSPENDED, "suspended");
    FAILS(moorage_buffer_use_on(weights, stream, &use), MOORAGE_SUSPENDED, "suspended");
    FAILS(moorage_buffer_begin_use(weights, stream), MOORAGE_SUSPENDED, "suspended");
    FAILS(moorage_buffer_end_use(weights, stream), MOORAGE_SUSPENDED, "suspended");

    OK(moorage_pool_set_limit(pool, 0, NULL));
    FAILS(moorage_pool_resume(pool, NULL), MOORAGE_OUT_OF_MEMORY, "limit");
    OK(moorage_pool_set_limit(pool, SIZE_MAX, NULL));
    OK(moorage_pool_resume(pool, stream));
    OK(moorage_buffer_download(weights, 63, &seen, 1, stream));
    OK(moorage_pool_release(pool, outlasting, stream));
    EXPECT(seen == 7 && !moorage_pool_is_suspended(pool));
    moorage_buffer_free(weights);
    moorage_pool_destroy(pool);
}

static bool can_sleep(const moorage_pool *pool) {
    moorage_status status = moorage_pool_suspend(pool, NULL, NULL, NULL);
    EXPECT(status == MOORAGE_OK || (status == MOORAGE_BUSY && strstr(moorage_last_error(), "ended: 1")));
    OK(moorage_pool_resume(pool, NULL));
    return status == MOORAGE_OK;
}

static void open_uses_keep_a_pool_awake(void) {
    moorage_pool *pool = pool_with((moorage_pool_options){.flags = MOORAGE_POOL_SUSPENDABLE});
    moorage_buffer *buffer = buffer_of(pool, 64);
    moorage_use use;
    OK(moorage_buffer_use_on(buffer, stream, &use));
    EXPECT(!can_sleep(pool));
    OK(moorage_use_end(&use));
    OK(moorage_buffer_read_on(buffer, stream, &use));
    OK(moorage_use_note_capture(&use));
    EXPECT(!can_sleep(pool));
    OK(moorage_use_finish(&use, NULL));
    EXPECT(can_sleep(pool));

    OK(moorage_buffer_begin_use(buffer, stream));
    OK(moorage_buffer_begin_use(buffer, stream));
    EXPECT(!can_sleep(pool));
    OK(moorage_buffer_end_use(buffer, stream));
    EXPECT(can_sleep(pool));
    OK(moorage_buffer_end_use(buffer, stream));
    EXPECT(can_sleep(pool));
    OK(moorage_buffer_begin_use(buffer, stream));
    moorage_buffer_free(buffer);
    EXPECT(can_sleep(pool));
    moorage_pool_destroy(pool);
}

static void an_open_use_of_shadows_keeps_their_pool_awake(void) {
    moorage_pool *pool = pool_with((moorage_pool_options){.flags = MOORAGE_POOL_SUSPENDABLE});
    moorage_shadow_pool *objects;
    OK(moorage_shadow_pool_create(pool, store, &objects));
    OK(moorage_shadow_begin_use(objects, stream));
    OK(moorage_shadow_alloc(objects, 64, 0, stream, NULL, NULL));
    EXPECT(!can_sleep(pool));
    OK(moorage_shadow_begin_use(objects, stream));
    OK(moorage_shadow_end_use(objects, stream));

    /* An end that had no beginning costs nothing. */
    OK(moorage_pool_suspend(pool, NULL, NULL, NULL));
    FAILS(moorage_shadow_begin_use(objects, stream), MOORAGE_SUSPENDED, "suspended");
    FAILS(moorage_shadow_end_use(objects, stream), MOORAGE_SUSPENDED, "suspended");
    OK(moorage_pool_resume(pool, NULL));

    OK(moorage_shadow_begin_use(objects, stream));
    EXPECT(!can_sleep(pool));
    OK(moorage_shadow_finish_use(objects, stream, NULL));
    EXPECT(can_sleep(pool));
    OK(moorage_shadow_begin_use(objects, stream));
    moorage_shadow_pool_destroy(objects);
    EXPECT(can_sleep(pool) && stats_of(pool).quarantined == 0);
    moorage_pool_destroy(pool);
}

static void limits_move(void) {
    moorage_budget *budget;
    size_t released;
    OK(moorage_budget_create(16 * MIB, &budget));
    moorage_pool *pool = pool_with((moorage_pool_options){.budget = budget, .step = 2 * MIB});
    moorage_buffer *live = buffer_of(pool, 2 * MIB);
    OK(moorage_pool_warm_up(pool, 8 * MIB));
    EXPECT(moorage_budget_used(budget) == 10 * MIB && moorage_pool_limit(pool) == SIZE_MAX);
    OK(moorage_pool_trim_to(pool, 8 * MIB, &released));
    EXPECT(released == 2 * MIB);
    OK(moorage_budget_set_limit(budget, 4 * MIB, &released));
    EXPECT(released == 4 * MIB && moorage_budget_limit(budget) == 4 * MIB);
    OK(moorage_pool_set_limit(pool, MIB, &released));
    EXPECT(released == 2 * MIB && moorage_pool_limit(pool) == MIB && moorage_pool_reserved(pool) == 2 * MIB);
    moorage_buffer_free(live);
    moorage_pool_destroy(pool);
    moorage_budget_destroy(budget);
}

/* The bytes that a thread keeps after it has had the same size twice. */
static size_t cached_with(moorage_pool_options options) {
    moorage_pool *pool = pool_with(options);
    for (int round = 0; round < 2; round++) moorage_buffer_free(buffer_of(pool, 4096));
    moorage_stats stats = stats_of(pool);
    EXPECT(stats.cache_hits == (stats.cached != 0));
    moorage_pool_destroy(pool);
    return stats.cached;
}

static void caches(void) {
    moorage_pool_options both = {.thread_cache = 1, .flags = MOORAGE_POOL_NO_THREAD_CACHE};
    moorage_pool *none;
    EXPECT(cached_with((moorage_pool_options){0}) == 4096);
    EXPECT(cached_with((moorage_pool_options){.thread_cache = 1024}) == 0);
    EXPECT(cached_with((moorage_pool_options){.flags = MOORAGE_POOL_NO_THREAD_CACHE}) == 0);
    FAILS(try_pool(both, &none), MOORAGE_INVALID, "thread_cache");
    FAILS(try_pool((moorage_pool_options){.flags = 1 << 20}, &none), MOORAGE_INVALID, "flags");
}

/* A request that only a ticket's memory could serve, and that these options keep from waiting long. */
static void running_out(moorage_pool_options options) {
    moorage_out_of_memory figures = {.struct_size = sizeof figures};
    moorage_ticket *ticket;
    moorage_fence *fence;
    options.limit = 2 * MIB;
    moorage_pool *pool = pool_with(options);
    moorage_buffer *buffer = buffer_of(pool, 2 * MIB);
    OK(moorage_ticket_create(&ticket, &fence));
    OK(moorage_buffer_hold_until(buffer, fence));
    moorage_buffer_free(buffer);
    FAILS(moorage_pool_alloc(pool, 512, 0, NULL, 0, &buffer), MOORAGE_OUT_OF_MEMORY, "limit");
    OK(moorage_last_out_of_memory(&figures));
    EXPECT(figures.requested == 512 && figures.pending == 2 * MIB && figures.limit == 2 * MIB);
    EXPECT(figures.met == MOORAGE_LIMIT_POOL && figures.quarantine == 0);
    EXPECT(options.flags == MOORAGE_POOL_NO_PATIENCE || figures.awaited == MOORAGE_AWAITED_TICKETS);
    FAILS(moorage_pool_trim(NULL, NULL), MOORAGE_INVALID, "null");
    FAILS(moorage_last_out_of_memory(&figures), MOORAGE_UNAVAILABLE, "pool is null");
    OK(moorage_ticket_complete(ticket));
    moorage_buffer_free(buffer_of(pool, 512));
    moorage_fence_destroy(fence);
    moorage_pool_destroy(pool);
}

static void traces(void) {
    char path[] = P_tmpdir "/moorage-trace-XXXXXX", text[4096] = {0};
    int file = mkstemp(path);
    moorage_pool *pool = pool_with((moorage_pool_options){.trace = path});
    EXPECT(file >= 0 && !unlink(path));
    moorage_buffer_free(buffer_of(pool, 64));
    OK(moorage_pool_flush_trace(pool));
    EXPECT(read(file, text, sizeof text - 1) > 0 && strstr(text, "free") && !close(file));
    moorage_pool_destroy(pool);
}

int main(void) {
    moorage_device *gpu;
    moorage_source *pinned;
    OK(moorage_device_open(NULL, &gpu));
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &on_device));
    OK(moorage_source_create(gpu, MOORAGE_KIND_PINNED, &pinned));
    OK(moorage_pool_create(pinned, NULL, &store));
    OK(moorage_stream_create(gpu, &stream));
    sleep_keeps_contents();
    open_uses_keep_a_pool_awake();
    an_open_use_of_shadows_keeps_their_pool_awake();
    limits_move();
    caches();
    /* Each would wait for ever but for its second setting. */
    running_out((moorage_pool_options){.ticket_patience_ms = -1, .patience_ms = 5});
    running_out((moorage_pool_options){.ticket_patience_ms = -1, .flags = MOORAGE_POOL_NO_PATIENCE});
    running_out((moorage_pool_options){.patience_ms = -1, .ticket_patience_ms = 5});
    running_out((moorage_pool_options){.patience_ms = -1, .flags = MOORAGE_POOL_NO_TICKET_PATIENCE});
    traces();
    moorage_stream_destroy(stream);
    moorage_pool_destroy(store);
    moorage_source_destroy(pinned);
    moorage_source_destroy(on_device);
    moorage_device_destroy(gpu);
    return 0;
}
