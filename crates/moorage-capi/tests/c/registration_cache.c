/* The registration cache: hits, limits, invalidation, a GPU's memory, and the watcher.
 * Runs on: sim cuda hip7 */

#define _GNU_SOURCE
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "card.h"

enum { PAGES = 8 };

static struct card card;
static moorage_domains *domains;
static moorage_device *device;
static char *pages;
static size_t page;

static moorage_cache *cache_with(moorage_cache_options options) {
    moorage_cache *cache;
    options.struct_size = sizeof options;
    OK(moorage_cache_create(domains, &options, &cache));
    return cache;
}

static moorage_cache_stats figures_of(const moorage_cache *cache) {
    moorage_cache_stats figures = {.struct_size = sizeof figures};
    OK(moorage_cache_read_stats(cache, &figures));
    return figures;
}

static moorage_cached *get(const moorage_cache *cache, const void *address, size_t size) {
    moorage_cached *cached;
    void *handle;
    OK(moorage_cache_get(cache, address, size, NULL, &cached));
    OK(moorage_cached_handle(cached, card.domain, &handle));
    EXPECT(card_covers(handle, address, size));
    return cached;
}

static void touch(const moorage_cache *cache, const void *address, size_t size) {
    moorage_cached_destroy(get(cache, address, size));
}

static void a_range_inside_an_earlier_one_hits(void) {
    moorage_cache *cache;
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    moorage_span asked, whole;
    OK(moorage_cache_create(domains, NULL, &cache));
    touch(cache, pages + 10, 3 * page);
    moorage_cached *cached = get(cache, pages + page + 5, 100);
    moorage_cache_stats figures = figures_of(cache);
    EXPECT(card.live == 1 && figures.misses == 1 && figures.entries == 1 && figures.bytes == 4 * page);
    OK(moorage_cached_span(cached, &asked));
    OK(moorage_region_span(moorage_cached_region(cached), &whole));
    EXPECT(asked.address == pages + page + 5 && asked.size == 100);
    EXPECT(whole.address == pages && whole.size == 4 * page);
    FAILS(moorage_cached_lend(cached, MOORAGE_ACCESS_ATOMIC, &descriptor, &ticket), MOORAGE_INVALID, "exposes");
    OK(moorage_cached_lend(cached, MOORAGE_ACCESS_READ, &descriptor, &ticket));
    EXPECT(describes(descriptor, asked.address, 100));

    /* The holder outlives its invalidation and its cache, and the loan outlives the holder. */
    FAILS(moorage_cache_invalidate(cache, pages, 1), MOORAGE_BUSY, "still works");
    touch(cache, pages + page + 5, 100);
    EXPECT(card.live == 2 && figures_of(cache).misses == 2);
    FAILS(moorage_cache_clear(cache), MOORAGE_BUSY, "still works");
    moorage_cache_destroy(cache);
    EXPECT(card.live == 1 && moorage_region_domain_map(moorage_cached_region(cached), domains) == 1);
    moorage_cached_destroy(cached);
    EXPECT(card.live == 1);
    end_loan(descriptor, ticket);
    OK(moorage_collect(NULL));
    EXPECT(card.live == 0);
}

static void limits_evict_or_refuse(void) {
    moorage_cache *cache = cache_with((moorage_cache_options){.max_entries = 1, .max_bytes = 2 * page});
    moorage_cached *refused = NULL;
    touch(cache, pages, 1);
    moorage_cached *held = get(cache, pages + page, 1);
    EXPECT(card.live == 1 && figures_of(cache).evictions == 1);
    EXPECT(moorage_cache_get(cache, pages, 1, NULL, &refused) == MOORAGE_OUT_OF_MEMORY && !refused);
    touch(cache, pages + 4 * page, 3 * page);
    EXPECT(card.live == 1 && figures_of(cache).uncached == 1);
    moorage_cached_destroy(held);
    moorage_cache_destroy(cache);

    cache = cache_with((moorage_cache_options){.max_entries = 1, .flags = MOORAGE_CACHE_SOFT_LIMITS});
    held = get(cache, pages, 1);
    touch(cache, pages + page, 1);
    EXPECT(card.live == 1 && figures_of(cache).uncached == 1);
    moorage_cached_destroy(held);
    moorage_cache_destroy(cache);

    cache = cache_with((moorage_cache_options){.flags = MOORAGE_CACHE_KEEP_NOTHING});
    touch(cache, pages, 1);
    EXPECT(card.live == 0 && figures_of(cache).uncached == 1);
    moorage_cache_destroy(cache);
}

