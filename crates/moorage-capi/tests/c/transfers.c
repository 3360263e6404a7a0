/* Lists, windows and transfers: on the simulated card, in shared memory, and over callbacks.
 * Runs on: sim */

#define _GNU_SOURCE
#include <semaphore.h>

#include "rma_checks.h"

enum { ALL_RIGHTS = READ_WRITE | MOORAGE_ACCESS_ATOMIC };

static moorage_device *device;
static moorage_source *host_memory;

/* A connection whose copies are made at once, but whose flushes can be held up. */
static struct wire {
    int open_keys, progress_calls, releases;
    _Atomic bool is_stalled;
    int64_t latest_timeout;
} wire;

static int wire_open(void *context, const void *key, size_t key_size, uint64_t address, size_t size,
                     void **unpacked) {
    struct card_key copy;
    EXPECT(context == &wire && key_size == sizeof copy);
    memcpy(&copy, key, key_size);
    EXPECT(card_covers(&copy, (void *)(uintptr_t)address, size));
    *unpacked = &wire.open_keys;
    wire.open_keys++;
    return 0;
}

static void wire_close(void *context, void *unpacked) { (void)context, --*(int *)unpacked; }

static int wire_put(void *context, void *unpacked, const moorage_span *local, uint64_t address) {
    (void)context, (void)unpacked;
    memcpy((void *)(uintptr_t)address, local->address, local->size);
    return 0;
}

static int wire_get(void *context, void *unpacked, const moorage_span *local, uint64_t address) {
    (void)context, (void)unpacked;
    memcpy(local->address, (void *)(uintptr_t)address, local->size);
    return 0;
}

static int wire_flush(void *context, void *unpacked, int64_t timeout_ms) {
    (void)context, (void)unpacked;
    wire.latest_timeout = timeout_ms;
    return wire.is_stalled ? MOORAGE_TIMEOUT : 0;
}

static int wire_swap(void *context, void *unpacked, uint64_t address, uint64_t expected, uint64_t value,
                     int64_t timeout_ms, uint64_t *before) {
    (void)context, (void)unpacked, (void)timeout_ms;
    uint64_t *word = (void *)(uintptr_t)address;
    if ((*before = *word) == expected) *word = value;
    return 0;
}

static int wire_add(void *context, void *unpacked, uint64_t address, uint64_t value, int64_t timeout_ms,
                    uint64_t *before) {
    uint64_t old = *(uint64_t *)(uintptr_t)address;
    return wire_swap(context, unpacked, address, old, old + value, timeout_ms, before);
}

static int wire_progress(void *context) { return ((struct wire *)context)->progress_calls++, 0; }
static void wire_release(void *context) { ((struct wire *)context)->releases++; }
static void post(void *semaphore) { EXPECT(!sem_post(semaphore)); }

static void a_list_has_its_entries_and_each_key_once(const struct target *target) {
    moorage_list_descriptor *list = list_of(target, MOORAGE_ACCESS_READ), *parsed, *some, *parts, *renamed;
    moorage_list_entry entry;
    moorage_descriptor *descriptor;
    const size_t indices[] = {2, 0, BLOCKS};
    const char *name;
    char bytes[512];
    size_t size;
    OK(moorage_list_descriptor_write(list, NULL, 0, &size));
    FAILS(moorage_list_descriptor_write(list, bytes, size - 1, &size), MOORAGE_INVALID, "needs");
    OK(moorage_list_descriptor_write(list, bytes, sizeof bytes, &size));
    FAILS(moorage_list_descriptor_parse(bytes, size - 1, &parsed), MOORAGE_INVALID, "list");
    OK(moorage_list_descriptor_parse(bytes, size, &parsed));
    EXPECT(moorage_list_descriptor_entry_count(parsed) == BLOCKS && moorage_list_descriptor_group_count(parsed) == 1);
    EXPECT(moorage_list_descriptor_access(parsed) == MOORAGE_ACCESS_READ);
    OK(moorage_list_descriptor_describe_group(parsed, 0, &descriptor));
    EXPECT(describes(descriptor, target->bytes, BLOCKS * BLOCK));
    moorage_descriptor_destroy(descriptor);

    FAILS(moorage_list_descriptor_select(parsed, indices, 3, &some), MOORAGE_INVALID, "past");
    FAILS(moorage_list_descriptor_select(parsed, NULL, 1, &some), MOORAGE_INVALID, "indices");
    OK(moorage_list_descriptor_select(parsed, indices, 2, &some));
    EXPECT(moorage_list_descriptor_part_of_each(some, 1, BLOCK, &parts) == MOORAGE_INVALID);
    OK(moorage_list_descriptor_part_of_each(some, 10, 20, &parts));
    OK(moorage_list_descriptor_entry(parts, 1, &entry));
    EXPECT(IS_SPARE_ZERO(entry));
    EXPECT(entry.address == (uintptr_t)target->bytes + 2 * BLOCK + 10 && entry.size == 20 && !entry.group);
    OK(moorage_list_descriptor_rename(parts, "card", "other", &renamed));
    OK(moorage_list_descriptor_describe_entry(renamed, 0, &descriptor));
    OK(moorage_descriptor_domain(descriptor, 0, &name, NULL));
    EXPECT(describes(descriptor, target->bytes + 10, 20) && strcmp(name, "other") == 0);

    FAILS(moorage_list_descriptor_entry(parts, 2, &entry), MOORAGE_INVALID, "no entry 2");
    FAILS(moorage_list_descriptor_describe_group(parts, 1, &descriptor), MOORAGE_INVALID, "no group 1");
    const moorage_descriptor *members[] = {descriptor, NULL};
    FAILS(moorage_list_descriptor_create(members, 1, READ_WRITE, &list), MOORAGE_INVALID, "gives");
    FAILS(moorage_list_descriptor_create(members, 2, 0, &list), MOORAGE_INVALID, "null");
    moorage_descriptor_destroy(descriptor);
    moorage_list_descriptor *all[] = {list, parsed, some, parts, renamed};
    for (int at = 0; at < 5; at++) moorage_list_descriptor_destroy(all[at]);
}

