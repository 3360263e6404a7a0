/* Sets of domains: who may refuse, with what rights and under what names. Empty regions, and a pool's
 * keys as they come and go.
 * Runs on: sim */

#include "card.h"

enum { MIB = 1 << 20 };

static struct card first, second;
static moorage_device *host;
static moorage_source *source;
static char bytes[4096];

enum step { PREFER, PREFER_READ, REQUIRE_LOCAL, REQUIRE_WRITE, STEPS };

static void take_step(moorage_domains *set, enum step step) {
    if (step == PREFER) OK(moorage_domains_prefer(set, first.domain));
    if (step == PREFER_READ) OK(moorage_domains_prefer_with(set, first.domain, MOORAGE_ACCESS_READ));
    if (step == REQUIRE_LOCAL) OK(moorage_domains_require(set, first.domain, MOORAGE_ACCESS_LOCAL));
    if (step == REQUIRE_WRITE) OK(moorage_domains_require(set, first.domain, MOORAGE_ACCESS_WRITE));
}

static void the_last_call_holds(enum step before, enum step last) {
    const uint32_t rights[STEPS] = {0, MOORAGE_ACCESS_READ, 0, MOORAGE_ACCESS_WRITE};
    moorage_domains *set;
    moorage_region *region = NULL;
    OK(moorage_domains_create(&set));
    take_step(set, before);
    take_step(set, last);
    FAILS(moorage_domains_require(set, first.domain, 8), MOORAGE_INVALID, "rights");
    FAILS(moorage_domains_prefer_with(set, first.domain, 8), MOORAGE_INVALID, "rights");

    OK(moorage_region_borrow(source, bytes, sizeof bytes, set, &region));
    const struct card_key *key = moorage_region_handle_or_null(region, first.domain);
    EXPECT(first.live == 1 && key->access == rights[last]);
    moorage_region_destroy(region);

    first.refusal = 77, region = NULL;
    moorage_status status = moorage_region_borrow(source, bytes, sizeof bytes, set, &region);
    EXPECT(status == (last >= REQUIRE_LOCAL ? MOORAGE_DRIVER : MOORAGE_OK));
    first.refusal = 0;
    moorage_region_destroy(region);
    moorage_domains_destroy(set);
}

/* Both cards are preferred for reading, and the second is renamed. */
static moorage_domains *both_cards(void) {
    moorage_domains *set;
    moorage_region *region;
    OK(moorage_domains_create(&set));
    OK(moorage_domains_prefer_with(set, first.domain, MOORAGE_ACCESS_READ));
    FAILS(moorage_domains_rename(set, second.domain, "card1"), MOORAGE_INVALID, "not in the set");
    OK(moorage_domains_prefer_with(set, second.domain, MOORAGE_ACCESS_READ));
    FAILS(moorage_region_create(source, 1, 0, set, &region), MOORAGE_INVALID, "rename one");
    FAILS(moorage_domains_rename(set, second.domain, ""), MOORAGE_INVALID, "1 to 255");
    OK(moorage_domains_rename(set, second.domain, "card1"));
    return set;
}

