/* Loans and peers, frozen buffers, parts and batches. The simulator runs no work until someone waits.
 * Runs on: sim */

#include "expect.h"

enum { size = 64, quota = 8 };

static moorage_stream *stream;
static moorage_domain *card;
static moorage_rma *loopback;
static moorage_block_pool *pool;

static moorage_buffer *filled(uint8_t byte) {
    moorage_buffer *block;
    OK(moorage_block_pool_acquire(pool, 0, &block));
    OK(moorage_buffer_fill(block, byte, stream));
    return block;
}

static int last_byte(const moorage_buffer *buffer) {
    uint8_t byte;
    OK(moorage_buffer_download(buffer, moorage_buffer_size(buffer) - 1, &byte, 1, stream));
    return byte;
}

static void free_all(moorage_buffer **buffers, size_t count) {
    while (count--) moorage_buffer_free(buffers[count]);
}

static bool every_block_is_free(void) {
    moorage_buffer *blocks[quota];
    OK(moorage_stream_synchronize(stream));
    if (moorage_block_pool_acquire_batch(pool, quota, 0, blocks) == MOORAGE_TIMEOUT) return false;
    free_all(blocks, quota);
    return true;
}

static void loans(void) {
    moorage_buffer *block = filled(1), *back = NULL;
    void *address = moorage_buffer_address(block), *handle = NULL;
    moorage_loan *loan;
    moorage_ticket *ticket;
    bool has_ended;
    FAILS(moorage_buffer_try_lend(&block, MOORAGE_ACCESS_READ, &loan, &ticket), MOORAGE_BUSY, "work");
    OK(moorage_stream_synchronize(stream));
    OK(moorage_buffer_try_lend(&block, MOORAGE_ACCESS_READ, &loan, &ticket));
    EXPECT(!block && moorage_loan_address(loan) == address && moorage_loan_size(loan) == size);
    FAILS(moorage_loan_handle(loan, card, &handle), MOORAGE_UNSUPPORTED, "no handles");
    OK(moorage_loan_poll(loan, &has_ended));
    FAILS(moorage_loan_take_back(&loan, &back), MOORAGE_BUSY, "loan");
    EXPECT(!has_ended && loan && !back && moorage_loan_mappings(loan) == 0);
    OK(moorage_ticket_complete(ticket));
    OK(moorage_loan_poll(loan, &has_ended));
    OK(moorage_loan_take_back(&loan, &back));
    EXPECT(has_ended && !loan && last_byte(back) == 1);
    moorage_buffer_free(back);
}

static int key_is_address(void *context, void *address, size_t bytes, uint32_t access, void **handle,
                          uint8_t *key, size_t *key_size) {
    (void)context, (void)bytes, (void)access, (void)key, (void)key_size;
    *handle = address;
    return 0;
}

static int forget_key(void *context, void *handle) { return context == handle; }

static void a_loan_gives_its_handle(const moorage_source *source) {
    moorage_domain_callbacks callbacks = {.struct_size = sizeof callbacks, .name = "own",
        .register_memory = key_is_address, .deregister_memory = forget_key};
    moorage_domain *own;
    moorage_domains *domains;
    moorage_pool *registered;
    moorage_buffer *buffer;
    moorage_loan *loan;
    moorage_ticket *ticket;
    void *handle;
    OK(moorage_domain_create(&callbacks, &own));
    OK(moorage_domains_create(&domains));
    OK(moorage_domains_require(domains, own, MOORAGE_ACCESS_LOCAL));
    moorage_pool_options options = {.struct_size = sizeof options, .domains = domains};
    OK(moorage_pool_create(source, &options, &registered));
    OK(moorage_pool_alloc(registered, size, 0, NULL, 0, &buffer));
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    OK(moorage_loan_handle(loan, own, &handle));
    EXPECT(handle == moorage_loan_address(loan));
    FAILS(moorage_loan_handle(loan, card, &handle), MOORAGE_INVALID, "not registered");
    OK(moorage_ticket_complete(ticket));
    moorage_loan_free(loan);
    moorage_pool_destroy(registered);
    moorage_domains_destroy(domains);
    moorage_domain_destroy(own);
}

