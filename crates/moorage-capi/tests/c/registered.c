/* A domain of callbacks, with pools, loans, descriptors and regions on it.
 * Runs on: sim */

#include "expect.h"

struct card {
    int live, refusing, released;
};

static int card_register(void *context, void *address, size_t size, uint32_t access, void **handle,
                         uint8_t *key, size_t *key_size) {
    struct card *card = context;
    if (card->refusing || size == 0) return 77;
    card->live++;
    *handle = address;
    key[0] = (uint8_t)access;
    *key_size = 1;
    return 0;
}

static int card_deregister(void *context, void *handle) {
    ((struct card *)context)->live--;
    return handle == NULL;
}

static void card_release(void *context) { ((struct card *)context)->released++; }

static struct card card;
static moorage_source *source;
static moorage_domain *domain;
static moorage_domains *domains;

static void check_wire_form(const moorage_loan *loan, const void *address) {
    moorage_descriptor *ours, *theirs, *part;
    moorage_descriptor_info info = {.struct_size = sizeof info};
    unsigned char wire[256];
    const void *key;
    const char *name;
    size_t size, length;
    OK(moorage_loan_descriptor(loan, &ours));
    OK(moorage_descriptor_write(ours, NULL, 0, &length));
    FAILS(moorage_descriptor_write(ours, wire, length - 1, &size), MOORAGE_INVALID, "needs");
    OK(moorage_descriptor_write(ours, wire, sizeof wire, &length));
    OK(moorage_descriptor_parse(wire, length, &theirs));
    OK(moorage_descriptor_part(theirs, 10, 20, &part));
    OK(moorage_descriptor_describe(part, &info));
    EXPECT(info.address == (uintptr_t)address + 10 && info.size == 20 && info.domains == 1);
    EXPECT(info.kind == MOORAGE_KIND_HOST && info.cpu_accessible && !info.gpu);
    OK(moorage_descriptor_domain(part, 0, &name, &size));
    EXPECT(size == 4 && memcmp(name, "card", 4) == 0);
    OK(moorage_descriptor_key(part, "card", &key, &size));
    EXPECT(size == 1 && *(const uint8_t *)key == MOORAGE_ACCESS_WRITE);
    moorage_descriptor_destroy(part);
    wire[20] ^= 1;
    FAILS(moorage_descriptor_parse(wire, length, &part), MOORAGE_INVALID, "checksum");
    moorage_descriptor_destroy(ours);
    moorage_descriptor_destroy(theirs);
}

static void loans(void) {
    moorage_pool_options options = {.struct_size = sizeof options, .domains = domains};
    moorage_pool *pool;
    moorage_buffer *buffer, *other;
    moorage_loan *loan;
    moorage_ticket *ticket;
    void *handle;
    OK(moorage_pool_create(source, &options, &pool));
    OK(moorage_pool_alloc(pool, 4096, 0, NULL, 0, &buffer));
    void *address = moorage_buffer_address(buffer);
    OK(moorage_buffer_handle(buffer, domain, &handle));
    EXPECT(handle == address && card.live == 1);
    FAILS(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_READ, &loan, &ticket), MOORAGE_INVALID, "exposes");
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_WRITE, &loan, &ticket));
    EXPECT(buffer == NULL);
    check_wire_form(loan, address);
    FAILS(moorage_loan_wait(&loan, 1, &buffer), MOORAGE_TIMEOUT, "ticket");
    OK(moorage_ticket_complete(ticket));
    OK(moorage_loan_wait(&loan, -1, &buffer));
    EXPECT(loan == NULL && moorage_buffer_address(buffer) == address);

    /* A loan that is given up keeps its bytes, and its registration, until the ticket completes. */
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_WRITE, &loan, &ticket));
    moorage_loan_free(loan);
    OK(moorage_pool_alloc(pool, 4096, 0, NULL, 0, &other));
    EXPECT(moorage_buffer_address(other) != address);
    moorage_buffer_free(other);
    moorage_pool_destroy(pool);
    EXPECT(card.live == 1);
    OK(moorage_ticket_complete(ticket));
    OK(moorage_collect(NULL));
    EXPECT(card.live == 0);
}

static void regions(void) {
    static char mine[8192];
    moorage_region *owned, *borrowed;
    moorage_domains *none;
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    void *handle;
    OK(moorage_domains_create(&none));
    OK(moorage_region_create(source, 100, 0, domains, &owned));
    OK(moorage_region_borrow(source, mine, sizeof mine, domains, &borrowed));
    OK(moorage_region_handle(borrowed, domain, &handle));
    EXPECT(card.live == 2 && handle == mine && moorage_region_address(borrowed) == mine);
    OK(moorage_region_lend(owned, MOORAGE_ACCESS_WRITE, &descriptor, &ticket));
    FAILS(moorage_region_set_domains(owned, none), MOORAGE_BUSY, "loan");
    OK(moorage_ticket_complete(ticket));
    OK(moorage_region_set_domains(owned, none));
    card.refusing = 1;
    FAILS(moorage_region_set_domains(owned, domains), MOORAGE_DRIVER, "77");
    OK(moorage_domains_prefer(none, domain));
    OK(moorage_region_set_domains(owned, none));
    EXPECT(card.live == 1);
    moorage_descriptor_destroy(descriptor);
    moorage_region_destroy(owned);
    moorage_region_destroy(borrowed);
    moorage_domains_destroy(none);
}

int main(void) {
    moorage_domain_callbacks callbacks = {.struct_size = sizeof callbacks, .name = "card",
        .context = &card, .register_memory = card_register, .release = card_release};
    moorage_device *host;
    OK(moorage_device_open("host", &host));
    OK(moorage_source_create(host, MOORAGE_KIND_HOST, &source));
    FAILS(moorage_domain_open("pigeon", host, &domain), MOORAGE_INVALID, "pigeon");
    FAILS(moorage_domain_verbs(NULL, NULL, &domain), MOORAGE_UNAVAILABLE, "libmoorage was built");
    FAILS(moorage_domain_uring(-1, 8, &domain), MOORAGE_INVALID, "descriptor");
    FAILS(moorage_domain_create(&callbacks, &domain), MOORAGE_INVALID, "deregister_memory");
    callbacks.deregister_memory = card_deregister;
    OK(moorage_domain_create(&callbacks, &domain));
    OK(moorage_domains_create(&domains));
    OK(moorage_domains_require(domains, domain, MOORAGE_ACCESS_WRITE));
    loans();
    regions();
    moorage_domains_destroy(domains);
    moorage_domain_destroy(domain);
    moorage_source_destroy(source);
    moorage_device_destroy(host);
    EXPECT(card.live == 0 && card.released == 1);
    return 0;
}
