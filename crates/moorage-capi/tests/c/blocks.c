/* Block pools: initialisers that see a registration, streams, staging, and adopted memory.
 * Runs on: sim */

#include "expect.h"

static moorage_device *gpu;
static moorage_source *pinned, *on_device;
static moorage_stream *stream;
static moorage_domain *domain;
static moorage_domains *domains;
static int registrations;

static int register_memory(void *context, void *address, size_t size, uint32_t access, void **handle,
                           uint8_t *key, size_t *key_size) {
    (void)context, (void)size, (void)access, (void)key, (void)key_size;
    *handle = address;
    registrations++;
    return 0;
}

static int deregister_memory(void *context, void *handle) {
    (void)context, (void)handle;
    registrations--;
    return 0;
}

static void count(void *calls) { ++*(int *)calls; }

/* As a transport writes each block's registration into its header. */
static int write_header(void *context, moorage_buffer *block) {
    (void)context;
    return moorage_buffer_handle(block, domain, moorage_buffer_address(block));
}

static int do_nothing(void *context, void *block, size_t size) {
    (void)context, (void)block, (void)size;
    return 0;
}

static moorage_stats stats_of(const moorage_block_pool *pool) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_block_pool_stats(pool, &stats));
    return stats;
}

static void an_initialiser_sees_the_registration(void) {
    int releases = 0;
    moorage_block_pool_options options = {.struct_size = sizeof options, .domains = domains,
        .blocks_per_segment = 1, .initialise_block = write_header, .initialise = do_nothing,
        .release = count, .context = &releases};
    moorage_block_pool *pool;
    moorage_buffer *blocks[2];
    void *header;
    FAILS(moorage_block_pool_create(pinned, 64, &options, &pool), MOORAGE_INVALID, "only one");
    options.initialise = NULL;
    FAILS(moorage_block_pool_create(pinned, 0, &options, &pool), MOORAGE_INVALID, "block size");
    OK(moorage_block_pool_create(pinned, 65536, &options, &pool));
    OK(moorage_block_pool_warm_up(pool, 2));
    EXPECT(registrations == 2 && moorage_block_pool_block_size(pool) == 65536);
    for (int index = 0; index < 2; index++) {
        OK(moorage_block_pool_acquire(pool, 0, &blocks[index]));
        OK(moorage_buffer_data(blocks[index], &header));
        EXPECT(*(void **)header == header);
    }
    moorage_buffer_free(blocks[0]);
    moorage_buffer_free(blocks[1]);
    EXPECT(releases == 0);
    moorage_block_pool_destroy(pool);
    EXPECT(releases == 1 && registrations == 0);
}

static void a_trim_keeps_what_it_is_told_to(void) {
    enum { BLOCK = 2 << 20 };
    moorage_block_pool_options options = {.struct_size = sizeof options, .blocks_per_segment = 1};
    moorage_block_pool *pool;
    moorage_buffer *blocks[3];
    size_t released;
    OK(moorage_block_pool_create(pinned, BLOCK, &options, &pool));
    for (int at = 0; at < 3; at++) OK(moorage_block_pool_acquire(pool, 0, &blocks[at]));
    for (int at = 0; at < 3; at++) moorage_buffer_free(blocks[at]);
    OK(moorage_block_pool_trim_to(pool, BLOCK, &released));
    EXPECT(released == 2 * BLOCK && moorage_block_pool_quota(pool) == SIZE_MAX);
    OK(moorage_block_pool_trim_to(pool, 0, NULL));
    moorage_block_pool_destroy(pool);
}

static void streams_and_options(void) {
    moorage_block_pool_options options = {.struct_size = sizeof options, .quota = 2,
                                          .flags = MOORAGE_POOL_SUSPENDABLE};
    moorage_out_of_memory figures = {.struct_size = sizeof figures};
    moorage_block_pool *pool;
    moorage_buffer *block, *other, *none;
    void *data;
    FAILS(moorage_block_pool_create(pinned, 64, &options, &pool), MOORAGE_INVALID, "no block pool");
    options.flags = MOORAGE_POOL_NO_THREAD_CACHE | MOORAGE_POOL_NO_PATIENCE;
    OK(moorage_block_pool_create(pinned, 64, &options, &pool));
    FAILS(moorage_block_pool_warm_up(pool, 3), MOORAGE_INVALID, "quota");
    OK(moorage_block_pool_acquire_on(pool, NULL, &other));
    OK(moorage_block_pool_acquire_on(pool, stream, &block));
    OK(moorage_buffer_fill(block, 1, stream));
    moorage_buffer_free(block);

    /* The pending block counts as on its way back. */
    size_t lacking;
    OK(moorage_block_pool_shortfall(pool, 2, &lacking));
    EXPECT(lacking == 1 && moorage_block_pool_quota(pool) == 2 && moorage_block_pool_quota(NULL) == 0);
    FAILS(moorage_block_pool_shortfall(NULL, 1, &lacking), MOORAGE_INVALID, "pool is null");

    /* The simulator runs nothing until someone waits, and without patience nobody does. */
    FAILS(moorage_block_pool_acquire_on(pool, NULL, &none), MOORAGE_OUT_OF_MEMORY, "quota");
    OK(moorage_last_out_of_memory(&figures));
    EXPECT(figures.met == MOORAGE_LIMIT_QUOTA && figures.live == 64 && figures.pending == 64);
    OK(moorage_block_pool_acquire_on(pool, stream, &block));
    FAILS(moorage_buffer_try_data(block, &data), MOORAGE_BUSY, "unfinished");
    OK(moorage_buffer_wait(block));
    OK(moorage_buffer_try_data(block, &data));
    moorage_buffer_free(block);
    moorage_buffer_free(other);
    EXPECT(stats_of(pool).cached == 0);
    moorage_block_pool_destroy(pool);
}