static void a_peer_keeps_tickets_until_it_answers_or_is_recalled(void) {
    moorage_peer *peer;
    moorage_buffer *blocks[2] = {filled(1), filled(2)}, *back;
    moorage_loan *lent[2];
    moorage_ticket *ticket;
    moorage_debts debts = {.struct_size = sizeof debts};
    uint64_t numbers[2], unused;
    size_t recalled;
    OK(moorage_peer_create(&peer));
    for (int at = 0; at < 2; at++) {
        OK(moorage_buffer_lend(&blocks[at], MOORAGE_ACCESS_WRITE, &lent[at], &ticket));
        OK(moorage_peer_owes(peer, ticket, &numbers[at]));
        FAILS(moorage_peer_owes(peer, ticket, &unused), MOORAGE_INVALID, "already");
        moorage_ticket_destroy(ticket);
    }
    OK(moorage_peer_debts(peer, &debts));
    EXPECT(debts.tickets == 2 && debts.left_to_peer == 2 && debts.bytes == 2 * size && debts.oldest_ns > 0);
    moorage_loan_free(lent[0]);
    OK(moorage_peer_complete(peer, numbers[0]));
    FAILS(moorage_peer_complete(peer, numbers[0]), MOORAGE_INVALID, "owes no ticket");

    FAILS(moorage_loan_wait(&lent[1], 0, &back), MOORAGE_TIMEOUT, "ticket");
    OK(moorage_peer_recall(peer, &recalled));
    FAILS(moorage_loan_wait(&lent[1], -1, &back), MOORAGE_RECALLED, "recalled");
    OK(moorage_loan_take_back(&lent[1], &back));
    EXPECT(recalled == 1 && last_byte(back) == 2);

    OK(moorage_buffer_lend(&back, MOORAGE_ACCESS_WRITE, &lent[0], &ticket));
    FAILS(moorage_peer_owes(peer, ticket, &unused), MOORAGE_RECALLED, "recalled");
    moorage_ticket_destroy(ticket);
    moorage_loan_free(lent[0]);
    moorage_peer_destroy(peer);
    EXPECT(every_block_is_free());
}

static void a_frozen_buffer_is_read_by_many_and_thawed_by_the_last(void) {
    moorage_buffer *block = filled(7), *thawed = NULL;
    moorage_frozen *prefix, *shared;
    moorage_descriptor *descriptors[2];
    moorage_ticket *tickets[2];
    void *data;
    OK(moorage_buffer_freeze(&block, &prefix));
    FAILS(moorage_buffer_freeze(&block, &shared), MOORAGE_INVALID, "*buffer is null");
    OK(moorage_frozen_clone(prefix, &shared));
    FAILS(moorage_frozen_try_lend(shared, &descriptors[0], &tickets[0]), MOORAGE_BUSY, "work");
    OK(moorage_frozen_lend(prefix, &descriptors[0], &tickets[0]));
    OK(moorage_frozen_try_lend(shared, &descriptors[1], &tickets[1]));
    EXPECT(last_byte(moorage_frozen_buffer(shared)) == 7 && moorage_frozen_holders(prefix) == 2);

    FAILS(moorage_frozen_thaw(&prefix, &thawed), MOORAGE_BUSY, "other holders");
    moorage_frozen_free(shared);
    OK(moorage_frozen_thaw(&prefix, &thawed));
    EXPECT(!prefix && !moorage_frozen_buffer(prefix) && moorage_frozen_holders(prefix) == 0);
    for (int at = 0; at < 2; at++) {
        FAILS(moorage_buffer_try_data(thawed, &data), MOORAGE_BUSY, "work");
        OK(moorage_ticket_complete(tickets[at]));
        moorage_descriptor_destroy(descriptors[at]);
    }
    OK(moorage_buffer_try_data(thawed, &data));
    moorage_buffer_free(thawed);
}