static void names_are_strings_that_find_their_keys(const moorage_domains *set) {
    moorage_region *region;
    moorage_descriptor *ours, *theirs, *renamed;
    moorage_ticket *ticket;
    char wire[256];
    const char *name;
    const void *key;
    size_t size;
    OK(moorage_region_borrow(source, bytes, sizeof bytes, set, &region));
    OK(moorage_region_lend(region, MOORAGE_ACCESS_READ, &ours, &ticket));
    OK(moorage_descriptor_write(ours, wire, sizeof wire, &size));
    OK(moorage_descriptor_parse(wire, size, &theirs));
    for (size_t index = 0; index < 4; index++) {
        const moorage_descriptor *descriptor = index < 2 ? ours : theirs;
        OK(moorage_descriptor_domain(descriptor, index % 2, &name, NULL));
        EXPECT(strcmp(name, index % 2 ? "card1" : "card") == 0);
        OK(moorage_descriptor_key(descriptor, name, &key, &size));
        EXPECT(size == sizeof(struct card_key));
    }
    EXPECT(moorage_descriptor_domain_map(theirs, set) == 3);

    FAILS(moorage_descriptor_rename(theirs, "card2", "card", &renamed), MOORAGE_INVALID, "no key");
    FAILS(moorage_descriptor_rename(theirs, "card1", "", &renamed), MOORAGE_INVALID, "1 to 255");
    OK(moorage_descriptor_rename(theirs, "card1", "card", &renamed));
    EXPECT(moorage_descriptor_domain_map(renamed, set) == 1 && describes(renamed, bytes, sizeof bytes));
    moorage_descriptor_destroy(renamed);
    moorage_descriptor_destroy(theirs);
    end_loan(ours, ticket);
    OK(moorage_region_release(region));
}

static void a_region_says_who_refused(const moorage_domains *set) {
    moorage_region *region;
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    moorage_refusal refusals[2] = {0};
    size_t count;
    first.refusal = MOORAGE_OUT_OF_MEMORY;
    OK(moorage_region_borrow(source, bytes, sizeof bytes, set, &region));
    EXPECT(!moorage_region_handle_or_null(region, first.domain));
    EXPECT(card_covers(moorage_region_handle_or_null(region, second.domain), bytes, sizeof bytes));
    EXPECT(moorage_region_domain_map(region, set) == 2);
    OK(moorage_region_refusals(region, refusals, 2, &count));
    EXPECT(count == 1 && refusals[0].status == MOORAGE_OUT_OF_MEMORY);
    EXPECT(strcmp(refusals[0].domain, "card") == 0 && strstr(refusals[0].cause, "register_memory"));
    OK(moorage_region_lend(region, MOORAGE_ACCESS_READ, &descriptor, &ticket));
    EXPECT(moorage_descriptor_domain_map(descriptor, set) == 2);
    FAILS(moorage_region_release(region), MOORAGE_BUSY, "loan");
    EXPECT(second.live == 1);
    end_loan(descriptor, ticket);
    OK(moorage_collect(NULL));
    EXPECT(second.live == 0);

    second.refusal = 77;
    OK(moorage_region_borrow(source, bytes, sizeof bytes, set, &region));
    refusals[1].status = MOORAGE_OK;
    OK(moorage_region_refusals(region, refusals, 1, &count));
    EXPECT(count == 2 && refusals[1].status == MOORAGE_OK);
    FAILS(moorage_region_refusals(region, NULL, 1, &count), MOORAGE_INVALID, "null");
    FAILS(moorage_region_lend(region, MOORAGE_ACCESS_READ, &descriptor, &ticket), MOORAGE_INVALID, "exposes");
    EXPECT(strstr(moorage_last_error(), "; domain card1 refused") && strstr(moorage_last_error(), "77"));
    moorage_region_destroy(region);
    first.refusal = second.refusal = 0;

    OK(moorage_region_borrow(source, bytes, sizeof bytes, set, &region));
    first.deregistration_failure = 55;
    FAILS(moorage_region_release(region), MOORAGE_DRIVER, "55");
    EXPECT(strstr(moorage_last_error(), " bytes at 0x") && strstr(moorage_last_error(), "in domain card "));
    first.deregistration_failure = 0;
    EXPECT(!moorage_region_handle_or_null(NULL, first.domain) && !moorage_region_domain_map(NULL, set));
}

