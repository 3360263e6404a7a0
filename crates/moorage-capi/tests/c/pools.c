/* The range allocator, pools, buffers, block pools and shadow objects.
 * Runs on: sim */

#include "expect.h"

static moorage_device *gpu;
static moorage_stream *stream;

static moorage_pool *pool_of(uint32_t kind, const moorage_pool_options *options) {
    moorage_source *source;
    moorage_pool *pool;
    OK(moorage_source_create(gpu, kind, &source));
    OK(moorage_pool_create(source, options, &pool));
    moorage_source_destroy(source);
    return pool;
}

static void ranges(void) {
    moorage_range *range;
    uint64_t first, second, grown, size;
    bool moved;
    OK(moorage_range_create(1024, &range));
    OK(moorage_range_alloc(range, 1, 1, &first));
    OK(moorage_range_alloc(range, 64, 64, &second));
    EXPECT(first == 0 && second == 64);
    OK(moorage_range_realloc(range, first, 64, 1, &grown, &moved));
    EXPECT(grown == first && !moved);
    OK(moorage_range_realloc(range, first, 100, 1, &grown, &moved));
    EXPECT(grown == 128 && moved);
    OK(moorage_range_release_part(range, grown + 40, 60));
    OK(moorage_range_size(range, grown, &size));
    EXPECT(size == 40);
    OK(moorage_range_release(range, second));
    FAILS(moorage_range_release(range, second), MOORAGE_INVALID, "offset 64");
    FAILS(moorage_range_alloc(range, 8, 24, &first), MOORAGE_INVALID, "24");
    FAILS(moorage_range_alloc(range, 1024, 1, &first), MOORAGE_OUT_OF_MEMORY, "1024");
    OK(moorage_range_set_limit(range, 4096));
    OK(moorage_range_alloc(range, 1024, 1, &first));
    moorage_range_destroy(range);
}

static void buffers(void) {
    moorage_pool_options options = {.struct_size = sizeof options, .limit = 4 << 20};
    moorage_pool *pool = pool_of(MOORAGE_KIND_DEVICE, &options);
    moorage_buffer *source, *target, *none = NULL;
    char text[8];
    void *data;
    OK(moorage_pool_warm_up(pool, 1 << 20));
    OK(moorage_pool_alloc(pool, 8, 0, stream, 0, &source));
    OK(moorage_pool_alloc(pool, 8, 4096, stream, MOORAGE_ALLOC_ZEROED, &target));
    EXPECT((uintptr_t)moorage_buffer_address(target) % 4096 == 0 && moorage_buffer_size(target) == 8);
    OK(moorage_buffer_fill(source, '-', stream));
    OK(moorage_buffer_upload(source, 2, "abc", 3, stream));
    OK(moorage_buffer_copy(target, 0, source, 1, 5, stream));
    OK(moorage_buffer_begin_use(target, stream));
    OK(moorage_buffer_end_use(target, stream));
    OK(moorage_buffer_download(target, 0, text, 8, stream));
    EXPECT(memcmp(text, "-abc-\0\0", 8) == 0);

    FAILS(moorage_buffer_copy(target, 0, source, SIZE_MAX, 2, stream), MOORAGE_INVALID, "bounds");
    FAILS(moorage_buffer_copy(target, 0, target, 4, 2, stream), MOORAGE_INVALID, "same buffer");
    FAILS(moorage_buffer_data(target, &data), MOORAGE_UNSUPPORTED, "cannot reach");
    FAILS(moorage_pool_alloc(pool, 5 << 20, 0, NULL, 0, &none), MOORAGE_OUT_OF_MEMORY, "limit");
    FAILS(moorage_pool_alloc(NULL, 1, 0, NULL, 0, &none), MOORAGE_INVALID, "pool is null");
    FAILS(moorage_pool_alloc(pool, 1, 0, NULL, 0, NULL), MOORAGE_INVALID, "null");
    EXPECT(none == NULL);

    size_t released;
    moorage_buffer_free(source);
    moorage_pool_destroy(pool);
    moorage_buffer_free(target);
    OK(moorage_stream_synchronize(stream));
    OK(moorage_collect(&released));
    EXPECT(released == 2 << 20);
}

static void addresses_and_budgets(void) {
    moorage_budget *budget;
    OK(moorage_budget_create(2 << 20, &budget));
    moorage_pool_options options = {.struct_size = sizeof options, .budget = budget};
    moorage_pool *first = pool_of(MOORAGE_KIND_DEVICE, &options);
    moorage_pool *second = pool_of(MOORAGE_KIND_DEVICE, &options);
    void *address, *other;
    size_t released;
    OK(moorage_pool_malloc(first, 100, 0, stream, 0, &address));
    FAILS(moorage_pool_malloc(second, 100, 0, NULL, 0, &other), MOORAGE_OUT_OF_MEMORY, "2.00 MiB");
    FAILS(moorage_pool_release(second, address, stream), MOORAGE_INVALID, "no live object");
    OK(moorage_pool_release(first, address, stream));
    FAILS(moorage_pool_release(first, address, stream), MOORAGE_INVALID, "no live object");
    OK(moorage_pool_malloc(second, 100, 0, NULL, 0, &other));
    OK(moorage_pool_release(second, other, NULL));
    OK(moorage_pool_trim(second, &released));
    EXPECT(released == 2 << 20);
    moorage_budget_destroy(budget);
    moorage_pool_destroy(first);
    moorage_pool_destroy(second);
}

