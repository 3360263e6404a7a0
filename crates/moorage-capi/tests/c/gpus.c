/* GPUs: the survey, variants of memory, peers, the current one, and memory for NCCL.
 * Runs on: cuda hip7 */

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "driver.h"

#define MIB ((size_t)1 << 20)

static moorage_device *gpu, *peer;
static moorage_stream *stream, *peer_stream;

static moorage_status pool_with(const moorage_device *device, moorage_pool_options options,
                                moorage_pool **pool) {
    moorage_source *source;
    options.struct_size = sizeof options;
    OK(moorage_source_create(device, MOORAGE_KIND_DEVICE, &source));
    moorage_status status = moorage_pool_create(source, &options, pool);
    moorage_source_destroy(source);
    return status;
}

static moorage_status variant_of(uint32_t kind, uint64_t variant, moorage_source **source) {
    moorage_source_options options = {.struct_size = sizeof options, .variant = variant};
    return moorage_source_create_with(gpu, kind, &options, source);
}

/* The driver's calls with `part` in their names, as a pool of that variant serves its first buffer. */
static size_t calls_for_variant(uint32_t kind, uint64_t variant, const char *part) {
    moorage_source *source;
    moorage_pool *pool;
    moorage_buffer *buffer;
    void *seen = NULL;
    size_t before = gpu_calls(part);
    OK(variant_of(kind, variant, &source));
    OK(moorage_pool_create(source, NULL, &pool));
    OK(moorage_pool_alloc(pool, 64, 0, stream, MOORAGE_ALLOC_ZEROED, &buffer));
    OK(moorage_buffer_device_address(buffer, gpu, &seen));
    bool has_alias = variant == MOORAGE_VARIANT_WRITE_COMBINED && !gpu_is_hip();
    EXPECT(seen && (seen != moorage_buffer_address(buffer)) == has_alias);
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    return gpu_calls(part) - before;
}

static void variants(void) {
    const uint32_t device = MOORAGE_KIND_DEVICE, pinned = MOORAGE_KIND_PINNED;
    moorage_source *none = NULL;
    EXPECT(calls_for_variant(pinned, MOORAGE_VARIANT_WRITE_COMBINED, "GetDevicePointer") > 0);
    EXPECT(calls_for_variant(device, MOORAGE_VARIANT_DRIVER_POOL, "llocAsync") == 1);
    if (gpu_is_hip()) {
        EXPECT(calls_for_variant(device, MOORAGE_VARIANT_FINE_GRAINED, "ExtMallocWithFlags") == 1);
        EXPECT(calls_for_variant(device, MOORAGE_VARIANT_UNCACHED, "ExtMallocWithFlags") == 1);
    } else {
        FAILS(variant_of(device, MOORAGE_VARIANT_FINE_GRAINED, &none), MOORAGE_UNSUPPORTED, "fine");
        FAILS(variant_of(device, MOORAGE_VARIANT_UNCACHED, &none), MOORAGE_UNSUPPORTED, "uncached");
    }
    FAILS(variant_of(device, MOORAGE_VARIANT_WRITE_COMBINED, &none), MOORAGE_INVALID, "of pinned");
    FAILS(variant_of(device, 9, &none), MOORAGE_INVALID, "9 is no");
    EXPECT(!none);
}

