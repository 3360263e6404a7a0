/* UCX's memory pool and registration cache, in loops that the benchmark times. */

#include <ucp/api/ucp_version.h>
#include <ucs/datastruct/mpool.h>
#include <ucs/memory/rcache.h>

static unsigned long registrations;

unsigned peer_minor_version(void) { return UCP_API_MINOR; }

int peer_pool_pairs(size_t block, size_t pairs) {
    static const ucs_mpool_ops_t ops = {
        .chunk_alloc = ucs_mpool_chunk_malloc,
        .chunk_release = ucs_mpool_chunk_free,
    };
    ucs_mpool_params_t params;
    ucs_mpool_t pool;
    ucs_mpool_params_reset(&params);
    params.elem_size = block;
    params.elems_per_chunk = 8;
    params.ops = &ops;
    params.name = "peer";
    if (ucs_mpool_init(&params, &pool) != UCS_OK) return 1;
    for (size_t pair = 0; pair < pairs; pair++) {
        void *object = ucs_mpool_get(&pool);
        if (object == NULL) return 1;
        ucs_mpool_put(object);
    }
    ucs_mpool_cleanup(&pool, 1);
    return 0;
}

static ucs_status_t count(void *context, ucs_rcache_t *cache, void *argument,
                          ucs_rcache_region_t *region, uint16_t flags) {
    registrations++;
    return UCS_OK;
}

static void forget(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region) {}

static void merge(void *context, ucs_rcache_t *cache, void *argument, ucs_rcache_region_t *region) {}

static void dump(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text,
                 size_t size) {
    text[0] = 0;
}

void *peer_cache_create(void) {
    static const ucs_rcache_ops_t ops = {
        .mem_reg = count, .mem_dereg = forget, .merge = merge, .dump_region = dump};
    ucs_rcache_params_t params = {0};
    ucs_rcache_t *cache;
    ucs_rcache_set_default_params(&params);
    params.ops = &ops;
    params.flags = UCS_RCACHE_FLAG_NO_PFN_CHECK | UCS_RCACHE_FLAG_NEED_LRU_LOCK;
    registrations = 0;
    return ucs_rcache_create(&params, "peer", NULL, &cache) == UCS_OK ? cache : NULL;
}

int peer_cache_look_up(void *cache, void *const *addresses, size_t count, size_t length) {
    for (size_t index = 0; index < count; index++) {
        ucs_rcache_region_t *region;
        if (ucs_rcache_get(cache, addresses[index], length, 4096, PROT_READ | PROT_WRITE, NULL,
                           &region) != UCS_OK) {
            return 1;
        }
        ucs_rcache_region_put(cache, region);
    }
    return 0;
}

unsigned long peer_cache_misses(void) { return registrations; }

void peer_cache_destroy(void *cache) { ucs_rcache_destroy(cache); }
