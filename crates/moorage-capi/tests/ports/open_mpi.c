/* Open MPI's OpenSHMEM layer on Moorage: its sshmem/ucx component, with a segment on the transport's own
 * UCX context and a shadow allocator inside that, and small programs on top. Runs on: sim ucx */

#define _GNU_SOURCE
#include "heap_ranks.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <ucp/api/ucp.h>

enum { PES = 4 };

/* The transport layer owns the context, and the segment is mapped on that. */

#define UCX_CALL(function) (*(__typeof__(function) **)ucx_symbol(#function))

static void *ucx_symbol(const char *name) {
    static void *symbol;
    const char *file = getenv("MOORAGE_UCX_LIBRARY");
    EXPECT((symbol = dlsym(dlopen(file ? file : "libucp.so.0", RTLD_NOW), name)));
    return &symbol;
}

static ucp_context_h ucp_context;
static moorage_heap *memheap;

/* The linker's bounds of the program's globals. */
extern char __data_start[], _end[];

/* A component's query: the host must be there, and what is absent says why. */
static void query_components(void) {
    moorage_survey *survey;
    uint32_t priority = 0;
    OK(moorage_device_survey(&survey));
    for (size_t at = 0; at < moorage_survey_count(survey); at++) {
        moorage_probe probe = {.struct_size = sizeof probe};
        OK(moorage_survey_probe(survey, at, &probe));
        EXPECT((probe.status == MOORAGE_OK) == (probe.reason[0] == 0));
        if (strcmp(probe.name, "host") == 0) priority = probe.priority;
    }
    moorage_survey_destroy(survey);
    EXPECT(priority > 0);
}

static void shmem_init(void) {
    /* Open MPI's size, and OpenSHMEM's patience. */
    moorage_heap_options options = {.struct_size = sizeof options, .timeout_ms = -1};
    options.size = getenv("SHMEM_SYMMETRIC_SIZE") ? 0 : 256 << 20;
    moorage_ucx *worker = NULL;
    moorage_group *world;
    if (is_over_ucx()) {
        ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                               .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
                               .mt_workers_shared = 1};
        EXPECT(!UCX_CALL(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &ucp_context));
        OK(moorage_ucx_wrap(ucp_context, &worker));
        options.ucx = worker;
    }
    OK(moorage_group_from_env_timeout(-1, &world));
    OK(moorage_heap_create(world, &options, &memheap));
    OK(moorage_heap_make_symmetric(memheap, __data_start, (size_t)(_end - __data_start)));
    moorage_group_destroy(world);
    moorage_ucx_destroy(worker);
}

static void shmem_finalize(void) {
    OK(moorage_heap_destroy(memheap));
    if (ucp_context) UCX_CALL(ucp_cleanup)(ucp_context);
}

/* A hinted segment has an allocator of its own, whose books lie outside it and count 8-byte words. */

typedef struct {
    uint64_t *base;
    size_t size;
    moorage_range *shadow_allocator;
} segment;

static int segment_create(segment *it, size_t size) {
    void *base;
    moorage_status status = moorage_heap_malloc(memheap, size, &base);
    if (status == MOORAGE_OK) *it = (segment){base, size, NULL};
    return status;
}

static void segment_unlink(segment *it) {
    moorage_range_destroy(it->shadow_allocator);
    OK(moorage_heap_release(memheap, it->base));
}

static int segment_realloc(segment *it, size_t size, uint64_t *old, uint64_t **result) {
    unsigned count = size == 0 ? 1 : (unsigned)((size + 7) / 8), index;
    int inplace = 1, status;
    if (!it->shadow_allocator) OK(moorage_range_create(it->size / 8, &it->shadow_allocator));
    unsigned old_index = old ? (unsigned)(old - it->base) : 0;
    status = old ? moorage_range_realloc_index(it->shadow_allocator, count, old_index, &index, &inplace)
                 : moorage_range_alloc_index(it->shadow_allocator, count, &index);
    if (status != MOORAGE_OK) return status;
    *result = it->base + index;
    if (!inplace) {
        uint64_t old_count;
        OK(moorage_range_size(it->shadow_allocator, old_index, &old_count));
        memcpy(*result, old, 8 * (old_count < count ? old_count : count));
        OK(moorage_range_release(it->shadow_allocator, old_index));
    }
    return MOORAGE_OK;
}