static void parts_have_their_own_work(void) {
    moorage_buffer *parts[3] = {filled(1)}, *rest;
    char *start = moorage_buffer_address(parts[0]);
    void *data;
    size_t count;
    FAILS(moorage_buffer_split(&parts[0], 0, parts, 3, &count), MOORAGE_INVALID, "cannot be 0");
    FAILS(moorage_buffer_split(&parts[0], 16, parts, 3, &count), MOORAGE_INVALID, "4 parts");
    OK(moorage_buffer_split(&parts[0], 24, parts, 3, &count));
    EXPECT(count == 3 && moorage_buffer_address(parts[2]) == start + 48);
    EXPECT(moorage_buffer_size(parts[2]) == 16 && last_byte(parts[0]) == 1);
    OK(moorage_buffer_fill(parts[2], 2, stream));
    OK(moorage_buffer_try_data(parts[0], &data));
    FAILS(moorage_buffer_try_data(parts[2], &data), MOORAGE_BUSY, "work");

    moorage_buffer *gap[2] = {parts[0], parts[2]}, *twice[2] = {parts[0], parts[0]};
    FAILS(moorage_buffer_join(gap, 2, &rest), MOORAGE_INVALID, "follows");
    FAILS(moorage_buffer_join(twice, 2, &rest), MOORAGE_INVALID, "same buffer");
    FAILS(moorage_buffer_join(NULL, 0, &rest), MOORAGE_INVALID, "none");
    OK(moorage_buffer_join(parts, 3, &parts[0]));
    EXPECT(!parts[1] && !parts[2] && moorage_buffer_size(parts[0]) == size && last_byte(parts[0]) == 2);

    FAILS(moorage_buffer_split_at(&parts[0], size + 1, &rest), MOORAGE_INVALID, "bounds");
    FAILS(moorage_buffer_split_at(&parts[0], 1, &parts[0]), MOORAGE_INVALID, "one variable");
    OK(moorage_buffer_split_at(&parts[0], 10, &rest));
    EXPECT(moorage_buffer_size(parts[0]) == 10 && moorage_buffer_address(rest) == start + 10);
    moorage_buffer_free(parts[0]);
    EXPECT(!every_block_is_free());
    moorage_buffer_free(rest);
    EXPECT(every_block_is_free());
}

static void a_batch_is_acquired_whole_and_checked(void) {
    moorage_buffer *blocks[quota + 1] = {NULL};
    moorage_batch_use *use;
    FAILS(moorage_block_pool_acquire_batch(pool, quota + 1, -1, blocks), MOORAGE_INVALID, "quota");
    FAILS(moorage_block_pool_acquire_batch(pool, 1, -1, NULL), MOORAGE_INVALID, "blocks is null");
    OK(moorage_block_pool_acquire_batch(pool, 0, 0, NULL));
    OK(moorage_block_pool_acquire_batch_on(pool, 5, stream, blocks));
    FAILS(moorage_block_pool_acquire_batch(pool, 4, 0, blocks + 5), MOORAGE_TIMEOUT, "quota");
    EXPECT(!blocks[5] && moorage_buffer_address(blocks[4]) == (char *)moorage_buffer_address(blocks[0]) + 4 * size);

    const moorage_buffer *read[1] = {blocks[1]};
    moorage_buffer *twice[3] = {blocks[0], blocks[1], blocks[0]};
    moorage_batch batch = {sizeof batch, NULL, 0, twice, 3};
    FAILS(moorage_batch_use_on(&batch, stream, &use), MOORAGE_INVALID, "write[0] and write[2]");
    batch = (moorage_batch){sizeof batch, read, 1, blocks, 2};
    FAILS(moorage_batch_use_on(&batch, stream, &use), MOORAGE_INVALID, "write[1] is also");
    FAILS(moorage_buffer_copy_batch(blocks + 1, read, 1, stream), MOORAGE_INVALID, "targets[0] is also");
    batch.write_count = 6;
    FAILS(moorage_batch_use_on(&batch, stream, &use), MOORAGE_INVALID, "write[5] is null");
    batch.write_count = SIZE_MAX;
    FAILS(moorage_batch_use_on(&batch, stream, &use), MOORAGE_INVALID, "no array");
    FAILS(moorage_batch_use_on(NULL, stream, &use), MOORAGE_INVALID, "batch is null");
    free_all(blocks, 5);
}

