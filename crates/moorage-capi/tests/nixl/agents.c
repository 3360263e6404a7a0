/* NIXL's agents, on the real library. .ci/steps/nixl runs it. */

#include "rma_checks.h"

static void keys_load_for_the_programs_own_requests(const moorage_rma *rma, const struct target *target) {
    const moorage_descriptor *descriptors[] = {target->descriptor, NULL};
    moorage_nixl_keys *keys;
    FAILS(moorage_nixl_keys_load(rma, descriptors, 2, LONG_MS, &keys), MOORAGE_INVALID, "null");
    OK(moorage_nixl_keys_load(rma, descriptors, 1, LONG_MS, &keys));
    EXPECT(*moorage_nixl_keys_peer_name(keys) && strcmp(moorage_nixl_keys_peer_name(keys), "lender") != 0);
    moorage_nixl_keys_destroy(keys);
}

static void another_transport_has_no_keys_to_load(const moorage_device *device) {
    moorage_transport *transport;
    moorage_rma *rma;
    moorage_nixl_keys *keys;
    OK(moorage_transport_open("sim", device, &transport));
    OK(moorage_transport_loopback(transport, &rma));
    FAILS(moorage_nixl_keys_load(rma, NULL, 0, 0, &keys), MOORAGE_INVALID, "not NIXL's");
    moorage_rma_destroy(rma);
    moorage_transport_destroy(transport);
}

int main(void) {
    moorage_device *host;
    moorage_source *source;
    moorage_nixl *lender, *owner, *reader;
    moorage_domain *domain;
    moorage_rma *rma;
    const void *address;
    void *agent, *same;
    size_t size;
    OK(moorage_device_open("host", &host));
    OK(moorage_source_create(host, MOORAGE_KIND_HOST, &source));
    FAILS(moorage_nixl_open("", &lender), MOORAGE_INVALID, "empty");
    FAILS(moorage_nixl_wrap(NULL, &lender), MOORAGE_INVALID, "null");
    OK(moorage_nixl_open("lender", &lender));

    /* The owner only keeps the agent alive, as a program would that had made it. */
    OK(moorage_nixl_open("reader", &owner));
    OK(moorage_nixl_raw(owner, &agent));
    OK(moorage_nixl_wrap(agent, &reader));
    OK(moorage_nixl_raw(reader, &same));
    EXPECT(agent && same == agent);

    OK(moorage_nixl_domain(lender, &domain));
    OK(moorage_nixl_address(lender, &address, &size));
    EXPECT(moorage_nixl_connect(reader, address, 0, &rma) == MOORAGE_INVALID);
    OK(moorage_nixl_connect(reader, address, size, &rma));
    EXPECT(strcmp(moorage_rma_domain_name(rma), "nixl") == 0);
    struct target target = target_lend(source, domain, READ_WRITE);
    check_window(rma, &target);
    check_lists(rma, &target);
    keys_load_for_the_programs_own_requests(rma, &target);
    another_transport_has_no_keys_to_load(host);

    /* Progress alone ends a transfer, and with it the loan of its local side. */
    moorage_pool *pool;
    moorage_buffer *buffer;
    moorage_loan *loan;
    moorage_ticket *ticket;
    moorage_transfer *transfer;
    moorage_list_descriptor *list;
    moorage_span span;
    const moorage_descriptor *whole = target.descriptor;
    OK(moorage_pool_create(source, NULL, &pool));
    OK(moorage_pool_alloc(pool, info_of(whole).size, 0, NULL, MOORAGE_ALLOC_ZEROED, &buffer));
    OK(moorage_buffer_span(buffer, &span));
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    OK(moorage_list_descriptor_create(&whole, 1, MOORAGE_ACCESS_READ, &list));
    OK(moorage_rma_get(rma, list, &span, 1, &ticket, &transfer));
    while (moorage_loan_wait(&loan, 0, &buffer) == MOORAGE_TIMEOUT) OK(moorage_nixl_progress(reader));
    EXPECT(buffer && memcmp(span.address, target.bytes, span.size) == 0);

    moorage_transfer_destroy(transfer);
    moorage_list_descriptor_destroy(list);
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
    moorage_rma_destroy(rma);
    target_end(&target);
    moorage_domain_destroy(domain);
    moorage_nixl_destroy(reader);
    moorage_nixl_destroy(owner);
    moorage_nixl_destroy(lender);
    moorage_source_destroy(source);
    moorage_device_destroy(host);
    return 0;
}