static void a_buffer_says_who_refused(const moorage_domains *set) {
    moorage_pool_options options = {.struct_size = sizeof options, .domains = set};
    moorage_pool *pool;
    moorage_buffer *buffer;
    moorage_loan *loan;
    moorage_ticket *ticket;
    moorage_refusal refusal;
    size_t count;
    second.refusal = 77;
    OK(moorage_pool_create(source, &options, &pool));
    OK(moorage_pool_alloc(pool, 100, 0, NULL, 0, &buffer));
    EXPECT(card_covers(moorage_buffer_handle_or_null(buffer, first.domain), moorage_buffer_address(buffer), 100));
    EXPECT(!moorage_buffer_handle_or_null(buffer, second.domain) && !moorage_buffer_handle_or_null(buffer, NULL));
    EXPECT(moorage_buffer_domain_map(buffer, set) == 1 && !moorage_buffer_domain_map(buffer, NULL));
    OK(moorage_buffer_refusals(buffer, &refusal, 1, &count));
    EXPECT(count == 1 && refusal.status == MOORAGE_DRIVER && strcmp(refusal.domain, "card1") == 0);
    EXPECT(IS_SPARE_ZERO(refusal));
    void *handle;
    FAILS(moorage_buffer_handle(buffer, second.domain, &handle), MOORAGE_INVALID, "; domain card1 refused");
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_READ, &loan, &ticket));
    OK(moorage_ticket_complete(ticket));
    moorage_loan_free(loan);
    moorage_pool_destroy(pool);
    second.refusal = 0;
}

static void an_empty_region_calls_no_domain(const moorage_domains *set) {
    moorage_region *regions[4];
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    moorage_span span = {0};
    int made = first.made;
    OK(moorage_region_borrow(source, bytes, 0, set, &regions[0]));
    OK(moorage_region_borrow(source, NULL, 0, set, &regions[1]));
    OK(moorage_region_create(source, 0, 0, set, &regions[2]));
    OK(moorage_region_borrow_span(&span, set, &regions[3]));
    for (int at = 0; at < 4; at++) {
        OK(moorage_region_span(regions[at], &span));
        EXPECT(span.size == 0 && span.address == (at ? NULL : bytes));
        OK(moorage_region_set_domains(regions[at], set));
        EXPECT(!moorage_region_handle_or_null(regions[at], first.domain));
        OK(moorage_region_lend(regions[at], MOORAGE_ACCESS_READ, &descriptor, &ticket));
        EXPECT(info_of(descriptor).size == 0 && info_of(descriptor).domains == 0);
        end_loan(descriptor, ticket);
        OK(moorage_region_release(regions[at]));
    }
    EXPECT(first.made == made);
    FAILS(moorage_region_borrow(source, NULL, 1, set, regions), MOORAGE_INVALID, "address is null");
    FAILS(moorage_region_borrow(source, bytes, SIZE_MAX, set, regions), MOORAGE_INVALID, "no range");
}

/* The generation of the one change that the watch has. */
static uint64_t only_change(moorage_key_watch *watch, bool is_removal, const void *around) {
    moorage_extent *extent;
    moorage_descriptor *whole;
    moorage_span span;
    bool removed;
    OK(moorage_key_watch_next(watch, &extent, &removed));
    EXPECT(extent && removed == is_removal);
    OK(moorage_extent_span(extent, &span));
    EXPECT((uintptr_t)around - (uintptr_t)span.address < span.size);
    OK(moorage_extent_describe(extent, MOORAGE_ACCESS_READ, &whole));
    uint64_t generation = moorage_extent_generation(extent);
    EXPECT(describes(whole, span.address, span.size) && info_of(whole).generation == generation);
    moorage_descriptor_destroy(whole);
    moorage_extent_destroy(extent);
    OK(moorage_key_watch_next(watch, &extent, &removed));
    EXPECT(!extent);
    return generation;
}

