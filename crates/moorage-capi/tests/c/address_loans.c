/* Loans by bare address: inside a pool's allocations, and of pointers of unknown origin.
 * Runs on: sim cuda hip7 */

#define _GNU_SOURCE
#include <pthread.h>

#include "card.h"

enum { SIZE = 8192 };

static struct card card, absent;
static moorage_device *device;

static char *allocate(const moorage_pool *pool) {
    void *address;
    OK(moorage_pool_malloc(pool, SIZE, 0, NULL, 0, &address));
    return address;
}

static size_t pending_in(const moorage_pool *pool) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_pool_stats(pool, &stats));
    return stats.pending;
}

static bool is_reused(const moorage_pool *pool, const char *old, const moorage_stream *stream) {
    void *next;
    OK(moorage_pool_malloc(pool, SIZE, 0, stream, 0, &next));
    OK(moorage_pool_release(pool, next, NULL));
    return next == old;
}

/* `stream` may be null. */
static void a_release_leaves_the_bytes_to_their_loans(uint32_t kind, const moorage_stream *stream) {
    moorage_pool *pool = pool_on(device, kind, card.domain, READ_WRITE);
    moorage_descriptor *inner, *whole;
    moorage_ticket *inner_ticket, *whole_ticket;
    void *handle;
    char *start = allocate(pool);
    int made = card.made;
    OK(moorage_pool_lend(pool, start + 5000, 100, MOORAGE_ACCESS_WRITE, &inner, &inner_ticket));
    OK(moorage_pool_lend(pool, start, SIZE, MOORAGE_ACCESS_READ, &whole, &whole_ticket));
    OK(moorage_pool_handle(pool, start + SIZE - 1, card.domain, &handle));
    EXPECT(describes(inner, start + 5000, 100) && info_of(inner).access == MOORAGE_ACCESS_WRITE);
    EXPECT(info_of(inner).kind == kind && card_covers(handle, start, SIZE) && card.made == made);

    OK(moorage_pool_release(pool, start, stream));
    EXPECT(!is_reused(pool, start, stream));
    end_loan(whole, whole_ticket);
    OK(moorage_pool_trim(pool, NULL));
    EXPECT(pending_in(pool) >= SIZE && !is_reused(pool, start, stream) && card_covers(handle, start, SIZE));
    end_loan(inner, inner_ticket);
    if (stream) OK(moorage_stream_synchronize(stream));
    OK(moorage_pool_trim(pool, NULL));
    EXPECT(pending_in(pool) == 0 && card.live == 0);
    moorage_pool_destroy(pool);
}

/* A small allocation in a long extent, for which moorage_buffer_handle would register a short one. */
static void pages_are_not_registered_again(void) {
    struct card overlapping = {0};
    moorage_domain_callbacks callbacks = card_callbacks(&overlapping, "card");
    callbacks.allows_overlap = true;
    OK(moorage_domain_create(&callbacks, &overlapping.domain));
    moorage_domains *set = set_of(overlapping.domain, READ_WRITE);
    moorage_pool_options options = {.struct_size = sizeof options, .growth = MOORAGE_GROWTH_PAGES, .domains = set};
    moorage_source *source;
    moorage_pool *pool;
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    void *start, *handle, *same;
    OK(moorage_source_create(device, MOORAGE_KIND_HOST, &source));
    OK(moorage_pool_create(source, &options, &pool));
    OK(moorage_pool_malloc(pool, 64 << 20, 0, NULL, 0, &start));
    OK(moorage_pool_release(pool, start, NULL));
    OK(moorage_pool_malloc(pool, 3 << 20, 0, NULL, 0, &start));

    const moorage_pool *pools[] = {pool};
    const moorage_domain *domains[] = {overlapping.domain};
    moorage_lenders lenders = {sizeof lenders, pools, 1, NULL, domains, 1};
    int made = overlapping.made;
    OK(moorage_address_lend(&lenders, (char *)start + 9, 9, READ_WRITE, &handle, &descriptor, &ticket));
    OK(moorage_pool_handle(pool, start, overlapping.domain, &same));
    EXPECT(overlapping.made == made && same == handle);
    OK(moorage_pool_release(pool, start, NULL));
    OK(moorage_pool_trim(pool, NULL));
    EXPECT(overlapping.live > 0 && card_covers(handle, start, 3 << 20));
    end_loan(descriptor, ticket);
    OK(moorage_pool_trim(pool, NULL));
    EXPECT(overlapping.live == 0);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_domains_destroy(set);
    card_close(&overlapping);
}

static void a_loan_outlives_its_pool(void) {
    moorage_pool *pool = pool_on(device, MOORAGE_KIND_HOST, card.domain, READ_WRITE);
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    char *start = allocate(pool);
    OK(moorage_pool_lend(pool, start + 1, 1, MOORAGE_ACCESS_WRITE, &descriptor, &ticket));
    moorage_pool_destroy(pool);
    start[1] = 7;
    EXPECT(card.live == 1);
    end_loan(descriptor, ticket);
    OK(moorage_collect(NULL));
    EXPECT(card.live == 0);
}