static int segment_free(segment *it, uint64_t *block) {
    return block ? moorage_range_release(it->shadow_allocator, (uint64_t)(block - it->base)) : MOORAGE_OK;
}

/* The part of shmem.h that the programs below use. */

static void shmem_barrier_all(void) { OK(moorage_heap_barrier(memheap)); }
static void shmem_fence(void) { OK(moorage_heap_fence(memheap)); }
static void shmem_quiet(void) { OK(moorage_heap_flush(memheap)); }
static void shmem_free(void *block) { OK(moorage_heap_release(memheap, block)); }

static void *shmem_calloc(size_t count, size_t size) {
    void *block = NULL;
    moorage_heap_calloc(memheap, count, size, &block);
    return block;
}

static void shmem_int_p(int *target, int value, size_t pe) {
    OK(moorage_heap_put(memheap, target, &value, sizeof value, pe));
}

static long shmem_long_g(const long *source, size_t pe) {
    long value;
    OK(moorage_heap_get(memheap, &value, source, sizeof value, pe));
    return value;
}

static void shmem_int_wait_until(int *word, int comparison, int value) {
    OK(moorage_heap_wait_until_i32(memheap, word, (uint32_t)comparison, value, -1, NULL));
}

static int shmem_int_atomic_compare_swap(int *word, int expected, int value, size_t pe) {
    OK(moorage_heap_compare_swap_i32(memheap, word, expected, value, pe, &value));
    return value;
}

static void hinted_allocations_are_symmetric(void) {
    segment hinted, refused;
    uint64_t *first, *second, *moved, *unchanged = NULL, mark = 100 + rank;
    EXPECT(segment_create(&refused, 1 << 30) == MOORAGE_OUT_OF_MEMORY);
    EXPECT(strstr(moorage_last_error(), "SHMEM_SYMMETRIC_SIZE"));
    OK(segment_create(&hinted, 1024));
    OK(segment_realloc(&hinted, 32, NULL, &first));
    OK(segment_realloc(&hinted, 0, NULL, &second));
    OK(moorage_heap_put(memheap, first + 3, &mark, 8, next_rank));
    shmem_barrier_all();

    /* Four words is also the index of `second`, so swapped arguments would succeed on that block. */
    EXPECT(second - hinted.base == 4);
    OK(segment_realloc(&hinted, 32, first, &moved));
    EXPECT(moved == first);
    OK(segment_realloc(&hinted, 64, second, &moved));
    EXPECT(moved == second);
    OK(segment_realloc(&hinted, 40, first, &moved));
    EXPECT(moved != first && moved[3] == 100 + previous_rank);
    EXPECT(segment_realloc(&hinted, 1024, moved, &unchanged) == MOORAGE_OUT_OF_MEMORY && !unchanged);
    shmem_barrier_all();
    EXPECT(shmem_long_g((long *)moved + 3, next_rank) == (long)mark);

    EXPECT(segment_free(&hinted, first) == MOORAGE_INVALID);
    OK(segment_free(&hinted, NULL) | segment_free(&hinted, second) | segment_free(&hinted, moved));
    EXPECT(moorage_range_allocated(hinted.shadow_allocator) == 0);
    segment_unlink(&hinted);
}

/* A token goes round in a global that starts at -1, which is not "at least 0". */
static void pass_a_token(void) {
    static int token = -1;
    for (int lap = 0; lap < 3; lap++) {
        int mine = lap * PES + (int)rank;
        if (mine > 0) shmem_int_wait_until(&token, MOORAGE_CMP_GE, mine - 1);
        EXPECT(token == mine - 1);
        shmem_int_p(&token, mine, next_rank);
        shmem_quiet();
    }
    shmem_barrier_all();
}

/* A lock of compare-and-swap guards a plain get and put. */
static void count_under_a_lock(void) {
    static int lock;
    static long count;
    for (int turn = 0; turn < 5; turn++) {
        while (shmem_int_atomic_compare_swap(&lock, 0, 1 + (int)rank, 0) != 0) sched_yield();
        long later = shmem_long_g(&count, 1) + 1;
        OK(moorage_heap_put(memheap, &count, &later, sizeof later, 1));
        shmem_quiet();
        OK(moorage_heap_atomic_i32(memheap, &lock, MOORAGE_ATOMIC_SET, 0, 0, NULL));
    }
    shmem_barrier_all();
    EXPECT(shmem_long_g(&count, 1) == 5 * PES);
}