/* The owner lends two blocks, and a peer in the same process reads them and writes them back swapped. */
static void a_batch_is_lent_and_moved(void) {
    moorage_buffer *owned[2] = {filled(1), filled(2)}, *fetched[2] = {filled(0), filled(0)};
    const moorage_buffer *swapped[2] = {fetched[1], fetched[0]};
    moorage_batch lent = {sizeof lent, NULL, 0, owned, 2}, in = {sizeof in, NULL, 0, fetched, 2},
                  out = {sizeof out, swapped, 2, NULL, 0};
    const uint32_t both = MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE;
    moorage_batch_loan *loan;
    moorage_ticket *ticket;
    moorage_list_descriptor *list;
    moorage_transfer *transfers[2];
    bool has_ended;
    FAILS(moorage_batch_try_lend(&lent, both, &loan, &ticket), MOORAGE_BUSY, "work");
    FAILS(moorage_batch_lend(&out, both, &loan, &ticket), MOORAGE_INVALID, "only reads");
    OK(moorage_batch_lend(&lent, both, &loan, &ticket));
    OK(moorage_batch_loan_descriptor(loan, &list));
    FAILS(moorage_batch_get(&out, list, loopback, &transfers[0]), MOORAGE_INVALID, "only reads");
    OK(moorage_batch_get(&in, list, loopback, &transfers[0]));
    OK(moorage_transfer_wait(transfers[0], -1));
    OK(moorage_batch_put(&out, list, loopback, &transfers[1]));
    OK(moorage_transfer_wait(transfers[1], -1));

    OK(moorage_batch_loan_poll(loan, &has_ended));
    FAILS(moorage_batch_loan_wait(loan, 0), MOORAGE_TIMEOUT, "loan");
    moorage_buffer_free(owned[1]);
    OK(moorage_ticket_complete(ticket));
    OK(moorage_batch_loan_wait(loan, -1));
    EXPECT(!has_ended && last_byte(owned[0]) == 2 && last_byte(fetched[0]) == 1);
    moorage_batch_loan_free(loan);

    /* The loan outlasts its handle and its buffers. */
    OK(moorage_batch_try_lend(&in, both, &loan, &ticket));
    moorage_batch_loan_free(loan);
    free_all(fetched, 2);
    free_all(owned, 1);
    EXPECT(!every_block_is_free());
    OK(moorage_ticket_complete(ticket));
    EXPECT(every_block_is_free());
    moorage_list_descriptor_destroy(list);
    moorage_transfer_destroy(transfers[0]);
    moorage_transfer_destroy(transfers[1]);
}

int main(void) {
    moorage_device *gpu;
    moorage_source *source;
    moorage_transport *transport;
    moorage_domains *domains;
    OK(moorage_device_open("sim", &gpu));
    OK(moorage_stream_create(gpu, &stream));
    OK(moorage_source_create(gpu, MOORAGE_KIND_PINNED, &source));
    OK(moorage_transport_open("sim", gpu, &transport));
    OK(moorage_transport_domain(transport, &card));
    OK(moorage_transport_loopback(transport, &loopback));
    OK(moorage_domains_create(&domains));
    OK(moorage_domains_require(domains, card, MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE));
    moorage_block_pool_options options = {.struct_size = sizeof options, .quota = quota, .domains = domains};
    OK(moorage_block_pool_create(source, size, &options, &pool));

    loans();
    a_loan_gives_its_handle(source);
    a_peer_keeps_tickets_until_it_answers_or_is_recalled();
    a_frozen_buffer_is_read_by_many_and_thawed_by_the_last();
    parts_have_their_own_work();
    a_batch_is_acquired_whole_and_checked();
    a_batch_is_lent_and_moved();

    moorage_block_pool_destroy(pool);
    moorage_domains_destroy(domains);
    moorage_rma_destroy(loopback);
    moorage_domain_destroy(card);
    moorage_transport_destroy(transport);
    moorage_source_destroy(source);
    moorage_stream_destroy(stream);
    moorage_device_destroy(gpu);
    return 0;
}
