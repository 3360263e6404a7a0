/* Peaks, and what holds a pool's memory.
 * Runs on: sim */

#include "expect.h"

enum { MiB = 1 << 20 };

static moorage_stats stats_of(const moorage_pool *pool) {
    moorage_stats stats = {.struct_size = sizeof stats};
    OK(moorage_pool_stats(pool, &stats));
    return stats;
}

static void of_pool(const moorage_source *source, const moorage_stream *stream) {
    moorage_pool *pool;
    moorage_buffer *lent, *busy;
    moorage_loan *loan;
    moorage_ticket *ticket;
    moorage_census *census;
    OK(moorage_pool_create(source, NULL, &pool));
    OK(moorage_pool_alloc(pool, 2 * MiB, 0, NULL, 0, &lent));
    OK(moorage_pool_alloc(pool, 4 * MiB, 0, NULL, 0, &busy));
    OK(moorage_buffer_lend(&lent, MOORAGE_ACCESS_LOCAL, &loan, &ticket));
    OK(moorage_buffer_fill(busy, 1, stream));
    moorage_buffer_free(busy);

    OK(moorage_pool_census(pool, &census));
    EXPECT(census->live == 2 * MiB && census->reserved == 6 * MiB && census->free_bytes == 0);
    EXPECT(census->stream_count == 1 && census->pending_on_streams[0].bytes == 4 * MiB);
    EXPECT(census->pending_on_streams[0].stream == moorage_stream_id(stream));
    EXPECT(census->pending_on_streams[0].raw == moorage_stream_raw(stream));
    EXPECT(census->loan_count == 1 && census->loans[0].bytes == 2 * MiB);
    EXPECT(census->loans[0].age_ns > 0 && !census->loans[0].is_left_to_peer);
    EXPECT(IS_SPARE_ZERO(census->loans[0]) && IS_SPARE_ZERO(census->pending_on_streams[0]));
    moorage_census_destroy(census);

    EXPECT(stats_of(pool).peak_live == 6 * MiB);
    OK(moorage_pool_reset_peaks(pool));
    EXPECT(stats_of(pool).peak_live == 2 * MiB);

    OK(moorage_ticket_complete(ticket));
    moorage_loan_free(loan);
    OK(moorage_stream_synchronize(stream));
    OK(moorage_pool_census(pool, &census));
    moorage_pool_destroy(pool);
    EXPECT(census->free_bytes == 6 * MiB && census->stream_count + census->loan_count == 0);
    moorage_census_destroy(census);
}

static void of_block_pool(const moorage_source *source) {
    moorage_block_pool *pool;
    moorage_buffer *block;
    moorage_census *census;
    OK(moorage_block_pool_create(source, 4096, NULL, &pool));
    OK(moorage_block_pool_acquire_on(pool, NULL, &block));
    OK(moorage_block_pool_reset_peaks(pool));
    OK(moorage_block_pool_census(pool, &census));
    EXPECT(census->live == 4096);
    moorage_census_destroy(census);
    moorage_buffer_free(block);
    moorage_block_pool_destroy(pool);
}

int main(void) {
    moorage_device *gpu;
    moorage_source *source;
    moorage_stream *stream;
    moorage_census *census;
    OK(moorage_device_open("sim", &gpu));
    OK(moorage_source_create(gpu, MOORAGE_KIND_DEVICE, &source));
    OK(moorage_stream_create(gpu, &stream));
    of_pool(source, stream);
    of_block_pool(source);
    FAILS(moorage_pool_census(NULL, &census), MOORAGE_INVALID, "pool is null");
    FAILS(moorage_pool_reset_peaks(NULL), MOORAGE_INVALID, "pool is null");
    EXPECT(moorage_stream_id(NULL) == 0);
    moorage_census_destroy(NULL);
    moorage_stream_destroy(stream);
    moorage_source_destroy(source);
    moorage_device_destroy(gpu);
    return 0;
}
