/* The context under the UCX port, which has three memory domains.
 *
 * The network is UCX itself where that is loaded, and otherwise a card of callbacks. Like the second
 * rail, it takes only host memory. The copy domain reaches the GPU. */

#ifndef UCX_CONTEXT_H
#define UCX_CONTEXT_H

#include <ucp/api/ucp.h>

#include "card.h"
#include "driver.h"

enum { MD_NETWORK, MD_RAIL, MD_COPY, MDS, ALL_MDS = (1 << MDS) - 1 };
enum { HOST_KINDS = 1 << MOORAGE_KIND_HOST | 1 << MOORAGE_KIND_PINNED };

#define BIT(md) ((uint64_t)1 << (md))

static struct {
    moorage_device *device;
    moorage_domain *mds[MDS];
    /* All of them in order, which gives each its bit in an md_map. */
    moorage_domains *all;
    struct card network, rail, copy;
    moorage_ucx *sender, *receiver;
    /* From the receiver to the sender, and from this process to its own GPU. */
    moorage_rma *endpoint, *mem_type_endpoint;
    void *stream;
    moorage_cache *rcache;
} context;

static bool is_on(const char *place) { return strcmp(getenv("MOORAGE_TEST_PLACE"), place) == 0; }
static bool has_driver(void) { return getenv("MOORAGE_DOUBLE"); }

/* The transports that are made of callbacks. They copy through the driver if they have a stream. */

static int unpack_key(void *stream, const void *key, size_t key_size, uint64_t address, size_t size,
                      void **unpacked) {
    struct card_key copy;
    EXPECT(key_size == sizeof copy);
    *unpacked = stream;
    return !card_covers(memcpy(&copy, key, key_size), (void *)(uintptr_t)address, size);
}

static int copy_bytes(void *stream, void *to, const void *from, size_t size) {
    if (stream) gpu_memcpy_async(to, from, size, stream);
    else memcpy(to, from, size);
    return 0;
}

static int put_zcopy(void *stream, void *key, const moorage_span *local, uint64_t address) {
    return (void)key, copy_bytes(stream, (void *)(uintptr_t)address, local->address, local->size);
}

static int get_zcopy(void *stream, void *key, const moorage_span *local, uint64_t address) {
    return (void)key, copy_bytes(stream, local->address, (void *)(uintptr_t)address, local->size);
}

static int flush(void *stream, void *key, int64_t timeout_ms) {
    (void)key, (void)timeout_ms;
    if (stream) gpu_stream_synchronize(stream);
    return 0;
}

static moorage_rma *endpoint_on(const char *md, void *stream) {
    moorage_rma_callbacks callbacks = {.struct_size = sizeof callbacks, .domain_name = md,
        .context = stream, .open = unpack_key, .put = put_zcopy, .get = get_zcopy, .flush = flush};
    moorage_rma *rma;
    OK(moorage_rma_create(&callbacks, &rma));
    return rma;
}

/* Whether the transport itself says that a handle of the network covers the bytes. */
static bool network_covers(void *memh, const void *address, size_t size) {
    if (!is_on("ucx") || !memh) return card_covers(memh, address, size);
    const char *file = getenv("MOORAGE_UCX_LIBRARY");
    void *symbol = dlsym(dlopen(file ? file : "libucp.so.0", RTLD_NOW), "ucp_mem_query");
    ucs_status_t (*query)(ucp_mem_h, ucp_mem_attr_t *);
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    memcpy(&query, &symbol, sizeof query);
    EXPECT(query(memh, &mapped) == UCS_OK);
    return card_covers(&(struct card_key){mapped.address, mapped.length, 0}, address, size);
}

/* The set for an md_map. UCX skips a domain that does not take the memory, so each is preferred. */
static moorage_domains *domains_of(uint64_t md_map) {
    moorage_domains *set;
    OK(moorage_domains_create(&set));
    for (int md = 0; md < MDS; md++) {
        if (md_map & BIT(md)) OK(moorage_domains_prefer_with(set, context.mds[md], READ_WRITE));
    }
    if (md_map & BIT(MD_RAIL)) OK(moorage_domains_rename(set, context.mds[MD_RAIL], "ib/1"));
    return set;
}

static void open_network(void) {
    if (!is_on("ucx")) {
        card_open(&context.network, "ib", HOST_KINDS);
        context.mds[MD_NETWORK] = context.network.domain;
        context.endpoint = endpoint_on("ib", NULL);
        return;
    }
    moorage_ucx_options serving = {.struct_size = sizeof serving, .flags = MOORAGE_UCX_PROGRESS_THREAD};
    const void *address;
    size_t size;
    OK(moorage_ucx_open(&serving, &context.sender));
    OK(moorage_ucx_open(NULL, &context.receiver));
    OK(moorage_ucx_domain(context.sender, &context.mds[MD_NETWORK]));
    OK(moorage_ucx_address(context.sender, &address, &size));
    OK(moorage_ucx_connect(context.receiver, address, size, &context.endpoint));
}

static void open_copy_domain(void) {
    if (has_driver()) {
        gpu_set_device(0);
        card_open(&context.copy, "gpu_copy", 0);
        context.mds[MD_COPY] = context.copy.domain;
        context.mem_type_endpoint = endpoint_on("gpu_copy", context.stream = gpu_stream_create());
        return;
    }
    moorage_transport *simulated;
    OK(moorage_transport_open("sim", context.device, &simulated));
    OK(moorage_transport_domain(simulated, &context.mds[MD_COPY]));
    OK(moorage_transport_loopback(simulated, &context.mem_type_endpoint));
    moorage_transport_destroy(simulated);
}

static void context_init(void) {
    OK(moorage_device_open(NULL, &context.device));
    open_network();
    card_open(&context.rail, "ib", HOST_KINDS);
    context.mds[MD_RAIL] = context.rail.domain;
    open_copy_domain();
    context.all = domains_of(ALL_MDS);
    moorage_cache_options options = {.struct_size = sizeof options, .device = context.device};
    OK(moorage_cache_create(context.all, &options, &context.rcache));
}

static void context_cleanup(void) {
    OK(moorage_cache_clear(context.rcache));
    moorage_cache_destroy(context.rcache);
    OK(moorage_collect(NULL));
    EXPECT(context.network.live == 0 && context.rail.live == 0 && context.copy.live == 0);
    moorage_rma_destroy(context.endpoint);
    moorage_rma_destroy(context.mem_type_endpoint);
    if (context.stream) gpu_stream_destroy(context.stream);
    moorage_domains_destroy(context.all);
    for (int md = 0; md < MDS; md++) moorage_domain_destroy(context.mds[md]);
    moorage_ucx_destroy(context.sender);
    moorage_ucx_destroy(context.receiver);
    moorage_device_destroy(context.device);
}

#endif