static void a_watch_sees_keys_come_and_go(void) {
    moorage_pool *pool = pool_on(host, MOORAGE_KIND_HOST, first.domain, MOORAGE_ACCESS_READ);
    moorage_key_watch *watch;
    moorage_buffer *buffer;
    moorage_descriptor *descriptor;
    bool is_current;
    OK(moorage_pool_watch_keys(pool, &watch));
    OK(moorage_pool_alloc(pool, 100, 0, NULL, 0, &buffer));
    void *address = moorage_buffer_address(buffer);
    OK(moorage_buffer_describe(buffer, MOORAGE_ACCESS_READ, &descriptor));
    EXPECT(describes(descriptor, address, 100));
    EXPECT(only_change(watch, false, address) == info_of(descriptor).generation);
    OK(moorage_pool_is_current(pool, descriptor, &is_current));
    EXPECT(is_current);

    moorage_buffer_free(buffer);
    OK(moorage_pool_trim(pool, NULL));
    OK(moorage_pool_is_current(pool, descriptor, &is_current));
    EXPECT(!is_current);
    moorage_pool_destroy(pool);
    EXPECT(only_change(watch, true, address) == info_of(descriptor).generation);
    moorage_descriptor_destroy(descriptor);
    moorage_key_watch_destroy(watch);
}

/* What a pool of pages has after a trim, when a buffer lives on where a larger one was. */
static size_t reserved_after_a_trim(bool allows_overlap) {
    struct card card = {0};
    moorage_domain_callbacks callbacks = card_callbacks(&card, "card");
    callbacks.allows_overlap = allows_overlap;
    OK(moorage_domain_create(&callbacks, &card.domain));
    moorage_domains *set = set_of(card.domain, MOORAGE_ACCESS_LOCAL);
    moorage_pool_options options = {
        .struct_size = sizeof options, .growth = MOORAGE_GROWTH_PAGES, .domains = set};
    moorage_stats stats = {.struct_size = sizeof stats};
    moorage_pool *pool;
    moorage_buffer *buffer;
    OK(moorage_pool_create(source, &options, &pool));
    OK(moorage_pool_alloc(pool, 32 * MIB, 0, NULL, 0, &buffer));
    moorage_buffer_free(buffer);
    OK(moorage_pool_alloc(pool, 28 * MIB, 0, NULL, 0, &buffer));
    OK(moorage_pool_trim(pool, NULL));
    OK(moorage_pool_stats(pool, &stats));
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
    moorage_domains_destroy(set);
    card_close(&card);
    return stats.reserved;
}

static void a_domain_says_what_it_takes(void) {
    struct card card = {0};
    moorage_domain_callbacks callbacks = card_callbacks(&card, "card");
    callbacks.kinds = 1 << MOORAGE_KIND_PINNED, callbacks.max_registration = MIB;
    OK(moorage_domain_create(&callbacks, &card.domain));
    for (uint32_t kind = 0; kind < 6; kind++) {
        moorage_memory_type memory = {.kind = kind};
        EXPECT(moorage_domain_supports(card.domain, memory) == (kind == MOORAGE_KIND_PINNED));
    }
    EXPECT(moorage_domain_max_registration(card.domain) == MIB);
    card_close(&card);
}

int main(void) {
    OK(moorage_device_open("host", &host));
    OK(moorage_source_create(host, MOORAGE_KIND_HOST, &source));
    card_open(&first, "card", 0);
    card_open(&second, "card", 0);
    for (int pair = 0; pair < STEPS * STEPS; pair++) the_last_call_holds(pair / STEPS, pair % STEPS);

    moorage_domains *set = both_cards();
    names_are_strings_that_find_their_keys(set);
    a_region_says_who_refused(set);
    a_buffer_says_who_refused(set);
    an_empty_region_calls_no_domain(set);
    moorage_domains_destroy(set);

    a_watch_sees_keys_come_and_go();
    a_domain_says_what_it_takes();
    EXPECT(reserved_after_a_trim(true) == 28 * MIB && reserved_after_a_trim(false) >= 32 * MIB);
    card_close(&first);
    card_close(&second);
    moorage_source_destroy(source);
    moorage_device_destroy(host);
    return 0;
}
