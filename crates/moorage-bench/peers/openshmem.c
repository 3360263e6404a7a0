/* Prints the nanoseconds of one OpenSHMEM step: "alloc" or "put", and how many to time. */

#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    int allocates = strcmp(argv[1], "alloc") == 0;
    long steps = atol(argv[2]);
    shmem_init();
    long *word = shmem_malloc(sizeof(long));
    int next = (shmem_my_pe() + 1) % shmem_n_pes();
    double elapsed = 0;
    /* The first pass warms up. */
    for (int pass = 0; pass < 2; pass++) {
        shmem_barrier_all();
        double start = now();
        for (long step = 0; step < steps; step++) {
            if (allocates) {
                shmem_free(shmem_malloc(4096));
            } else {
                shmem_putmem(word, &step, sizeof step, next);
                shmem_quiet();
            }
        }
        elapsed = now() - start;
    }
    if (shmem_my_pe() == 0) printf("ns %f\n", elapsed / steps);
    shmem_finalize();
    return 0;
}
