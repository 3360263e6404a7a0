/* What every connection must do, given a domain whose keys it takes. */

#ifndef RMA_CHECKS_H
#define RMA_CHECKS_H

#include "card.h"

enum { BLOCK = 256, BLOCKS = 3, LONG_MS = 60000 };

/* Memory on loan for all rights that its domain gives. Byte i of block b is b + 1. */
struct target {
    moorage_region *region;
    moorage_descriptor *descriptor;
    moorage_ticket *ticket;
    unsigned char *bytes;
};

static inline struct target target_lend(const moorage_source *source, const moorage_domain *domain,
                                        uint32_t access) {
    struct target target;
    moorage_domains *set = set_of(domain, access);
    OK(moorage_region_create(source, BLOCKS * BLOCK, 0, set, &target.region));
    target.bytes = moorage_region_address(target.region);
    for (int at = 0; at < BLOCKS * BLOCK; at++) target.bytes[at] = (unsigned char)(at / BLOCK + 1);
    OK(moorage_region_lend(target.region, access, &target.descriptor, &target.ticket));
    moorage_domains_destroy(set);
    return target;
}

static inline void target_end(struct target *target) {
    end_loan(target->descriptor, target->ticket);
    OK(moorage_region_release(target->region));
}

/* A list of its blocks, the last first. */
static inline moorage_list_descriptor *list_of(const struct target *target, uint32_t access) {
    moorage_descriptor *blocks[BLOCKS];
    moorage_list_descriptor *list;
    for (size_t at = 0; at < BLOCKS; at++) {
        OK(moorage_descriptor_part(target->descriptor, (BLOCKS - 1 - at) * BLOCK, BLOCK, &blocks[at]));
    }
    OK(moorage_list_descriptor_create((const moorage_descriptor *const *)blocks, BLOCKS, access, &list));
    for (size_t at = 0; at < BLOCKS; at++) moorage_descriptor_destroy(blocks[at]);
    return list;
}

static inline void check_window(const moorage_rma *rma, const struct target *target) {
    char text[] = "hello", back[sizeof text] = "";
    moorage_span from = {.address = text, .size = sizeof text}, to = {.address = back, .size = sizeof back};
    moorage_window *window;
    OK(moorage_rma_establish(rma, LONG_MS));
    OK(moorage_window_open(rma, target->descriptor, &window));
    OK(moorage_window_put(window, &from, 9));
    OK(moorage_window_flush(window, LONG_MS));
    OK(moorage_window_get(window, &to, 9));
    OK(moorage_window_flush(window, -1));
    EXPECT(strcmp(back, text) == 0 && memcmp(target->bytes + 9, text, sizeof text) == 0);
    EXPECT(moorage_window_put(window, &from, info_of(target->descriptor).size - 1) == MOORAGE_INVALID);
    FAILS(moorage_window_get(window, NULL, 0), MOORAGE_INVALID, "local");

    uint64_t before = 0, word = 0x0202020202020202;
    if (info_of(target->descriptor).access & MOORAGE_ACCESS_ATOMIC) {
        OK(moorage_window_fetch_add(window, BLOCK, 5, LONG_MS, &before));
        EXPECT(before == word);
        OK(moorage_window_compare_swap(window, BLOCK, word, 1, LONG_MS, &before));
        EXPECT(before == word + 5);
        OK(moorage_window_compare_swap(window, BLOCK, word + 5, word, LONG_MS, &before));
        EXPECT(before == word + 5 && memcmp(target->bytes + BLOCK, &word, sizeof word) == 0);
        EXPECT(moorage_window_fetch_add(window, 4, 1, LONG_MS, &before) == MOORAGE_INVALID);
    } else {
        FAILS(moorage_window_fetch_add(window, BLOCK, 5, LONG_MS, &before), MOORAGE_INVALID, "gives");
    }
    moorage_window_destroy(window);
}