static void a_stalled_transfer_keeps_its_ticket(const moorage_rma *rma, const struct target *target) {
    moorage_list_descriptor *list = list_of(target, MOORAGE_ACCESS_READ);
    moorage_pool *pool;
    moorage_buffer *buffer;
    moorage_loan *loan;
    moorage_ticket *ticket;
    moorage_transfer *transfer;
    moorage_span whole, spans[BLOCKS];
    bool is_complete;
    static sem_t woken;
    EXPECT(!sem_init(&woken, 0, 0));
    OK(moorage_pool_create(host_memory, NULL, &pool));
    OK(moorage_pool_alloc(pool, BLOCKS * BLOCK, 0, NULL, 0, &buffer));
    OK(moorage_buffer_span(buffer, &whole));
    for (int at = 0; at < BLOCKS; at++) spans[at] = (moorage_span){(char *)whole.address + at * BLOCK, BLOCK, whole.memory};
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    FAILS(moorage_rma_get(rma, list, spans, 2, &ticket, &transfer), MOORAGE_INVALID, "list");
    FAILS(moorage_rma_put(rma, list, spans, BLOCKS, &ticket, &transfer), MOORAGE_INVALID, "gives");
    EXPECT(ticket);

    wire.is_stalled = true;
    OK(moorage_rma_get(rma, list, spans, BLOCKS, &ticket, &transfer));
    FAILS(moorage_transfer_wait(transfer, 0), MOORAGE_TIMEOUT, "transfer");
    EXPECT(!ticket && moorage_loan_wait(&loan, 0, &buffer) == MOORAGE_TIMEOUT);
    OK(moorage_transfer_poll_or_wake(transfer, post, &woken, &is_complete));
    EXPECT(!is_complete && !sem_wait(&woken));
    wire.is_stalled = false;
    OK(moorage_transfer_poll_or_wake(transfer, post, &woken, &is_complete));
    moorage_transfer_destroy(transfer);
    EXPECT(is_complete && sem_trywait(&woken) != 0);
    OK(moorage_loan_wait(&loan, 0, &buffer));
    EXPECT(*(char *)whole.address == 3);
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
    moorage_list_descriptor_destroy(list);
}

static void over_callbacks(void) {
    moorage_rma_callbacks callbacks = {sizeof callbacks, "card", &wire, wire_open, wire_close, wire_put,
                                       NULL, wire_flush, wire_add, wire_swap, wire_progress, wire_release};
    struct card card;
    moorage_rma *rma;
    moorage_window *window;
    card_open(&card, "card", 0);
    FAILS(moorage_rma_create(&callbacks, &rma), MOORAGE_INVALID, "get is null");
    callbacks.get = wire_get;
    OK(moorage_rma_create(&callbacks, &rma));
    EXPECT(strcmp(moorage_rma_domain_name(rma), "card") == 0);
    check_rma(rma, host_memory, card.domain, ALL_RIGHTS);
    check_rma(rma, host_memory, card.domain, READ_WRITE);
    check_atomics(rma, host_memory, card.domain, 8);
    EXPECT(wire.progress_calls > 0);

    struct target target = target_lend(host_memory, card.domain, READ_WRITE);
    a_list_has_its_entries_and_each_key_once(&target);
    a_stalled_transfer_keeps_its_ticket(rma, &target);
    OK(moorage_window_open(rma, target.descriptor, &window));
    moorage_rma_destroy(rma);
    OK(moorage_window_flush(window, 25));
    EXPECT(wire.latest_timeout == 25 && wire.releases == 0);
    OK(moorage_window_flush(window, -7));
    EXPECT(wire.latest_timeout < 0 && !moorage_window_mapped(window));
    moorage_window_destroy(window);
    EXPECT(wire.open_keys == 0 && wire.releases == 1);
    target_end(&target);
    card_close(&card);
}