static void peers(void) {
    moorage_pool *ours, *theirs;
    moorage_source *source;
    moorage_block_pool *blocks;
    moorage_buffer *here, *there, *block;
    moorage_device *host;
    char seen = 0;
    OK(pool_with(gpu, (moorage_pool_options){0}, &ours));
    OK(pool_with(peer, (moorage_pool_options){0}, &theirs));
    OK(moorage_pool_alloc(ours, 64, 0, NULL, 0, &here));
    OK(moorage_pool_alloc(theirs, 64, 0, NULL, 0, &there));
    OK(moorage_buffer_fill(there, 1, peer_stream));
    OK(moorage_buffer_copy(here, 0, there, 0, 64, peer_stream));
    OK(moorage_buffer_download(here, 63, &seen, 1, stream));
    EXPECT(seen == 1);

    FAILS(moorage_buffer_fill(here, 2, peer_stream), MOORAGE_INVALID, "grant_access");
    OK(moorage_device_open("host", &host));
    FAILS(moorage_pool_grant_access(ours, host), MOORAGE_UNSUPPORTED, "another GPU");
    OK(moorage_pool_grant_access(ours, peer));
    OK(moorage_buffer_fill(here, 2, peer_stream));
    OK(moorage_buffer_download(here, 63, &seen, 1, stream));
    EXPECT(seen == 2);

    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_block_pool_create(source, 64, NULL, &blocks));
    OK(moorage_block_pool_acquire(blocks, 0, &block));
    FAILS(moorage_buffer_fill(block, 3, peer_stream), MOORAGE_INVALID, "grant_access");
    OK(moorage_block_pool_grant_access(blocks, peer));
    OK(moorage_buffer_fill(block, 3, peer_stream));

    moorage_adoption mislabelled = {.struct_size = sizeof mislabelled, .device = peer,
        .kind = MOORAGE_KIND_DEVICE, .address = moorage_buffer_address(here), .size = 64};
    FAILS(moorage_buffer_adopt(&mislabelled, NULL, &block), MOORAGE_INVALID, ":0 device memory, not");
    moorage_buffer_free(block);
    moorage_buffer_free(here);
    moorage_buffer_free(there);
    moorage_block_pool_destroy(blocks);
    moorage_source_destroy(source);
    moorage_pool_destroy(ours);
    moorage_pool_destroy(theirs);
    moorage_device_destroy(host);
}

static int current_ordinal(void) {
    int ordinal = -1;
    EXPECT(!GPU_CALL("cuCtxGetDevice", "hipGetDevice", (int *))(&ordinal));
    return ordinal;
}

static void *destroy_elsewhere(void *current) {
    gpu_set_device(1);
    moorage_current_gpu_destroy(current);
    EXPECT(current_ordinal() == 1 && strstr(moorage_last_error(), "another thread"));
    return NULL;
}

static void the_current_gpu(void) {
    moorage_current_gpu *current;
    pthread_t thread;
    OK(moorage_device_make_current(peer, &current));
    EXPECT(current_ordinal() == 1);
    moorage_current_gpu_destroy(current);
    EXPECT(current_ordinal() == 0);
    OK(moorage_device_make_current(gpu, &current));
    EXPECT(!pthread_create(&thread, NULL, destroy_elsewhere, current) && !pthread_join(thread, NULL));
}

static void what_a_gpu_has(void) {
    static char large[MIB];
    moorage_device_info info = {.struct_size = sizeof info};
    moorage_pool *pool;
    moorage_buffer *buffer;
    size_t before, after;
    OK(moorage_device_describe(peer, &info));
    EXPECT(info.total_memory == 4096 * MIB && info.raw_device == 1 && *info.model);
    EXPECT(info.native_kind == MOORAGE_KIND_DEVICE && !info.raw_context == gpu_is_hip());

    OK(pool_with(gpu, (moorage_pool_options){0}, &pool));
    OK(moorage_device_free_memory(gpu, &before));
    OK(moorage_pool_alloc(pool, MIB, 0, NULL, 0, &buffer));
    OK(moorage_device_free_memory(gpu, &after));
    EXPECT(before - after == moorage_pool_reserved(pool));

    const char *frees_pinned = gpu_is_hip() ? "hipHostFree" : "cuMemFreeHost";
    OK(moorage_buffer_upload(buffer, 0, large, MIB, stream));
    before = gpu_calls(frees_pinned);
    OK(moorage_device_trim(gpu));
    EXPECT(gpu_calls(frees_pinned) == before + 1);
    EXPECT(moorage_device_flush_remote_writes(gpu) == (gpu_is_hip() ? MOORAGE_UNSUPPORTED : MOORAGE_OK));
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
}

static size_t handles_for_64_mib(uint64_t flags) {
    moorage_pool *pool;
    OK(pool_with(gpu, (moorage_pool_options){.flags = flags}, &pool));
    size_t before = gpu_calls("cuMemCreate");
    OK(moorage_pool_warm_up(pool, 64 * MIB));
    moorage_pool_destroy(pool);
    return gpu_calls("cuMemCreate") - before;
}

static void pages(void) {
    moorage_pool *pool;
    void *first, *second;
    moorage_status status = pool_with(gpu, (moorage_pool_options){.flags = MOORAGE_POOL_FOR_NCCL}, &pool);
    if (gpu_is_hip()) {
        EXPECT(status == MOORAGE_UNSUPPORTED);
        return;
    }
    OK(status);
    OK(moorage_pool_malloc(pool, 1, 0, NULL, 0, &first));
    OK(moorage_pool_malloc(pool, 1, 0, NULL, 0, &second));
    EXPECT(((uintptr_t)first | (uintptr_t)second) % (2 * MIB) == 0);
    moorage_pool_destroy(pool);
    EXPECT(handles_for_64_mib(0) <= 2 && handles_for_64_mib(MOORAGE_POOL_NO_LARGE_PAGES) == 32);
}

