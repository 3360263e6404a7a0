/* The host's settings, and a source of one's own.
 * Runs on: sim */

#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "expect.h"

#define MIB ((size_t)1 << 20)

static moorage_device *host;

static moorage_status host_source(moorage_source_options options, moorage_source **source) {
    options.struct_size = sizeof options;
    return moorage_source_create_with(host, MOORAGE_KIND_HOST, &options, source);
}

/* Whether the kernel's entry in `file` for a new chunk has `words` in it. It ends the source. */
static bool kernel_says(moorage_source *source, const char *file, const char *words) {
    moorage_chunk *chunk;
    char line[512];
    bool is_ours = false, found = false;
    OK(moorage_chunk_create(source, 2 * MIB, 2 * MIB, &chunk));
    moorage_source_destroy(source);
    FILE *entries = fopen(file, "r");
    EXPECT(entries && moorage_chunk_size(chunk) == 2 * MIB);
    while (fgets(line, sizeof line, entries)) {
        char *end;
        uintptr_t start = strtoul(line, &end, 16);
        if (end - line > 4) is_ours = start == (uintptr_t)moorage_chunk_address(chunk);
        found |= is_ours && strstr(line, words);
    }
    fclose(entries);
    moorage_chunk_destroy(chunk);
    return found;
}

static bool starts_resident(uint64_t flags) {
    moorage_source *source;
    moorage_chunk *chunk;
    unsigned char resident = 0;
    OK(host_source((moorage_source_options){.flags = flags}, &source));
    OK(moorage_chunk_create(source, 1, 0, &chunk));
    EXPECT(!mincore(moorage_chunk_address(chunk), 1, &resident));
    moorage_chunk_destroy(chunk);
    moorage_source_destroy(source);
    return resident & 1;
}

static void host_settings(void) {
    moorage_host_limits limits = {.struct_size = sizeof limits};
    moorage_source *source;
    moorage_status status;
    uint32_t node = 1 << 20;
    size_t nodes;
    OK(moorage_host_read_limits(&limits));
    EXPECT(limits.page_size == (size_t)sysconf(_SC_PAGESIZE) && limits.physical_memory > 0);
    EXPECT(starts_resident(MOORAGE_SOURCE_PREFAULT));

    /* A machine may lack either, and then says so. */
    status = host_source((moorage_source_options){.huge_pages = MOORAGE_HUGE_PAGES_TRANSPARENT}, &source);
    EXPECT(status == (limits.transparent_page_sizes ? MOORAGE_OK : MOORAGE_UNAVAILABLE));
    EXPECT(status || kernel_says(source, "/proc/self/smaps", " hg"));
    FAILS(host_source((moorage_source_options){.numa_node = &node}, &source), MOORAGE_INVALID, "NUMA");
    FAILS(moorage_host_numa_nodes(NULL, 1, &nodes), MOORAGE_INVALID, "null");
    OK(moorage_host_numa_nodes(&node, 1, &nodes));
    if (nodes > 0) {
        status = host_source((moorage_source_options){.numa_node = &node}, &source);
        EXPECT(status ? status == MOORAGE_UNAVAILABLE : kernel_says(source, "/proc/self/numa_maps", "bind"));
    }

    moorage_source_options odd = {.huge_pages = MOORAGE_HUGE_PAGES_RESERVED, .huge_page_size = 3};
    EXPECT(host_source(odd, &source) && strstr(moorage_last_error(), "reserved huge pages of 3"));
    FAILS(host_source((moorage_source_options){.huge_pages = 3}, &source), MOORAGE_INVALID, "3 is no");
    FAILS(host_source((moorage_source_options){.flags = 2}, &source), MOORAGE_INVALID, "2 is no");
    odd.variant = MOORAGE_VARIANT_UNCACHED;
    FAILS(host_source(odd, &source), MOORAGE_INVALID, "variant");

    moorage_device *sim;
    moorage_source_options options = {.struct_size = sizeof options, .numa_node = &node};
    OK(moorage_device_open("sim", &sim));
    FAILS(moorage_source_create_with(sim, MOORAGE_KIND_PINNED, &options, &source),
          MOORAGE_UNSUPPORTED, "NUMA");
    moorage_device_destroy(sim);
}

