/* UCX's memory layer, ucp_mm.h, as the porting page has it, under the calls that UCP makes of it: eager
 * buffers, fragments, changes of registration, copies of GPU memory, and a rendezvous.
 * Runs on: sim cuda hip7 ucx */

#define _GNU_SOURCE
#include "ucx_context.h"

enum { SEGMENT = 1000, FRAGMENT = 4096, PER_CHUNK = 4, MESSAGE = 2 * FRAGMENT + 500, LONG_MS = 60000 };

/* ucp_mem_desc_t. */
struct mem_desc {
    void *memh[MDS];
    uint64_t md_map;
    void *ptr;
};

static struct mem_desc describe_block(const moorage_buffer *block, void *ptr) {
    struct mem_desc desc = {.md_map = moorage_buffer_domain_map(block, context.all), .ptr = ptr};
    for (int md = 0; md < MDS; md++) desc.memh[md] = moorage_buffer_handle_or_null(block, context.mds[md]);
    return desc;
}

/* ucs_mpool_init, whose chunks ucp_reg_mpool_malloc or ucp_frag_mpool_malloc registers. */
static moorage_block_pool *mpool_init(uint32_t kind, size_t header, size_t size,
                                      int (*obj_init)(void *, moorage_buffer *), void *private_data) {
    moorage_block_pool_options options = {.struct_size = sizeof options, .aligned_offset = header,
        .blocks_per_segment = PER_CHUNK, .domains = context.all, .initialise_block = obj_init,
        .context = private_data};
    moorage_source *source;
    moorage_block_pool *pool;
    OK(moorage_source_create(context.device, kind, &source));
    OK(moorage_block_pool_create(source, header + size, &options, &pool));
    moorage_source_destroy(source);
    return pool;
}

/* ucp_mpool_obj_init: the header before the payload gets its chunk's handles. */
static int reg_obj_init(void *calls, moorage_buffer *block) {
    struct mem_desc *header = moorage_buffer_address(block);
    *header = describe_block(block, header + 1);
    ++*(int *)calls;
    return 0;
}

static void eager_buffers_carry_their_handles(void) {
    enum { COUNT = PER_CHUNK + 1 };
    int calls = 0, made = context.rail.made;
    moorage_block_pool *reg_mp = mpool_init(MOORAGE_KIND_HOST, sizeof(struct mem_desc), SEGMENT, reg_obj_init, &calls);
    moorage_buffer *blocks[COUNT];
    for (int round = 0, calls_before = 0; round < 2; round++, calls_before = calls) {
        for (int at = 0; at < COUNT; at++) {
            OK(moorage_block_pool_acquire(reg_mp, 0, &blocks[at]));
            const struct mem_desc *desc = moorage_buffer_address(blocks[at]);
            EXPECT(desc->md_map == ALL_MDS && desc->ptr == desc + 1 && (uintptr_t)desc->ptr % 64 == 0);
            EXPECT(network_covers(desc->memh[MD_NETWORK], desc->ptr, SEGMENT));
            EXPECT(card_covers(desc->memh[MD_RAIL], desc->ptr, SEGMENT));
            memset(desc->ptr, 0xff, SEGMENT);
        }
        for (int at = 0; at < COUNT; at++) moorage_buffer_free(blocks[at]);
        EXPECT(round == 0 ? calls >= COUNT : calls == calls_before);
    }
    EXPECT(context.rail.made - made <= 2);

    /* ucp_reg_mpool_free. */
    OK(moorage_block_pool_trim(reg_mp, NULL));
    EXPECT(context.rail.live == 0);
    moorage_block_pool_destroy(reg_mp);
}

/* A pool of fragments. They may be on the GPU, so their headers are in a table. */
struct frag_mpool {
    moorage_block_pool *blocks;
    struct mem_desc descs[1024];
    int count;
};

/* ucp_frag_mpool_obj_init. */
static int frag_obj_init(void *private_data, moorage_buffer *block) {
    struct frag_mpool *pool = private_data;
    if (pool->count == 1024) return MOORAGE_OUT_OF_MEMORY;
    pool->descs[pool->count++] = describe_block(block, moorage_buffer_address(block));
    return 0;
}

/* The latest header for an address holds, since a trim may have freed an earlier one's chunk. */
static const struct mem_desc *frag_get(struct frag_mpool *pool, moorage_buffer **block) {
    OK(moorage_block_pool_acquire(pool->blocks, 0, block));
    int at = pool->count - 1;
    while (pool->descs[at].ptr != moorage_buffer_address(*block)) EXPECT(at-- > 0);
    return &pool->descs[at];
}