/* Structs as an earlier and a later release would declare them. */
static void struct_versions(void) {
    struct { size_t struct_size, limit; } early = {sizeof early, 2 << 20};
    struct { moorage_pool_options known; size_t later; } late = {{.struct_size = sizeof late}, 1};
    struct { size_t struct_size, live, canary; } stats = {2 * sizeof(size_t), 9, 7};
    moorage_pool *pool = pool_of(MOORAGE_KIND_DEVICE, (void *)&early), *refused;
    moorage_source *source;
    void *address;
    OK(moorage_pool_malloc(pool, 256, 0, NULL, 0, &address));
    FAILS(moorage_pool_malloc(pool, 2 << 20, 0, NULL, 0, &address), MOORAGE_OUT_OF_MEMORY, "limit");
    OK(moorage_pool_stats(pool, (void *)&stats));
    EXPECT(stats.live == 256 && stats.canary == 7);
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &source));
    FAILS(moorage_pool_create(source, &late.known, &refused), MOORAGE_INVALID, "does not know");
    late.known.struct_size = 0;
    FAILS(moorage_pool_create(source, &late.known, &refused), MOORAGE_INVALID, "struct_size");
    moorage_source_destroy(source);
    moorage_pool_destroy(pool);
}

static int number_block(void *count, void *block, size_t size) {
    memset(block, ++*(int *)count, size);
    return 0;
}

static void blocks(void) {
    int prepared = 0;
    moorage_block_pool_options options = {.struct_size = sizeof options, .alignment = 4096,
        .aligned_offset = 16, .quota = 1, .initialise = number_block, .context = &prepared};
    moorage_stats stats = {.struct_size = sizeof stats};
    moorage_source *source;
    moorage_block_pool *pool;
    moorage_buffer *block, *none;
    void *data;
    OK(moorage_source_create(gpu, MOORAGE_KIND_PINNED, &source));
    OK(moorage_block_pool_create(source, 100, &options, &pool));
    for (int round = 0; round < 3; round++) {
        OK(moorage_block_pool_acquire(pool, -1, &block));
        OK(moorage_buffer_data(block, &data));
        EXPECT(((uintptr_t)data + 16) % 4096 == 0 && ((char *)data)[99] == 1);
        FAILS(moorage_block_pool_acquire(pool, round, &none), MOORAGE_TIMEOUT, "quota");
        moorage_buffer_free(block);
    }
    OK(moorage_block_pool_trim(pool, NULL));
    OK(moorage_block_pool_stats(pool, &stats));
    EXPECT(prepared == 1 && stats.allocations == 3 && stats.reserved == 0);
    moorage_block_pool_destroy(pool);
    moorage_source_destroy(source);
}

static void shadows(void) {
    moorage_pool *device = pool_of(MOORAGE_KIND_DEVICE, NULL), *host = pool_of(MOORAGE_KIND_PINNED, NULL);
    moorage_shadow_pool *pool;
    void *object, *twin;
    const void *seen;
    OK(moorage_shadow_pool_create(device, host, &pool));
    moorage_pool_destroy(device);
    moorage_pool_destroy(host);
    OK(moorage_shadow_alloc(pool, sizeof(int), _Alignof(int), stream, &object, &twin));
    EXPECT(*(int *)twin == 0);
    *(int *)twin = 42;
    OK(moorage_shadow_upload(pool, NULL, stream));
    OK(moorage_shadow_begin_use(pool, stream));
    OK(moorage_shadow_end_use(pool, stream));
    OK(moorage_shadow_edit(pool, object, &twin));
    *(int *)twin = 7;
    OK(moorage_shadow_download(pool, object, stream));
    OK(moorage_shadow_twin(pool, object, &seen));
    EXPECT(*(const int *)seen == 42);
    OK(moorage_shadow_release(pool, object, stream));
    FAILS(moorage_shadow_twin(pool, object, &seen), MOORAGE_INVALID, "no live object");
    OK(moorage_shadow_alloc(pool, 1, 0, stream, &object, NULL));
    moorage_shadow_pool_destroy(pool);
}

int main(void) {
    FAILS(moorage_device_open("abacus", &gpu), MOORAGE_INVALID, "abacus");
    FAILS(moorage_device_open("cuda:99", &gpu), MOORAGE_UNAVAILABLE, "cuda");
    OK(moorage_device_open("sim", &gpu));
    EXPECT(strcmp(moorage_device_name(gpu), "sim") == 0 && strchr(moorage_version(), '.'));
    OK(moorage_stream_create(gpu, &stream));
    ranges();
    buffers();
    addresses_and_budgets();
    struct_versions();
    blocks();
    shadows();
    moorage_stream_destroy(stream);
    moorage_device_destroy(gpu);
    return 0;
}