struct supplier {
    size_t held, committed, ranges, misalignment;
    int answer, releases;
};

static int allocate(void *context, size_t size, size_t alignment, void **address, void **token) {
    struct supplier *supplier = context;
    if (supplier->answer) return supplier->answer;
    EXPECT(size % 4096 == 0 && !posix_memalign(token, alignment, size + supplier->misalignment));
    *address = (char *)*token + supplier->misalignment;
    supplier->held += size;
    return 0;
}

static int deallocate(void *context, void *address, size_t size, void *token) {
    struct supplier *supplier = context;
    EXPECT((char *)address == (char *)token + supplier->misalignment);
    supplier->held -= size;
    free(token);
    return 0;
}

static void release(void *context) { ((struct supplier *)context)->releases++; }

static int reserve(void *context, size_t size, size_t page, void **address) {
    EXPECT(page == (size_t)sysconf(_SC_PAGESIZE));
    *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ((struct supplier *)context)->ranges++;
    return *address == MAP_FAILED;
}

static int commit(void *context, void *address, size_t size) {
    ((struct supplier *)context)->committed += size;
    return mprotect(address, size, PROT_READ | PROT_WRITE);
}

static int decommit(void *context, void *address, size_t size) {
    ((struct supplier *)context)->committed -= size;
    return mprotect(address, size, PROT_NONE);
}

static void unreserve(void *context, void *address, size_t size) {
    ((struct supplier *)context)->ranges--;
    EXPECT(!munmap(address, size));
}

static void own_source(bool by_pages) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    struct supplier supplier = {0};
    moorage_source_callbacks callbacks = {.struct_size = sizeof callbacks, .context = &supplier,
        .granularity = 4096, .capacity = 64 * MIB, .allocate = allocate, .deallocate = deallocate,
        .release = release, .reserve = reserve, .commit = commit, .decommit = decommit,
        .unreserve = unreserve};
    moorage_pool_options options = {.struct_size = sizeof options, .step = page};
    moorage_source *source;
    moorage_chunk *none;
    moorage_pool *pool;
    moorage_buffer *buffer;
    FAILS(moorage_source_from_callbacks(host, MOORAGE_KIND_HOST, &callbacks, &source),
          MOORAGE_INVALID, "page_size");
    if (by_pages) {
        callbacks.page_size = page;
    } else {
        callbacks.reserve = NULL, callbacks.commit = callbacks.decommit = NULL, callbacks.unreserve = NULL;
    }
    OK(moorage_source_from_callbacks(host, MOORAGE_KIND_HOST, &callbacks, &source));

    moorage_source_info info = {.struct_size = sizeof info};
    OK(moorage_source_describe(source, &info));
    EXPECT(info.granularity == 4096 && info.capacity == 64 * MIB && info.page_size == callbacks.page_size);

    supplier.answer = MOORAGE_OUT_OF_MEMORY;
    FAILS(moorage_chunk_create(source, 1, 64, &none), MOORAGE_OUT_OF_MEMORY, "allocate");
    supplier = (struct supplier){.misalignment = 8};
    FAILS(moorage_chunk_create(source, 1, 64, &none), MOORAGE_INVALID, "multiple of 64");
    supplier.misalignment = 0;

    OK(moorage_pool_create(source, &options, &pool));
    moorage_source_destroy(source);
    OK(moorage_pool_alloc(pool, 3 * page, 0, NULL, MOORAGE_ALLOC_ZEROED, &buffer));
    EXPECT((by_pages ? supplier.committed : supplier.held) == moorage_pool_reserved(pool));
    moorage_buffer_free(buffer);
    OK(moorage_pool_trim(pool, NULL));
    EXPECT(supplier.held == 0 && supplier.committed == 0 && supplier.releases == 0);
    moorage_pool_destroy(pool);
    EXPECT(supplier.ranges == 0 && supplier.releases == 1);
}

int main(void) {
    OK(moorage_device_open("host", &host));
    host_settings();
    own_source(false);
    own_source(true);
    moorage_device_destroy(host);
    return 0;
}