static ucs_memory_type_t ucx_type_of(uint32_t kind) {
    if (kind == MOORAGE_KIND_HOST || kind == MOORAGE_KIND_PINNED) return UCS_MEMORY_TYPE_HOST;
    if (!has_driver()) return (ucs_memory_type_t)-1;
    if (kind == MOORAGE_KIND_DEVICE) return gpu_is_hip() ? UCS_MEMORY_TYPE_ROCM : UCS_MEMORY_TYPE_CUDA;
    return gpu_is_hip() ? UCS_MEMORY_TYPE_ROCM_MANAGED : UCS_MEMORY_TYPE_CUDA_MANAGED;
}

/* What ucp_rkey_pack leaves in a message. */
struct packed_rkey {
    size_t size;
    char bytes[1024];
};

static struct packed_rkey rkey_pack(moorage_descriptor *descriptor) {
    struct packed_rkey packed;
    OK(moorage_descriptor_write(descriptor, packed.bytes, sizeof packed.bytes, &packed.size));
    moorage_descriptor_destroy(descriptor);
    return packed;
}

static moorage_descriptor *rkey_unpack(const struct packed_rkey *packed) {
    moorage_descriptor *descriptor;
    OK(moorage_descriptor_parse(packed->bytes, packed->size, &descriptor));
    return descriptor;
}

static void fragments_have_the_domains_that_take_their_type(uint32_t kind) {
    static struct frag_mpool frag_mp;
    moorage_buffer *block;
    moorage_descriptor *rkey;
    moorage_memory_type type;
    size_t refusals;
    bool is_host = HOST_KINDS >> kind & 1;
    frag_mp.count = 0;
    frag_mp.blocks = mpool_init(kind, 0, FRAGMENT, frag_obj_init, &frag_mp);

    /* ucp_mm_get_alloc_md_map, and ucp_memh2uct. */
    const struct mem_desc *desc = frag_get(&frag_mp, &block);
    EXPECT(desc->md_map == (is_host ? ALL_MDS : BIT(MD_COPY)));
    EXPECT(is_host ? network_covers(desc->memh[MD_NETWORK], desc->ptr, FRAGMENT) : !desc->memh[MD_NETWORK]);
    OK(moorage_buffer_refusals(block, NULL, 0, &refusals));
    EXPECT(refusals == (is_host ? 0 : 2));

    /* ucp_rkey_packed_md_map, ucp_rkey_packed_mem_type, and the UCP_MEM_IS macros. */
    OK(moorage_buffer_describe(block, MOORAGE_ACCESS_WRITE, &rkey));
    struct packed_rkey packed = rkey_pack(rkey);
    rkey = rkey_unpack(&packed);
    OK(moorage_descriptor_memory_type(rkey, &type));
    ucs_memory_type_t mem_type = moorage_memory_to_ucx(type);
    EXPECT(moorage_descriptor_domain_map(rkey, context.all) == desc->md_map && mem_type == ucx_type_of(kind));
    EXPECT(moorage_memory_is_host(type) == (mem_type == UCS_MEMORY_TYPE_HOST));
    EXPECT(moorage_memory_is_cuda(type) == (mem_type == UCS_MEMORY_TYPE_CUDA));
    EXPECT(moorage_memory_is_rocm_managed(type) == (mem_type == UCS_MEMORY_TYPE_ROCM_MANAGED));
    EXPECT(moorage_memory_is_gpu(type) == (kind == MOORAGE_KIND_DEVICE));
    bool from_cpu = moorage_memory_is_cpu_accessible(type) && !moorage_memory_is_cuda_managed(type);
    if (has_driver()) EXPECT(from_cpu == (UCS_MEMORY_TYPES_CPU_ACCESSIBLE >> mem_type & 1));
    moorage_descriptor_destroy(rkey);
    moorage_buffer_free(block);
    moorage_block_pool_destroy(frag_mp.blocks);
}

enum { HIDE_ERRORS = 1, FAILED = 1 << MDS };