static void a_loan_waits_for_the_zeroing(const moorage_stream *stream) {
    moorage_pool *pool = pool_on(device, MOORAGE_KIND_PINNED, card.domain, READ_WRITE);
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    void *zeroed;
    char *dirty = memset(allocate(pool), 7, SIZE);
    OK(moorage_pool_release(pool, dirty, NULL));
    OK(moorage_pool_malloc(pool, SIZE, 0, stream, MOORAGE_ALLOC_ZEROED, &zeroed));
    OK(moorage_pool_lend(pool, zeroed, SIZE, MOORAGE_ACCESS_READ, &descriptor, &ticket));
    EXPECT(zeroed == dirty && dirty[SIZE - 1] == 0);
    end_loan(descriptor, ticket);
    moorage_pool_destroy(pool);
}

static void a_refused_loan_holds_nothing(void) {
    moorage_pool *pool = pool_on(device, MOORAGE_KIND_HOST, card.domain, MOORAGE_ACCESS_READ);
    moorage_descriptor *descriptor = NULL;
    moorage_ticket *ticket = NULL;
    void *handle;
    char *start = allocate(pool);
    FAILS(moorage_pool_lend(pool, start + 1, SIZE, 0, &descriptor, &ticket), MOORAGE_INVALID, "8192");
    FAILS(moorage_pool_lend(pool, start, 1, READ_WRITE, &descriptor, &ticket), MOORAGE_INVALID, "exposes");
    FAILS(moorage_pool_lend(pool, start, 1, 0, &descriptor, NULL), MOORAGE_INVALID, "ticket");
    FAILS(moorage_pool_lend(pool, &handle, 1, 0, &descriptor, &ticket), MOORAGE_INVALID, "pool_malloc");
    FAILS(moorage_pool_handle(pool, &handle, card.domain, &handle), MOORAGE_INVALID, "pool_malloc");
    FAILS(moorage_pool_handle(pool, start, absent.domain, &handle), MOORAGE_INVALID, "not registered");
    OK(moorage_pool_release(pool, start, NULL));
    FAILS(moorage_pool_lend(pool, start, 1, 0, &descriptor, &ticket), MOORAGE_INVALID, "pool_malloc");
    EXPECT(!descriptor && !ticket && is_reused(pool, start, NULL));

    OK(moorage_pool_lend(pool, NULL, 0, MOORAGE_ACCESS_READ, &descriptor, &ticket));
    EXPECT(describes(descriptor, NULL, 0));
    end_loan(descriptor, ticket);
    moorage_pool_destroy(pool);
}

/* Lends 100 bytes, and returns their kind. */
static uint32_t kind_lent(const moorage_lenders *lenders, const char *address) {
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    void *handles[2] = {&descriptor, &descriptor};
    OK(moorage_address_lend(lenders, address, 100, MOORAGE_ACCESS_READ, handles, &descriptor, &ticket));
    EXPECT(!handles[0] && card_covers(handles[1], address, 100) && describes(descriptor, address, 100));
    uint32_t kind = info_of(descriptor).kind;
    end_loan(descriptor, ticket);
    return kind;
}

static void *lend_and_release(void *argument) {
    const moorage_lenders *lenders = argument;
    for (int round = 0; round < 100; round++) {
        char *start = allocate(lenders->pools[0]);
        EXPECT(kind_lent(lenders, start + round) == MOORAGE_KIND_PINNED);
        OK(moorage_pool_release(lenders->pools[0], start, NULL));
    }
    return NULL;
}