static void bad_input_is_refused(void) {
    moorage_cache_options options = {.struct_size = sizeof options, .flags = 8};
    moorage_memory_type no_type = {.kind = 9};
    moorage_cache *cache;
    moorage_cached *cached;
    FAILS(moorage_cache_create(domains, &options, &cache), MOORAGE_INVALID, "flags");
    options.flags = 0, options.max_entries = SIZE_MAX;
    FAILS(moorage_cache_create(domains, &options, &cache), MOORAGE_INVALID, "entries");
    OK(moorage_cache_create(domains, NULL, &cache));
    FAILS(moorage_cache_get(cache, NULL, 1, NULL, &cached), MOORAGE_INVALID, "address is null");
    FAILS(moorage_cache_get(cache, pages, SIZE_MAX, NULL, &cached), MOORAGE_INVALID, "no range");
    FAILS(moorage_cache_get(cache, pages, 1, &no_type, &cached), MOORAGE_INVALID, "MOORAGE_KIND");
    OK(moorage_cache_get(cache, NULL, 0, NULL, &cached));
    EXPECT(card.live == 0 && !moorage_region_handle_or_null(moorage_cached_region(cached), card.domain));
    moorage_cached_destroy(cached);

    card.refusal = MOORAGE_DRIVER, card.cause = "the link is down";
    FAILS(moorage_cache_get(cache, pages, 1, NULL, &cached), MOORAGE_DRIVER, "failed: the link is down");
    card.cause = NULL;
    FAILS(moorage_cache_get(cache, pages, 1, NULL, &cached), MOORAGE_DRIVER, "the callback failed");
    card.refusal = 0;

    touch(cache, pages, 1);
    card.deregistration_failure = 55;
    FAILS(moorage_cache_invalidate(cache, pages, page), MOORAGE_DRIVER, "55");
    card.deregistration_failure = 0;
    OK(moorage_cache_invalidate(cache, pages + page, page));
    FAILS(moorage_cache_clear(cache), MOORAGE_DRIVER, "55");
    EXPECT(figures_of(cache).failed_deregistrations == 1);
    moorage_cache_destroy(cache);
}

static void a_gpus_memory_needs_no_type_and_no_invalidation(void) {
    moorage_cache *cache = cache_with((moorage_cache_options){.device = device});
    moorage_domains *none;
    moorage_source *source;
    OK(moorage_domains_create(&none));
    OK(moorage_source_create(device, MOORAGE_KIND_DEVICE, &source));
    for (uint64_t round = 1; round <= 3; round++) {
        moorage_region *tensor;
        moorage_cached *cached;
        moorage_span span;
        OK(moorage_region_create(source, 1 << 20, 0, none, &tensor));
        char *start = moorage_region_address(tensor);
        cached = get(cache, start + 5000, 10);
        OK(moorage_cached_span(cached, &span));
        EXPECT(moorage_memory_is_gpu(span.memory));
        moorage_cached_destroy(cached);
        OK(moorage_cache_get(cache, start, 1 << 20, &span.memory, &cached));
        moorage_cached_destroy(cached);
        EXPECT(figures_of(cache).misses == round);
        moorage_region_destroy(tensor);
    }
    moorage_cache_destroy(cache);
    moorage_source_destroy(source);
    moorage_domains_destroy(none);
}

/* The driver calls the pages pinned once its domain has registered them. */
static void memory_that_a_domain_pinned_still_hits(void) {
    moorage_cache_options options = {.struct_size = sizeof options, .device = device};
    moorage_domain *pinning;
    moorage_cache *cache;
    moorage_cached *cached;
    OK(moorage_domain_open(moorage_device_name(device)[0] == 'c' ? "cuda" : "hip", device, &pinning));
    moorage_domains *set = set_of(pinning, MOORAGE_ACCESS_LOCAL);
    OK(moorage_cache_create(set, &options, &cache));
    for (int round = 0; round < 3; round++) {
        OK(moorage_cache_get(cache, pages, page, NULL, &cached));
        moorage_cached_destroy(cached);
    }
    EXPECT(figures_of(cache).misses == 1);
    moorage_cache_destroy(cache);
    moorage_domains_destroy(set);
    moorage_domain_destroy(pinning);
}

static void the_watcher_sees_new_pages_at_an_old_address(void) {
    moorage_cache *cache = cache_with((moorage_cache_options){.flags = MOORAGE_CACHE_WATCH});
    touch(cache, pages, page);
    touch(cache, pages, page);
    EXPECT(figures_of(cache).misses == 1 && figures_of(cache).unwatched == 0);
    EXPECT(mmap(pages, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == pages);
    touch(cache, pages, page);
    EXPECT(figures_of(cache).misses == 2 && card.live == 1);
    moorage_cache_destroy(cache);
}

static void *look_up_and_invalidate(void *cache) {
    for (size_t round = 0; round < 200; round++) {
        touch(cache, pages + round % PAGES * page, 1);
        if (round % 7) continue;
        moorage_status status = moorage_cache_invalidate(cache, pages + round % 5 * page, page);
        EXPECT(status == MOORAGE_OK || status == MOORAGE_BUSY);
    }
    return NULL;
}

static void threads_share_a_cache(void) {
    moorage_cache *cache = cache_with((moorage_cache_options){.max_entries = 6});
    pthread_t threads[2];
    for (int at = 0; at < 2; at++) EXPECT(!pthread_create(&threads[at], NULL, look_up_and_invalidate, cache));
    for (int at = 0; at < 2; at++) EXPECT(!pthread_join(threads[at], NULL));
    EXPECT((size_t)card.live == figures_of(cache).entries && card.live <= 6);
    moorage_cache_destroy(cache);
}

int main(void) {
    page = (size_t)sysconf(_SC_PAGESIZE);
    pages = mmap(NULL, PAGES * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(pages != MAP_FAILED);
    OK(moorage_device_open(NULL, &device));
    card_open(&card, "card", 0);
    domains = set_of(card.domain, READ_WRITE);

    a_range_inside_an_earlier_one_hits();
    limits_evict_or_refuse();
    bad_input_is_refused();
    a_gpus_memory_needs_no_type_and_no_invalidation();
    threads_share_a_cache();
    /* The simulator pins nothing, and runs under valgrind, which has no userfaultfd. */
    if (getenv("MOORAGE_DOUBLE")) {
        memory_that_a_domain_pinned_still_hits();
        the_watcher_sees_new_pages_at_an_old_address();
    }
    moorage_domains_destroy(domains);
    card_close(&card);
    moorage_device_destroy(device);
    return 0;
}