/* ucp_mem_rereg_mds. It returns the new md_map, or FAILED. */
static uint64_t mem_rereg_mds(moorage_region **memh, uint64_t reg_md_map, moorage_span span, int flags) {
    moorage_domains *set = domains_of(reg_md_map);
    for (int md = 0; md < MDS; md++) {
        bool must = reg_md_map & BIT(md) && moorage_domain_supports(context.mds[md], span.memory);
        if (must && !(flags & HIDE_ERRORS)) OK(moorage_domains_require(set, context.mds[md], READ_WRITE));
    }
    moorage_status status =
        *memh ? moorage_region_set_domains(*memh, set) : moorage_region_borrow_span(&span, set, memh);
    moorage_domains_destroy(set);
    return status == MOORAGE_OK ? moorage_region_domain_map(*memh, context.all) : FAILED;
}

static void a_request_changes_its_lanes(void) {
    static char buffer[MESSAGE];
    moorage_span span = {.address = buffer, .size = sizeof buffer}, nothing = {0};
    moorage_region *memh = NULL, *of_nothing = NULL;
    EXPECT(mem_rereg_mds(&memh, BIT(MD_RAIL), span, 0) == BIT(MD_RAIL));
    void *on_rail = moorage_region_handle_or_null(memh, context.mds[MD_RAIL]);
    int made = context.rail.made;
    EXPECT(on_rail && !moorage_region_handle_or_null(memh, context.mds[MD_NETWORK]));

    EXPECT(mem_rereg_mds(&memh, ALL_MDS, span, 0) == ALL_MDS && context.rail.made == made);
    EXPECT(moorage_region_handle_or_null(memh, context.mds[MD_RAIL]) == on_rail);
    EXPECT(network_covers(moorage_region_handle_or_null(memh, context.mds[MD_NETWORK]), buffer, MESSAGE));
    EXPECT(mem_rereg_mds(&memh, 0, span, 0) == 0 && context.rail.live == 0);

    context.rail.refusal = 77;
    EXPECT(mem_rereg_mds(&memh, ALL_MDS, span, 0) == FAILED && !moorage_region_domain_map(memh, context.all));
    EXPECT(mem_rereg_mds(&memh, ALL_MDS, span, HIDE_ERRORS) == (ALL_MDS & ~BIT(MD_RAIL)));
    context.rail.refusal = 0;
    EXPECT(mem_rereg_mds(&of_nothing, ALL_MDS, nothing, 0) == 0);
    OK(moorage_region_release(memh));
    OK(moorage_region_release(of_nothing));
}

/* ucp_mem_type_pack and _unpack: ucp_mem_type_reg_buffers, one copy, and ucp_mem_type_unreg_buffers. */
static void mem_type_copy(char *pointer, void *host, size_t size, bool is_unpack) {
    moorage_span remote, local = {.address = host, .size = size};
    moorage_window *rkey_bundle;
    int live = context.copy.live;
    OK(moorage_device_inspect(context.device, pointer, &remote, NULL));
    remote.address = pointer, remote.size = size;
    OK(moorage_window_loopback(context.mem_type_endpoint, context.mds[MD_COPY], &remote, READ_WRITE, &rkey_bundle));
    OK((is_unpack ? moorage_window_put : moorage_window_get)(rkey_bundle, &local, 0));
    OK(moorage_window_flush(rkey_bundle, LONG_MS));
    moorage_window_destroy(rkey_bundle);
    EXPECT(context.copy.live == live);
}

/* The receiver's side of a rendezvous. It returns false if the network has no key to the bytes. */
static bool rndv_get(const struct packed_rkey *rts, char *to) {
    moorage_descriptor *rkey = rkey_unpack(rts);
    moorage_span local = {.address = to, .size = info_of(rkey).size};
    bool can_get = !local.size || moorage_descriptor_domain_map(rkey, context.all) & BIT(MD_NETWORK);
    if (can_get) {
        moorage_window *window;
        OK(moorage_window_open(context.endpoint, rkey, &window));
        OK(moorage_window_get(window, &local, 0));
        OK(moorage_window_flush(window, LONG_MS));
        moorage_window_destroy(window);
    }
    moorage_descriptor_destroy(rkey);
    return can_get;
}

/* Stages GPU memory through host fragments, each of which the receiver gets. */
static void rndv_pipeline(char *from, size_t size, char *to) {
    static struct frag_mpool frag_mp;
    frag_mp.count = 0;
    frag_mp.blocks = mpool_init(MOORAGE_KIND_PINNED, 0, FRAGMENT, frag_obj_init, &frag_mp);
    for (size_t offset = 0; offset < size; offset += FRAGMENT) {
        size_t length = size - offset < FRAGMENT ? size - offset : FRAGMENT;
        moorage_buffer *block;
        moorage_loan *loan;
        moorage_ticket *ats;
        moorage_descriptor *whole, *part;
        mem_type_copy(from + offset, frag_get(&frag_mp, &block)->ptr, length, false);
        OK(moorage_buffer_lend(&block, MOORAGE_ACCESS_READ, &loan, &ats));
        OK(moorage_loan_descriptor(loan, &whole));
        OK(moorage_descriptor_part(whole, 0, length, &part));
        moorage_loan_free(loan);
        struct packed_rkey rts = rkey_pack(part);
        EXPECT(rndv_get(&rts, to + offset));
        end_loan(whole, ats);
    }
    moorage_block_pool_destroy(frag_mp.blocks);
}