/* Every operation on the first word of 4 or 8 bytes. Its neighbour must not change. */
static inline void check_atomics(const moorage_rma *rma, const moorage_source *source,
                                 const moorage_domain *domain, size_t word) {
    const struct {
        uint32_t operation;
        uint64_t value, after;
    } steps[] = {{MOORAGE_ATOMIC_SWAP, 12, 12}, {MOORAGE_ATOMIC_ADD, 3, 15}, {MOORAGE_ATOMIC_AND, 6, 6},
                 {MOORAGE_ATOMIC_OR, 3, 7},     {MOORAGE_ATOMIC_XOR, 5, 2},  {MOORAGE_ATOMIC_FETCH, 9, 2},
                 {MOORAGE_ATOMIC_SET, 4, 4},    {MOORAGE_ATOMIC_FETCH, 0, 4}};
    struct target target = target_lend(source, domain, READ_WRITE | MOORAGE_ACCESS_ATOMIC);
    moorage_window *window;
    uint64_t before, held = word == 4 ? 0x01010101 : 0x0101010101010101;
    uint32_t narrow;
    OK(moorage_window_open(rma, target.descriptor, &window));
    for (size_t at = 0; at < sizeof steps / sizeof *steps; held = steps[at++].after) {
        OK(moorage_window_atomic(window, 0, word, steps[at].operation, steps[at].value, LONG_MS, &before));
        EXPECT(before == held && target.bytes[word] == 1);
    }
    if (word == 4) {
        OK(moorage_window_compare_swap_u32(window, 0, 5, 6, LONG_MS, &narrow));
        OK(moorage_window_compare_swap_u32(window, 0, narrow, 7, LONG_MS, &narrow));
        EXPECT(narrow == 4 && *(uint32_t *)target.bytes == 7);
    }
    FAILS(moorage_window_atomic(window, 0, 2, MOORAGE_ATOMIC_ADD, 1, 0, &before), MOORAGE_INVALID, "4 or 8");
    FAILS(moorage_window_atomic(window, 0, 4, MOORAGE_ATOMIC_ADD, UINT64_MAX, 0, &before), MOORAGE_INVALID, "fit");
    FAILS(moorage_window_atomic(window, 0, 8, 99, 1, 0, &before), MOORAGE_INVALID, "MOORAGE_ATOMIC");
    moorage_window_destroy(window);
    target_end(&target);
}

static inline void check_lists(const moorage_rma *rma, const struct target *target) {
    unsigned char local[BLOCKS][BLOCK] = {{0}};
    moorage_span spans[BLOCKS];
    moorage_list_descriptor *list = list_of(target, READ_WRITE);
    moorage_transfer *transfer;
    bool is_complete = false;
    for (int at = 0; at < BLOCKS; at++) spans[at] = (moorage_span){.address = local[at], .size = BLOCK};
    OK(moorage_rma_get(rma, list, spans, BLOCKS, NULL, &transfer));
    OK(moorage_transfer_wait(transfer, LONG_MS));
    moorage_transfer_destroy(transfer);
    EXPECT(local[0][BLOCK - 1] == 3 && local[1][BLOCK - 1] == 2 && local[2][BLOCK - 1] == 1);

    local[0][0] = 99;
    OK(moorage_rma_put(rma, list, spans, BLOCKS, NULL, &transfer));
    moorage_list_descriptor_destroy(list);
    while (!is_complete) {
        OK(moorage_rma_progress(rma));
        OK(moorage_transfer_poll(transfer, &is_complete));
    }
    moorage_transfer_destroy(transfer);
    EXPECT(target->bytes[2 * BLOCK] == 99);
}

static inline void check_rma(const moorage_rma *rma, const moorage_source *source,
                             const moorage_domain *domain, uint32_t access) {
    struct target target = target_lend(source, domain, access);
    check_window(rma, &target);
    check_lists(rma, &target);
    target_end(&target);
}

#endif
