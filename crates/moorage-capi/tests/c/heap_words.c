/* Atomics, waits and signals on three ranks: in the heap, and in globals that were made symmetric.
 * Runs on: sim ucx */

#define _GNU_SOURCE
#include "heap_ranks.h"

#include <moorage/kernel_view.h>

struct words {
    int32_t i32[3];
    uint32_t u32[3];
    int64_t i64[3];
    uint64_t u64[3];
    uint64_t signal;
    char message[40];
};

static moorage_heap *heap;
static struct {
    char before[13];
    struct words words;
    char after;
} globals = {"before", {.message = "initial"}, 'a'};

/* Works on the middle one of three words of the next rank, and the other two must stay 0. */
#define CHECK_ATOMICS(T, name, words)                                                              \
    do {                                                                                           \
        T *word = &(words)->name[1], old, top = (T)((uint64_t)1 << (8 * sizeof(T) - 1));           \
        OK(moorage_heap_atomic_##name(heap, word, MOORAGE_ATOMIC_SET, (T)-1, next_rank, NULL));    \
        const struct { uint32_t operation; T value, before; } steps[] = {                          \
            {MOORAGE_ATOMIC_ADD, 13, (T)-1},      {MOORAGE_ATOMIC_OR, top | 5, 12},                \
            {MOORAGE_ATOMIC_AND, (T)~1, top | 13}, {MOORAGE_ATOMIC_XOR, top | 6, top | 12},        \
            {MOORAGE_ATOMIC_SWAP, (T)-7, 10},     {MOORAGE_ATOMIC_FETCH, 99, (T)-7}};              \
        for (size_t at = 0; at < 6; at++) {                                                        \
            OK(moorage_heap_atomic_##name(heap, word, steps[at].operation, steps[at].value,        \
                                          next_rank, &old));                                       \
            EXPECT(old == steps[at].before);                                                       \
        }                                                                                          \
        OK(moorage_heap_compare_swap_##name(heap, word, 7, 1, next_rank, &old));                   \
        EXPECT(old == (T)-7);                                                                      \
        OK(moorage_heap_compare_swap_##name(heap, word, (T)-7, 0, next_rank, &old));               \
        OK(moorage_heap_barrier(heap));                                                            \
        for (int turn = 0; turn < 20; turn++) {                                                    \
            OK(moorage_heap_atomic_##name(heap, word, MOORAGE_ATOMIC_ADD, 1, 0, NULL));            \
        }                                                                                          \
        OK(moorage_heap_barrier(heap));                                                            \
        EXPECT(word[-1] == 0 && *word == (rank ? 0 : 60) && word[1] == 0);                         \
        OK(moorage_heap_barrier(heap));                                                            \
    } while (0)

/* The word becomes -1, which is below 5 if it is signed and above 5 if not. */
#define CHECK_WAITS(T, name, words)                                                                \
    do {                                                                                           \
        T *word = &(words)->name[0], seen = 0, minus_one = (T)-1;                                  \
        const bool low = minus_one < 5;                                                            \
        OK(moorage_heap_put(heap, word, &minus_one, sizeof(T), next_rank));                        \
        OK(moorage_heap_fence(heap));                                                              \
        OK(moorage_heap_wait_until_##name(heap, word, MOORAGE_CMP_NE, 0, -1, &seen));              \
        EXPECT(seen == minus_one);                                                                 \
        const struct { uint32_t comparison; bool with_five, with_itself; } cases[] = {             \
            {MOORAGE_CMP_EQ, false, true}, {MOORAGE_CMP_NE, true, false},                          \
            {MOORAGE_CMP_GT, !low, false}, {MOORAGE_CMP_GE, !low, true},                           \
            {MOORAGE_CMP_LT, low, false},  {MOORAGE_CMP_LE, low, true}};                           \
        for (size_t at = 0; at < 6; at++) {                                                        \
            bool holds;                                                                            \
            OK(moorage_heap_test_##name(heap, word, cases[at].comparison, 5, &holds));             \
            EXPECT(holds == cases[at].with_five);                                                  \
            EXPECT(moorage_heap_wait_until_##name(heap, word, cases[at].comparison, 5, 0, NULL) == \
                   (holds ? MOORAGE_OK : MOORAGE_TIMEOUT));                                        \
            OK(moorage_heap_test_##name(heap, word, cases[at].comparison, minus_one, &holds));     \
            EXPECT(holds == cases[at].with_itself);                                                \
        }                                                                                          \
    } while (0)

static void check_signals(struct words *words) {
    char text[40] = {0};
    snprintf(text, sizeof text, "a message from rank %zu", rank);
    OK(moorage_heap_put_with_signal(heap, words->message, text, sizeof text, &words->signal, 40,
                                    MOORAGE_ATOMIC_SET, next_rank));
    OK(moorage_heap_put_with_signal(heap, NULL, NULL, 0, &words->signal, 2, MOORAGE_ATOMIC_ADD,
                                    next_rank));
    OK(moorage_heap_wait_until_u64(heap, &words->signal, MOORAGE_CMP_EQ, 42, LONG_MS, NULL));
    snprintf(text, sizeof text, "a message from rank %zu", previous_rank);
    EXPECT(strcmp(words->message, text) == 0);

    /* Neither half of a refused call happens. */
    uint64_t elsewhere = 0;
    FAILS(moorage_heap_put_with_signal(heap, words->message, "no", 3, &elsewhere, 1,
                                       MOORAGE_ATOMIC_SET, rank), MOORAGE_INVALID, "0x");
    FAILS(moorage_heap_put_with_signal(heap, words->message + 1, text, 40, &words->signal, 1,
                                       MOORAGE_ATOMIC_SET, rank), MOORAGE_INVALID, "bounds");
    FAILS(moorage_heap_put_with_signal(heap, words->message, "no", 3, &words->signal, 1,
                                       MOORAGE_ATOMIC_XOR, rank), MOORAGE_INVALID, "a signal is");
    OK(moorage_heap_barrier(heap));
    EXPECT(strcmp(words->message, text) == 0 && words->signal == 42);
}

static void check_refusals(struct words *words) {
    int32_t old = 77, *word = &words->i32[2], *askew = (void *)((char *)words->i32 + 2);
    bool holds;
    FAILS(moorage_heap_atomic_i32(heap, word, 7, 1, 0, &old), MOORAGE_INVALID, "no MOORAGE_ATOMIC");
    FAILS(moorage_heap_atomic_i32(heap, word, MOORAGE_ATOMIC_SET, 1, 0, &old), MOORAGE_INVALID, "SWAP");
    FAILS(moorage_heap_atomic_i32(heap, word, MOORAGE_ATOMIC_ADD, 1, 3, &old), MOORAGE_INVALID, "rank");
    FAILS(moorage_heap_atomic_i32(heap, askew, MOORAGE_ATOMIC_ADD, 1, 0, &old), MOORAGE_INVALID, "i32");
    FAILS(moorage_heap_atomic_i32(NULL, word, MOORAGE_ATOMIC_ADD, 1, 0, &old), MOORAGE_INVALID, "null");
    FAILS(moorage_heap_compare_swap_i32(heap, word, 0, 1, 0, NULL), MOORAGE_INVALID, "null");
    FAILS(moorage_heap_test_i32(heap, word, 6, 1, &holds), MOORAGE_INVALID, "no MOORAGE_CMP");
    OK(moorage_heap_barrier(heap));
    EXPECT(old == 77 && *word == 0);
}

static void check_words(struct words *words) {
    CHECK_ATOMICS(int32_t, i32, words);
    CHECK_ATOMICS(uint32_t, u32, words);
    CHECK_ATOMICS(int64_t, i64, words);
    CHECK_ATOMICS(uint64_t, u64, words);
    CHECK_WAITS(int32_t, i32, words);
    CHECK_WAITS(uint32_t, u32, words);
    CHECK_WAITS(int64_t, i64, words);
    CHECK_WAITS(uint64_t, u64, words);
    check_signals(words);
    check_refusals(words);
}

static void make_globals_symmetric(void) {
    char *start = globals.before + 3, *end = &globals.after, text[8];
    size_t size = (size_t)(end - start);
    FAILS(moorage_heap_make_symmetric(heap, start, size - rank), MOORAGE_PEER, "make_symmetric");
    FAILS(moorage_heap_make_symmetric(heap, rank == 1 ? NULL : start, size), MOORAGE_PEER, "mapped");
    FAILS(moorage_heap_make_symmetric(heap, start, 0), MOORAGE_INVALID, "no range");
    OK(moorage_heap_make_symmetric(heap, start, size));
    FAILS(moorage_heap_make_symmetric(heap, end - 1, 2), MOORAGE_INVALID, "overlap");
    FAILS(moorage_heap_release(heap, start), MOORAGE_INVALID, "made symmetric");

    OK(moorage_heap_get(heap, text, globals.words.message, sizeof text, next_rank));
    EXPECT(strcmp(text, "initial") == 0);
    FAILS(moorage_heap_put(heap, end - 1, text, 2, next_rank), MOORAGE_INVALID, "bounds");
    FAILS(moorage_heap_put(heap, start - 1, text, 1, next_rank), MOORAGE_INVALID, "0x");
    OK(moorage_heap_barrier(heap));
}

/* The view agrees with moorage_heap_ptr, whichever ranks this transport maps. */
static void check_view(void *const *addresses, size_t count) {
    moorage_kernel_view view;
    EXPECT(sizeof view == 1552);
    OK(moorage_heap_kernel_view(heap, &view));
    EXPECT(view.rank == rank && view.ranks == ranks && view.segment_count == 3);
    for (size_t at = 0; at < count; at++) {
        for (size_t peer = 0; peer < ranks; peer++) {
            void *remote;
            OK(moorage_heap_ptr(heap, addresses[at], peer, &remote));
            EXPECT(moorage_kernel_view_ptr(&view, addresses[at], peer) == remote);
        }
        EXPECT(moorage_kernel_view_ptr(&view, addresses[at], rank) == addresses[at]);
        EXPECT(!moorage_kernel_view_ptr(&view, addresses[at], ranks));
    }
    EXPECT(is_over_ucx() || moorage_kernel_view_ptr(&view, addresses[0], next_rank));
    EXPECT(!moorage_kernel_view_ptr(&view, &view, rank) && !moorage_kernel_view_ptr(&view, NULL, rank));
    FAILS(moorage_heap_kernel_view(heap, NULL), MOORAGE_INVALID, "null");
}

int main(void) {
    moorage_group *group;
    void *words, *large;
    start_ranks(3);
    moorage_heap_options options = small_heap();
    options.grow_to = 8 << 20;
    OK(moorage_group_from_env_timeout(-1, &group));
    OK(moorage_heap_create(group, &options, &heap));
    moorage_group_destroy(group);
    EXPECT(moorage_heap_rank(heap) == rank && moorage_heap_ranks(heap) == 3);

    OK(moorage_heap_calloc(heap, 1, sizeof(struct words), &words));
    check_words(words);
    make_globals_symmetric();
    check_words(&globals.words);

    OK(moorage_heap_malloc(heap, 3 << 20, &large));
    check_view((void *[]){words, (char *)large + (3 << 20) - 1, &globals.words.signal}, 3);
    OK(moorage_heap_destroy(heap));
    EXPECT(strcmp(globals.before, "before") == 0 && globals.after == 'a');
    EXPECT(globals.words.signal == 42);
    end_ranks();
    return 0;
}
