/* Calls that take or move a buffer refuse it while a use is open, and cost it nothing. The stream is wrapped,
 * because there a use that passes for forgotten quarantines its buffer.
 * Runs on: cuda hip7 */

#define _POSIX_C_SOURCE 200809L

#include "driver.h"

enum { size = 4096 };

static moorage_pool *pool;
static moorage_stream *stream;
static moorage_loan *loan;
static moorage_ticket *ticket;

#define REFUSED(call) FAILS(call, MOORAGE_BUSY, "a use that has not ended")

static moorage_buffer *new_buffer(void) {
    moorage_buffer *buffer;
    OK(moorage_pool_alloc(pool, size, 0, NULL, 0, &buffer));
    return buffer;
}

static void begin(moorage_buffer *buffer, bool writes, moorage_use *use) {
    OK(writes ? moorage_buffer_use_on(buffer, stream, use) : moorage_buffer_read_on(buffer, stream, use));
}

static void a_buffer_is_not_taken(bool writes) {
    moorage_buffer *buffer = new_buffer(), *const original = buffer, *parts[2];
    moorage_frozen *frozen;
    moorage_use use;
    begin(buffer, writes, &use);
    REFUSED(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    REFUSED(moorage_buffer_try_lend(&buffer, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    REFUSED(moorage_buffer_freeze(&buffer, &frozen));
    REFUSED(moorage_buffer_split(&buffer, size / 2, parts, 2, NULL));
    REFUSED(moorage_buffer_split_at(&buffer, size / 2, parts));
    EXPECT(buffer == original);
    OK(moorage_use_end(&use));

    OK(moorage_buffer_split(&buffer, size / 2, parts, 2, NULL));
    begin(parts[1], writes, &use);
    FAILS(moorage_buffer_join(parts, 2, &buffer), MOORAGE_BUSY, "parts[1] has a use");
    OK(moorage_use_end(&use));
    OK(moorage_buffer_join(parts, 2, &buffer));
    OK(moorage_buffer_wait(buffer));
    moorage_buffer_free(buffer);
}

static void a_batch_may_only_read_beside_a_read(bool writes) {
    moorage_buffer *used = new_buffer(), *other = new_buffer();
    const moorage_buffer *used_source = used, *other_source = other;
    const moorage_batch writing = {sizeof writing, NULL, 0, &used, 1};
    const moorage_batch reading = {sizeof reading, &used_source, 1, NULL, 0};
    moorage_batch_loan *lent;
    moorage_batch_use *batch_use;
    moorage_use use;
    begin(used, writes, &use);
    REFUSED(moorage_batch_use_on(&writing, stream, &batch_use));
    REFUSED(moorage_batch_lend(&writing, MOORAGE_ACCESS_LOCAL, &lent, &ticket));
    REFUSED(moorage_buffer_copy_batch(&used, &other_source, 1, stream));
    if (writes) {
        FAILS(moorage_batch_use_on(&reading, stream, &batch_use), MOORAGE_BUSY, "read[0] has a use");
        REFUSED(moorage_batch_try_lend(&reading, MOORAGE_ACCESS_LOCAL, &lent, &ticket));
        REFUSED(moorage_buffer_copy_batch(&other, &used_source, 1, stream));
    } else {
        OK(moorage_batch_use_on(&reading, stream, &batch_use));
        OK(moorage_buffer_copy_batch(&other, &used_source, 1, stream));
        OK(moorage_batch_use_end(&batch_use));
    }
    OK(moorage_use_end(&use));

    OK(moorage_batch_use_on(&writing, stream, &batch_use));
    REFUSED(moorage_buffer_lend(&used, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    OK(moorage_batch_use_end(&batch_use));
    OK(moorage_buffer_wait(used));
    moorage_buffer_free(used);
    moorage_buffer_free(other);
}

static void copies_with_an_import_are_refused(const moorage_source *source) {
    moorage_pool_options options = {.struct_size = sizeof options, .flags = MOORAGE_POOL_SHAREABLE};
    moorage_pool *shareable;
    moorage_buffer *shared, *used = new_buffer();
    moorage_descriptor *descriptor;
    moorage_import *imported;
    moorage_use use;
    OK(moorage_pool_create(source, &options, &shareable));
    OK(moorage_pool_alloc(shareable, size, 0, NULL, 0, &shared));
    OK(moorage_buffer_lend(&shared, MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE, &loan, &ticket));
    OK(moorage_loan_descriptor(loan, &descriptor));
    OK(moorage_import_open(descriptor, source, -1, &imported));

    begin(used, true, &use);
    REFUSED(moorage_buffer_copy_from_import(used, 0, imported, 0, size, stream));
    REFUSED(moorage_buffer_copy_to_import(imported, 0, used, 0, size, stream));
    OK(moorage_use_end(&use));
    OK(moorage_buffer_copy_to_import(imported, 0, used, 0, size, stream));

    moorage_import_destroy(imported);
    moorage_descriptor_destroy(descriptor);
    OK(moorage_ticket_complete(ticket));
    moorage_loan_free(loan);
    moorage_buffer_free(used);
    moorage_pool_destroy(shareable);
}

static void begin_use_needs_no_end(void) {
    moorage_buffer *buffer = new_buffer();
    OK(moorage_buffer_begin_use(buffer, stream));
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    OK(moorage_ticket_complete(ticket));
    moorage_loan_free(loan);
}

int main(void) {
    moorage_device *gpu;
    moorage_source *source;
    moorage_stats stats = {.struct_size = sizeof stats};
    gpu_set_device(0);
    void *raw = gpu_stream_create();
    OK(moorage_device_open(gpu_name(0), &gpu));
    OK(moorage_stream_wrap(gpu, raw, &stream));
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_pool_create(source, NULL, &pool));

    for (int writes = 0; writes < 2; writes++) {
        a_buffer_is_not_taken(writes);
        a_batch_may_only_read_beside_a_read(writes);
    }
    /* On HIP no process can import its own memory. */
    if (!gpu_is_hip()) copies_with_an_import_are_refused(source);
    begin_use_needs_no_end();

    OK(moorage_stream_synchronize(stream));
    OK(moorage_pool_trim(pool, NULL));
    OK(moorage_pool_stats(pool, &stats));
    EXPECT(stats.quarantined == 0 && stats.live == 0);
    moorage_pool_destroy(pool);
    moorage_source_destroy(source);
    moorage_stream_destroy(stream);
    gpu_stream_destroy(raw);
    moorage_device_destroy(gpu);
    return 0;
}