static void a_loopback_reaches_what_the_cpu_cannot(const moorage_rma *rma, const moorage_domain *domain) {
    char text[] = "on the device", back[sizeof text] = "";
    moorage_span from = {.address = text, .size = sizeof text}, on_gpu, nothing = {0};
    moorage_source *source;
    moorage_pool *pool;
    moorage_buffer *buffer;
    moorage_stream *stream;
    moorage_window *window;
    uint64_t before;
    OK(moorage_source_create(device, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_pool_create(source, NULL, &pool));
    OK(moorage_pool_alloc(pool, 100, 0, NULL, 0, &buffer));
    OK(moorage_stream_create(device, &stream));
    OK(moorage_buffer_span(buffer, &on_gpu));
    OK(moorage_window_loopback(rma, domain, &on_gpu, MOORAGE_ACCESS_WRITE, &window));
    OK(moorage_window_put(window, &from, 50));
    FAILS(moorage_window_get(window, &from, 0), MOORAGE_INVALID, "gives");
    OK(moorage_window_flush(window, LONG_MS));
    moorage_window_destroy(window);
    OK(moorage_buffer_download(buffer, 50, back, sizeof back, stream));
    EXPECT(strcmp(back, text) == 0);

    OK(moorage_window_loopback(rma, domain, &nothing, ALL_RIGHTS, &window));
    OK(moorage_window_put(window, &nothing, 0));
    OK(moorage_window_flush(window, 0));
    FAILS(moorage_window_put(window, &from, 0), MOORAGE_INVALID, "no bytes");
    FAILS(moorage_window_fetch_add(window, 0, 1, 0, &before), MOORAGE_INVALID, "no bytes");
    moorage_window_destroy(window);
    moorage_buffer_free(buffer);
    moorage_stream_destroy(stream);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
}

static void on_the_simulated_card(void) {
    moorage_transport *transport;
    moorage_domain *domain;
    moorage_source *source;
    moorage_rma *rma;
    FAILS(moorage_transport_open("pigeon", device, &transport), MOORAGE_INVALID, "pigeon");
    OK(moorage_transport_open("sim", device, &transport));
    OK(moorage_transport_domain(transport, &domain));
    OK(moorage_transport_loopback(transport, &rma));
    FAILS(moorage_transport_source(transport, &source), MOORAGE_UNSUPPORTED, "sim has no memory");
    moorage_transport_destroy(transport);
    check_rma(rma, host_memory, domain, ALL_RIGHTS);
    a_loopback_reaches_what_the_cpu_cannot(rma, domain);
    moorage_rma_destroy(rma);
    moorage_domain_destroy(domain);
}

static void in_shared_memory(void) {
    moorage_transport *transport;
    moorage_domain *domain;
    moorage_source *source;
    moorage_rma *rma;
    moorage_window *window;
    OK(moorage_transport_open("shm", device, &transport));
    OK(moorage_transport_domain(transport, &domain));
    OK(moorage_transport_loopback(transport, &rma));
    OK(moorage_transport_source(transport, &source));
    check_rma(rma, source, domain, ALL_RIGHTS);
    for (size_t word = 4; word <= 8; word += 4) check_atomics(rma, source, domain, word);
    struct target target = target_lend(source, domain, READ_WRITE);
    OK(moorage_window_open(rma, target.descriptor, &window));
    ((char *)moorage_window_mapped(window))[5] = 42;
    EXPECT(target.bytes[5] == 42);
    moorage_window_destroy(window);
    target_end(&target);
    moorage_source_destroy(source);
    moorage_rma_destroy(rma);
    moorage_domain_destroy(domain);
    moorage_transport_destroy(transport);
}

int main(void) {
    OK(moorage_device_open("sim", &device));
    OK(moorage_source_create(device, MOORAGE_KIND_HOST, &host_memory));
    over_callbacks();
    on_the_simulated_card();
    in_shared_memory();
    moorage_source_destroy(host_memory);
    moorage_device_destroy(device);
    return 0;
}