/* RandomAccess. Each rank also works out what its own part of the table must come to. */
static void update_at_random(void) {
    enum { WORDS = 16, UPDATES = 50 };
    uint64_t *table = shmem_calloc(WORDS, sizeof *table), expected[WORDS] = {0};
    for (size_t pe = 0; pe < PES; pe++) {
        uint64_t random = pe + 1;
        for (int update = 0; update < UPDATES; update++) {
            random = random * 6364136223846793005u + 1442695040888963407u;
            size_t owner = (random >> 40) % PES, at = (random >> 50) % WORDS;
            if (owner == rank) expected[at] ^= random;
            if (pe != rank) continue;
            OK(moorage_heap_atomic_u64(memheap, &table[at], MOORAGE_ATOMIC_XOR, random, owner, NULL));
        }
    }
    shmem_barrier_all();
    EXPECT(memcmp(table, expected, sizeof expected) == 0);
    shmem_free(table);
}

/* A transpose's all-to-all: puts that do not block, one fence, and a flag for each. */
static void exchange_blocks(void) {
    enum { BLOCK = 5000 };
    static int arrived[PES];
    long *sent = shmem_calloc(PES * BLOCK, sizeof(long));
    long *received = shmem_calloc(PES * BLOCK, sizeof(long));
    for (size_t at = 0; at < PES * BLOCK; at++) sent[at] = (long)(at * PES + rank);
    for (size_t pe = 0; pe < PES; pe++) {
        OK(moorage_heap_start_put(memheap, received + rank * BLOCK, sent + pe * BLOCK,
                                  BLOCK * sizeof(long), pe));
    }
    shmem_fence();
    for (size_t pe = 0; pe < PES; pe++) shmem_int_p(&arrived[rank], INT_MIN, pe);
    shmem_quiet();
    for (size_t pe = 0; pe < PES; pe++) {
        shmem_int_wait_until(&arrived[pe], MOORAGE_CMP_LT, 0);
        for (size_t at = 0; at < BLOCK; at++) {
            EXPECT(received[pe * BLOCK + at] == (long)((rank * BLOCK + at) * PES + pe));
        }
    }
    shmem_free(received);
    shmem_free(sent);
}

/* A pipeline on a second thread, with signals, while the first allocates and frees. */

enum { ROWS = 20 };
static long edges[ROWS];
static uint64_t rows_arrived;

static void *sweep(void *unused) {
    for (uint64_t row = 0; row < ROWS; row++) {
        if (rank > 0) OK(moorage_heap_wait_until_u64(memheap, &rows_arrived, MOORAGE_CMP_GT, row, -1, NULL));
        long edge = (rank > 0 ? edges[row] : 0) + (long)row;
        OK(moorage_heap_put_with_signal(memheap, &edges[row], &edge, sizeof edge, &rows_arrived, 1,
                                        MOORAGE_ATOMIC_ADD, next_rank));
    }
    return unused;
}

static void sweep_beside_collectives(void) {
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, sweep, NULL));
    for (int turn = 0; turn < ROWS; turn++) shmem_free(shmem_calloc(1, 1000));
    /* The thread may end before its peers, which still need this rank's help. */
    OK(moorage_heap_wait_until_u64(memheap, &rows_arrived, MOORAGE_CMP_EQ, ROWS, -1, NULL));
    EXPECT(!pthread_join(thread, NULL));
    shmem_barrier_all();
    EXPECT(shmem_long_g(&edges[ROWS - 1], 0) == PES * (ROWS - 1));
}

int main(void) {
    setenv("SHMEM_SYMMETRIC_SIZE", "3.5M", 1);
    start_ranks(PES);
    /* It loads every driver that is installed, which valgrind's run could not bear. */
    if (is_over_ucx() && rank == 0) query_components();
    shmem_init();
    EXPECT(moorage_heap_capacity(memheap) == 4 << 20);
    hinted_allocations_are_symmetric();
    pass_a_token();
    count_under_a_lock();
    update_at_random();
    exchange_blocks();
    sweep_beside_collectives();
    EXPECT(moorage_heap_allocated(memheap) == 0);
    shmem_finalize();
    end_ranks();
    return 0;
}