/* A send from a user's pointer. It returns whether the bytes went with no copy. */
static bool rndv_send(const moorage_pool *allocator, char *from, size_t size, char *to) {
    const moorage_domain *network = context.mds[MD_NETWORK];
    moorage_lenders lenders = {sizeof lenders, &allocator, 1, context.rcache, &network, 1};
    moorage_descriptor *rkey;
    moorage_ticket *ats;
    void *memh;
    OK(moorage_address_lend(&lenders, from, size, MOORAGE_ACCESS_READ, &memh, &rkey, &ats));
    struct packed_rkey rts = rkey_pack(rkey);
    bool is_zero_copy = rndv_get(&rts, to);
    EXPECT(is_zero_copy && size ? network_covers(memh, from, size) : !memh);
    if (!is_zero_copy) rndv_pipeline(from, size, to);
    OK(moorage_ticket_complete(ats));
    return is_zero_copy;
}

static uint64_t rcache_misses(void) {
    moorage_cache_stats figures = {.struct_size = sizeof figures};
    OK(moorage_cache_read_stats(context.rcache, &figures));
    return figures.misses;
}

static void a_rendezvous_starts_from_any_pointer(void) {
    static char received[MESSAGE];
    moorage_pool_options options = {.struct_size = sizeof options, .domains = context.all};
    moorage_source *host, *on_gpu;
    moorage_pool *allocator;
    moorage_region *tensor;
    moorage_domains *none = domains_of(0);
    void *allocated;
    char *message = malloc(MESSAGE);
    EXPECT(message);
    for (int at = 0; at < MESSAGE; at++) message[at] = (char)(at % 251);
    OK(moorage_source_create(context.device, MOORAGE_KIND_HOST, &host));
    OK(moorage_source_create(context.device, MOORAGE_KIND_DEVICE, &on_gpu));
    OK(moorage_pool_create(host, &options, &allocator));

    /* From malloc: registered once. */
    EXPECT(rndv_send(allocator, message, MESSAGE, received) && !memcmp(received, message, MESSAGE));
    EXPECT(rndv_send(allocator, message + 9, 500, received) && !memcmp(received, message + 9, 500));
    EXPECT(rndv_send(allocator, NULL, 0, NULL) && rcache_misses() == 1);

    /* From the runtime's own allocator: never registered again. */
    OK(moorage_pool_malloc(allocator, MESSAGE, 0, NULL, 0, &allocated));
    int made = context.rail.made;
    memcpy(allocated, message, MESSAGE);
    EXPECT(rndv_send(allocator, (char *)allocated + 77, 900, received) && !memcmp(received, message + 77, 900));
    EXPECT(context.rail.made == made && rcache_misses() == 1);
    OK(moorage_pool_release(allocator, allocated, NULL));

    /* From the GPU, which the network does not reach. */
    OK(moorage_region_create(on_gpu, MESSAGE + 100, 0, none, &tensor));
    char *pointer = (char *)moorage_region_address(tensor) + 100;
    mem_type_copy(pointer, message, MESSAGE, true);
    EXPECT(!rndv_send(allocator, pointer, MESSAGE, received) && !memcmp(received, message, MESSAGE));

    OK(moorage_cache_invalidate(context.rcache, pointer, MESSAGE));
    OK(moorage_cache_invalidate(context.rcache, message, MESSAGE));
    free(message);
    moorage_region_destroy(tensor);
    moorage_domains_destroy(none);
    moorage_pool_destroy(allocator);
    moorage_source_destroy(host);
    moorage_source_destroy(on_gpu);
}

int main(void) {
    context_init();
    eager_buffers_carry_their_handles();
    for (uint32_t kind = 0; kind <= MOORAGE_KIND_MANAGED; kind++) {
        fragments_have_the_domains_that_take_their_type(kind);
    }
    a_request_changes_its_lanes();
    a_rendezvous_starts_from_any_pointer();
    context_cleanup();
    return 0;
}
