/* A pool of pages on a domain of callbacks, which finds its registrations by address.
 * Runs on: sim */

#include "expect.h"

enum { MIB = 1 << 20, MOST = 32, BUFFERS = 6 };

struct entry {
    char *start;
    size_t size;
};

static struct entry entries[MOST];

static int card_register(void *context, void *address, size_t size, uint32_t access, void **handle,
                         uint8_t *key, size_t *key_size) {
    (void)context, (void)access, (void)key, (void)key_size;
    struct entry *unused = NULL;
    char *start = address;
    for (struct entry *it = entries; it < entries + MOST; it++) {
        if (it->size == 0) unused = it;
        else EXPECT(it->start + it->size <= start || start + size <= it->start);
    }
    if (!unused) return MOORAGE_OUT_OF_MEMORY;
    *unused = (struct entry){start, size};
    *handle = unused;
    return 0;
}

static int card_deregister(void *context, void *handle) {
    (void)context;
    struct entry *entry = handle;
    EXPECT(entry->size != 0);
    entry->size = 0;
    return 0;
}

static size_t registered(void) {
    size_t total = 0;
    for (int i = 0; i < MOST; i++) total += entries[i].size;
    return total;
}

static moorage_domain *domain;

/* The buffer's handle, which must cover it. */
static void *handle_of(const moorage_buffer *buffer) {
    void *handle;
    OK(moorage_buffer_handle(buffer, domain, &handle));
    const struct entry *entry = handle;
    char *start = moorage_buffer_address(buffer);
    EXPECT(entry->start <= start && start + moorage_buffer_size(buffer) <= entry->start + entry->size);
    return handle;
}

static void grow_and_trim(moorage_pool *pool) {
    const size_t sizes[BUFFERS] = {100, 3 * MIB + 5, 40 * MIB, 700000, 9 * MIB, 70 * MIB};
    moorage_buffer *buffers[BUFFERS];
    void *handles[BUFFERS];
    size_t released;
    for (int i = 0; i < BUFFERS; i++) {
        OK(moorage_pool_alloc(pool, sizes[i], 0, NULL, 0, &buffers[i]));
        handles[i] = handle_of(buffers[i]);
        *(char *)moorage_buffer_address(buffers[i]) = (char)i;
    }
    size_t before = registered();
    moorage_buffer_free(buffers[BUFFERS - 1]);
    OK(moorage_pool_trim(pool, &released));
    EXPECT(released >= sizes[BUFFERS - 1] && before - registered() == released);
    for (int i = 0; i < BUFFERS - 1; i++) {
        EXPECT(handle_of(buffers[i]) == handles[i] && *(char *)moorage_buffer_address(buffers[i]) == i);
        moorage_buffer_free(buffers[i]);
    }
    OK(moorage_pool_trim(pool, &released));
    EXPECT(registered() == 0);
}

int main(void) {
    moorage_domain_callbacks callbacks = {.struct_size = sizeof callbacks, .name = "card",
        .register_memory = card_register, .deregister_memory = card_deregister};
    moorage_device *host;
    moorage_source *source;
    moorage_domains *domains;
    moorage_pool *pool;
    OK(moorage_device_open("host", &host));
    OK(moorage_source_create(host, MOORAGE_KIND_HOST, &source));
    OK(moorage_domain_create(&callbacks, &domain));
    OK(moorage_domains_create(&domains));
    OK(moorage_domains_require(domains, domain, MOORAGE_ACCESS_LOCAL));
    moorage_pool_options options = {
        .struct_size = sizeof options, .growth = MOORAGE_GROWTH_PAGES, .domains = domains};
    OK(moorage_pool_create(source, &options, &pool));
    grow_and_trim(pool);
    grow_and_trim(pool);
    moorage_pool_destroy(pool);
    moorage_domains_destroy(domains);
    moorage_domain_destroy(domain);
    moorage_source_destroy(source);
    moorage_device_destroy(host);
    return 0;
}
