/* A network card made of callbacks, which counts its registrations, and short ways to ask about the
 * descriptors that it leads to. */

#ifndef CARD_H
#define CARD_H

#include "expect.h"

struct card {
    moorage_domain *domain;
    /* Registrations that have not ended, and all that were made. */
    _Atomic int live, made;
    /* What its callbacks return instead of working, unless it is 0. */
    int refusal, deregistration_failure;
    /* The cause of a refusal, or null. */
    const char *cause;
};

/* A card's handle. Its key for peers is a copy. */
struct card_key {
    char *start;
    size_t size;
    uint64_t access;
};

static inline int card_register(void *context, void *address, size_t size, uint32_t access,
                                void **handle, uint8_t *key, size_t *key_size) {
    struct card *card = context;
    EXPECT(address && size);
    moorage_set_callback_error(card->cause);
    if (card->refusal) return card->refusal;
    struct card_key *made = malloc(sizeof *made);
    EXPECT(made);
    *made = (struct card_key){address, size, access};
    memcpy(key, made, *key_size = sizeof *made);
    *handle = made;
    card->live++;
    card->made++;
    return 0;
}

static inline int card_deregister(void *context, void *handle) {
    struct card *card = context;
    free(handle);
    card->live--;
    return card->deregistration_failure;
}

static inline moorage_domain_callbacks card_callbacks(struct card *card, const char *name) {
    return (moorage_domain_callbacks){.struct_size = sizeof(moorage_domain_callbacks), .name = name,
        .context = card, .register_memory = card_register, .deregister_memory = card_deregister};
}

/* `kinds` is as in moorage_domain_callbacks. */
static inline void card_open(struct card *card, const char *name, uint64_t kinds) {
    moorage_domain_callbacks callbacks = card_callbacks(card, name);
    callbacks.kinds = kinds;
    *card = (struct card){0};
    OK(moorage_domain_create(&callbacks, &card->domain));
}

static inline void card_close(struct card *card) {
    OK(moorage_collect(NULL));
    EXPECT(card->live == 0);
    moorage_domain_destroy(card->domain);
}

static inline bool card_covers(const void *handle, const void *address, size_t size) {
    const struct card_key *key = handle;
    return key && key->start <= (const char *)address &&
           (const char *)address + size <= key->start + key->size;
}

enum { READ_WRITE = MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE };

static inline moorage_domains *set_of(const moorage_domain *domain, uint32_t access) {
    moorage_domains *domains;
    OK(moorage_domains_create(&domains));
    OK(moorage_domains_require(domains, domain, access));
    return domains;
}

/* A pool that exposes its memory through `domain`. */
static inline moorage_pool *pool_on(const moorage_device *device, uint32_t kind,
                                    const moorage_domain *domain, uint32_t access) {
    moorage_domains *domains = set_of(domain, access);
    moorage_pool_options options = {.struct_size = sizeof options, .domains = domains};
    moorage_source *source;
    moorage_pool *pool;
    OK(moorage_source_create(device, kind, &source));
    OK(moorage_pool_create(source, &options, &pool));
    moorage_source_destroy(source);
    moorage_domains_destroy(domains);
    return pool;
}

static inline moorage_descriptor_info info_of(const moorage_descriptor *descriptor) {
    moorage_descriptor_info info = {.struct_size = sizeof info};
    OK(moorage_descriptor_describe(descriptor, &info));
    return info;
}

static inline bool describes(const moorage_descriptor *descriptor, const void *address, size_t size) {
    return info_of(descriptor).address == (uintptr_t)address && info_of(descriptor).size == size;
}

static inline void end_loan(moorage_descriptor *descriptor, moorage_ticket *ticket) {
    moorage_descriptor_destroy(descriptor);
    OK(moorage_ticket_complete(ticket));
}

#endif