static void any_pointer_is_lent_by_whoever_has_it(void) {
    static char foreign[200];
    moorage_domains *set = set_of(card.domain, READ_WRITE);
    moorage_cache_options options = {.struct_size = sizeof options, .device = device};
    moorage_cache *cache;
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    void *handles[2];
    OK(moorage_cache_create(set, &options, &cache));
    moorage_pool *pinned = pool_on(device, MOORAGE_KIND_PINNED, card.domain, READ_WRITE);
    moorage_pool *on_gpu = pool_on(device, MOORAGE_KIND_DEVICE, card.domain, READ_WRITE);
    const moorage_pool *pools[] = {pinned, on_gpu};
    const moorage_domain *domains[] = {absent.domain, card.domain};
    moorage_lenders lenders = {sizeof lenders, pools, 2, cache, domains, 2};

    char *from_pinned = allocate(pinned), *from_gpu = allocate(on_gpu);
    int made = card.made;
    EXPECT(kind_lent(&lenders, from_pinned + 300) == MOORAGE_KIND_PINNED);
    EXPECT(kind_lent(&lenders, from_gpu + SIZE - 100) == MOORAGE_KIND_DEVICE && card.made == made);
    EXPECT(kind_lent(&lenders, foreign) == MOORAGE_KIND_HOST && card.made == made + 1);
    EXPECT(kind_lent(&lenders, foreign) == MOORAGE_KIND_HOST && card.made == made + 1);
    lenders.pool_count = 1;
    EXPECT(kind_lent(&lenders, from_gpu) == MOORAGE_KIND_DEVICE && card.made == made + 2);

    pthread_t other;
    EXPECT(!pthread_create(&other, NULL, lend_and_release, &lenders));
    lend_and_release(&lenders);
    EXPECT(!pthread_join(other, NULL));

    /* The handle lasts as long as the loan, though the cache has let go. */
    OK(moorage_address_lend(&lenders, foreign, 100, 0, handles, &descriptor, &ticket));
    FAILS(moorage_cache_clear(cache), MOORAGE_BUSY, "loan");
    EXPECT(card_covers(handles[1], foreign, 100));
    end_loan(descriptor, ticket);
    OK(moorage_cache_clear(cache));

    FAILS(moorage_address_lend(NULL, foreign, 1, 0, handles, &descriptor, &ticket), MOORAGE_INVALID, "lenders");
    FAILS(moorage_address_lend(&lenders, foreign, 1, 0, NULL, &descriptor, &ticket), MOORAGE_INVALID, "handles");
    for (int round = 0; round < 2; round++, lenders.cache = NULL) {
        handles[1] = foreign;
        OK(moorage_address_lend(&lenders, NULL, 0, MOORAGE_ACCESS_READ, handles, &descriptor, &ticket));
        EXPECT(!handles[1] && describes(descriptor, NULL, 0));
        end_loan(descriptor, ticket);
    }
    FAILS(moorage_address_lend(&lenders, foreign, 1, 0, handles, &descriptor, &ticket), MOORAGE_INVALID, "pool_malloc");
    pools[0] = NULL;
    FAILS(moorage_address_lend(&lenders, foreign, 1, 0, handles, &descriptor, &ticket), MOORAGE_INVALID, "pools");

    moorage_cache_destroy(cache);
    moorage_pool_destroy(pinned);
    moorage_pool_destroy(on_gpu);
    moorage_domains_destroy(set);
}

static void a_pools_buffer_is_not_left_to_the_cache(uint64_t growth) {
    static char foreign[100];
    moorage_domains *set = set_of(card.domain, READ_WRITE);
    moorage_pool_options options = {.struct_size = sizeof options, .growth = growth, .domains = set};
    moorage_source *source;
    moorage_pool *pool;
    moorage_cache *cache;
    moorage_buffer *buffer;
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    OK(moorage_source_create(device, MOORAGE_KIND_HOST, &source));
    OK(moorage_pool_create(source, &options, &pool));
    OK(moorage_cache_create(set, NULL, &cache));
    const moorage_pool *pools[] = {pool};
    moorage_lenders lenders = {sizeof lenders, pools, 1, cache, NULL, 0};
    /* Each round has other keys than the one before. */
    for (size_t size = SIZE; size <= 32 << 20; size *= 64) {
        OK(moorage_pool_alloc(pool, size, 0, NULL, 0, &buffer));
        char *last = (char *)moorage_buffer_address(buffer) + size - 1;
        FAILS(moorage_address_lend(&lenders, last, 1, 0, NULL, &descriptor, &ticket), MOORAGE_INVALID,
              "moorage_buffer_lend");
        OK(moorage_address_lend(&lenders, foreign, 100, 0, NULL, &descriptor, &ticket));
        end_loan(descriptor, ticket);
        moorage_buffer_free(buffer);
        OK(moorage_pool_trim(pool, NULL));
        /* The addresses may now be anyone's, and the card does not touch them. */
        OK(moorage_address_lend(&lenders, last, 1, 0, NULL, &descriptor, &ticket));
        end_loan(descriptor, ticket);
        OK(moorage_cache_clear(cache));
    }
    moorage_cache_destroy(cache);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_domains_destroy(set);
}

int main(void) {
    moorage_stream *stream;
    OK(moorage_device_open(NULL, &device));
    OK(moorage_stream_create(device, &stream));
    card_open(&card, "card", 0);
    card_open(&absent, "absent", 0);
    a_release_leaves_the_bytes_to_their_loans(MOORAGE_KIND_HOST, NULL);
    a_release_leaves_the_bytes_to_their_loans(MOORAGE_KIND_DEVICE, NULL);
    a_release_leaves_the_bytes_to_their_loans(MOORAGE_KIND_DEVICE, stream);
    pages_are_not_registered_again();
    a_loan_outlives_its_pool();
    a_loan_waits_for_the_zeroing(stream);
    a_refused_loan_holds_nothing();
    any_pointer_is_lent_by_whoever_has_it();
    a_pools_buffer_is_not_left_to_the_cache(MOORAGE_GROWTH_SEGMENTS);
    a_pools_buffer_is_not_left_to_the_cache(MOORAGE_GROWTH_PAGES);
    card_close(&card);
    card_close(&absent);
    moorage_stream_destroy(stream);
    moorage_device_destroy(device);
    return 0;
}