static void staging(void) {
    const char sent[] = "more bytes than four blocks of eight can hold";
    char received[sizeof sent] = {0};
    moorage_block_pool *staging, *targets;
    moorage_buffer *target;
    OK(moorage_block_pool_create(pinned, 8, NULL, &staging));
    OK(moorage_block_pool_create(on_device, 64, NULL, &targets));
    OK(moorage_block_pool_acquire(targets, 0, &target));
    OK(moorage_block_pool_stage_upload(staging, target, 3, sent, sizeof sent, stream));
    OK(moorage_block_pool_stage_download(staging, target, 3, received, sizeof sent, stream));
    EXPECT(strcmp(sent, received) == 0);
    FAILS(moorage_block_pool_stage_upload(staging, target, 60, sent, 5, stream), MOORAGE_INVALID, "bounds");
    FAILS(moorage_block_pool_stage_download(targets, target, 0, received, 1, stream),
          MOORAGE_UNSUPPORTED, "CPU");
    moorage_buffer_free(target);
    moorage_block_pool_destroy(targets);
    moorage_block_pool_destroy(staging);
}

static void adopted_blocks(void) {
    int releases = 0;
    moorage_chunk *tensor;
    moorage_ticket *ticket;
    moorage_fence *fence;
    OK(moorage_chunk_create(on_device, 4096, 0, &tensor));
    OK(moorage_ticket_create(&ticket, &fence));
    char *start = moorage_chunk_address(tensor);
    moorage_adoption memory = {.struct_size = sizeof memory, .device = gpu, .address = start,
        .size = 350, .after = fence, .release = count, .context = &releases};
    moorage_block_pool_options options = {.struct_size = sizeof options, .domains = domains};
    moorage_block_pool *pool;
    moorage_buffer *block;
    size_t number;
    void *address;
    FAILS(moorage_block_pool_adopt(&memory, 100, &options, &pool), MOORAGE_INVALID, "not host");
    memory.kind = MOORAGE_KIND_DEVICE;
    FAILS(moorage_block_pool_adopt(&memory, 351, &options, &pool), MOORAGE_INVALID, "no room");
    OK(moorage_block_pool_adopt(&memory, 100, &options, &pool));
    moorage_fence_destroy(fence);
    EXPECT(moorage_block_pool_block_count(pool) == 3 && registrations == 1);
    FAILS(moorage_block_pool_acquire(pool, 0, &block), MOORAGE_TIMEOUT, "quota");
    OK(moorage_ticket_complete(ticket));
    OK(moorage_block_pool_acquire(pool, 0, &block));
    OK(moorage_block_pool_number_of(pool, block, &number));
    EXPECT(moorage_buffer_address(block) == start + 100 * number);
    OK(moorage_block_pool_address_of(pool, 2, &address));
    EXPECT(address == start + 200);
    FAILS(moorage_block_pool_address_of(pool, 3, &address), MOORAGE_INVALID, "no block 3");

    moorage_buffer *beyond;
    memory.address = start + 1024, memory.after = NULL;
    OK(moorage_buffer_adopt(&memory, domains, &beyond));
    OK(moorage_buffer_handle(beyond, domain, &address));
    EXPECT(address == start + 1024 && moorage_buffer_size(beyond) == 350);
    FAILS(moorage_block_pool_number_of(pool, beyond, &number), MOORAGE_INVALID, "not in memory");
    OK(moorage_buffer_fill(beyond, 0, stream));
    moorage_buffer_free(beyond);
    moorage_buffer_free(block);
    OK(moorage_collect(NULL));
    EXPECT(releases == 0);
    moorage_block_pool_destroy(pool);
    OK(moorage_stream_synchronize(stream));
    OK(moorage_collect(NULL));
    EXPECT(releases == 2 && registrations == 0);
    moorage_chunk_destroy(tensor);
}

int main(void) {
    moorage_domain_callbacks callbacks = {.struct_size = sizeof callbacks, .name = "card",
        .register_memory = register_memory, .deregister_memory = deregister_memory};
    OK(moorage_device_open("sim", &gpu));
    OK(moorage_source_create(gpu, MOORAGE_KIND_PINNED, &pinned));
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &on_device));
    OK(moorage_stream_create(gpu, &stream));
    OK(moorage_domain_create(&callbacks, &domain));
    OK(moorage_domains_create(&domains));
    OK(moorage_domains_require(domains, domain, MOORAGE_ACCESS_LOCAL));
    an_initialiser_sees_the_registration();
    a_trim_keeps_what_it_is_told_to();
    streams_and_options();
    staging();
    adopted_blocks();
    moorage_domains_destroy(domains);
    moorage_domain_destroy(domain);
    moorage_stream_destroy(stream);
    moorage_source_destroy(pinned);
    moorage_source_destroy(on_device);
    moorage_device_destroy(gpu);
    return 0;
}
