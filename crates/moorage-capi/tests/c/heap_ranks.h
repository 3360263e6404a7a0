/* Runs a program as several ranks, and makes their heaps on the transport of this run. */

#ifndef HEAP_RANKS_H
#define HEAP_RANKS_H

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

/* Reached only when something is wrong. */
#define LONG_MS 100000

static size_t rank, ranks, next_rank, previous_rank;

/* Forks, so call it before any library starts a thread. A rank that fails ends the others. */
static inline void start_ranks(size_t count) {
    char text[32];
    snprintf(text, sizeof text, "heap-test-%d", getpid());
    setenv("MOORAGE_JOB", text, 1);
    ranks = count;
    for (size_t child = 1; child < count && rank == 0; child++) {
        if (fork() == 0) rank = child;
    }
    if (rank != 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    snprintf(text, sizeof text, "%zu", ranks);
    setenv("MOORAGE_SIZE", text, 1);
    snprintf(text, sizeof text, "%zu", rank);
    setenv("MOORAGE_RANK", text, 1);
    next_rank = (rank + 1) % ranks;
    previous_rank = (rank + ranks - 1) % ranks;
}

static inline void end_ranks(void) {
    for (size_t child = 1; child < ranks && rank == 0; child++) {
        int status;
        EXPECT(wait(&status) > 0 && status == 0);
    }
}

static inline bool is_over_ucx(void) {
    const char *place = getenv("MOORAGE_TEST_PLACE");
    return place && strcmp(place, "ucx") == 0;
}

static inline moorage_heap_options small_heap(void) {
    moorage_heap_options options;
    memset(&options, 0, sizeof options);
    options.struct_size = sizeof options;
    options.transport = is_over_ucx() ? MOORAGE_TRANSPORT_UCX : MOORAGE_TRANSPORT_SHM;
    options.size = 2 << 20;
    options.timeout_ms = LONG_MS;
    return options;
}

#endif