/* The events that one use records, in a pool that other processes may map. */
static size_t events_in_a_shared_use(uint64_t flags) {
    moorage_pool *pool;
    moorage_buffer *buffer;
    moorage_use use;
    OK(pool_with(gpu, (moorage_pool_options){.flags = MOORAGE_POOL_SHAREABLE | flags}, &pool));
    OK(moorage_pool_alloc(pool, 64, 0, NULL, 0, &buffer));
    size_t before = gpu_calls("EventRecord");
    OK(moorage_buffer_use_on(buffer, stream, &use));
    OK(moorage_use_end(&use));
    size_t events = gpu_calls("EventRecord") - before;
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
    return events;
}

static void survey(void) {
    moorage_survey *all;
    moorage_probe probe = {.struct_size = sizeof probe};
    uint32_t before = UINT32_MAX;
    OK(moorage_device_survey(&all));
    EXPECT(moorage_survey_count(all) >= 6 && moorage_survey_count(NULL) == 0);
    for (size_t index = 0; index < moorage_survey_count(all); index++) {
        moorage_device *device = NULL;
        OK(moorage_survey_probe(all, index, &probe));
        EXPECT(probe.priority <= before && (probe.status == MOORAGE_OK) == !*probe.reason);
        EXPECT(moorage_device_open(probe.name, &device) == probe.status);
        before = probe.priority;
        moorage_device_destroy(device);
    }
    EXPECT(strcmp(probe.name, "sim") == 0 && probe.priority == 0);
    FAILS(moorage_survey_probe(all, 99, &probe), MOORAGE_INVALID, "no probe 99");
    moorage_survey_destroy(all);
}

/* A cache of wrappers relies on this, since it never learns that a stream is gone. */
static void a_cuda_stream_may_go_before_its_wrapper(void) {
    moorage_pool *pool;
    moorage_stream *wrapped;
    void *raw = gpu_stream_create(), *address, *other, *graph;
    OK(pool_with(gpu, (moorage_pool_options){0}, &pool));
    OK(moorage_stream_wrap(gpu, raw, &wrapped));
    OK(moorage_pool_malloc(pool, 64, 0, wrapped, 0, &address));
    OK(moorage_pool_malloc(pool, 64, 0, wrapped, 0, &other));
    sem_t *stall = gpu_stall(raw);
    OK(moorage_pool_release(pool, address, wrapped));
    EXPECT(!GPU_CALL("cuStreamBeginCapture_v2", "", (void *, int))(raw, 0));
    OK(moorage_pool_release(pool, other, wrapped));
    EXPECT(!GPU_CALL("cuStreamEndCapture", "", (void *, void **))(raw, &graph));
    EXPECT(!GPU_CALL("cuGraphDestroy", "", (void *))(graph));
    gpu_stream_destroy(raw);

    size_t calls = gpu_calls("cuStream") + gpu_calls("EventRecord");
    OK(moorage_pool_malloc(pool, 64, 0, NULL, 0, &other));
    OK(moorage_pool_trim(pool, NULL));
    moorage_stream_destroy(wrapped);
    EXPECT(other != address && gpu_calls("cuStream") + gpu_calls("EventRecord") == calls);
    gpu_resume(stall);
    moorage_pool_destroy(pool);
}

int main(void) {
    gpu_set_device(0);
    OK(moorage_device_open(gpu_name(0), &gpu));
    OK(moorage_device_open(gpu_name(1), &peer));
    OK(moorage_stream_create(gpu, &stream));
    OK(moorage_stream_create(peer, &peer_stream));
    survey();
    what_a_gpu_has();
    variants();
    peers();
    pages();
    EXPECT(events_in_a_shared_use(0) == 1 && events_in_a_shared_use(MOORAGE_POOL_LAZY_FENCES) == 0);
    the_current_gpu();
    if (!gpu_is_hip()) a_cuda_stream_may_go_before_its_wrapper();
    moorage_stream_destroy(stream);
    moorage_stream_destroy(peer_stream);
    moorage_device_destroy(gpu);
    moorage_device_destroy(peer);
    return 0;
}
