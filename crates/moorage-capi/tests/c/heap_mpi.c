/* Heaps on MPI's ranks. The mpi step builds the library for it, and runs it on four ranks. With an
 * argument, it leaves starting and ending MPI to the group. */

#include "expect.h"

#include <mpi.h>

enum { LONG_MS = 100000 };

static void count_ranks(moorage_group *group, uint64_t transport) {
    moorage_heap_options options = {.struct_size = sizeof options, .transport = transport, .size = 1};
    moorage_heap *heap;
    void *count;
    OK(moorage_heap_create(group, &options, &heap));
    OK(moorage_heap_calloc(heap, 1, sizeof(int32_t), &count));
    int32_t ranks = (int32_t)moorage_group_size(group);
    for (int32_t peer = 0; peer < ranks; peer++) {
        OK(moorage_heap_atomic_i32(heap, count, MOORAGE_ATOMIC_ADD, -1, (size_t)peer, NULL));
    }
    OK(moorage_heap_wait_until_i32(heap, count, MOORAGE_CMP_EQ, -ranks, LONG_MS, NULL));
    OK(moorage_heap_destroy(heap));
}

static void the_group_starts_and_ends_mpi(void) {
    moorage_group *group;
    int has_ended;
    OK(moorage_group_from_mpi_world(LONG_MS, &group));
    EXPECT(moorage_group_size(group) == 4);
    count_ranks(group, MOORAGE_TRANSPORT_UCX);
    OK(moorage_group_close(group, LONG_MS));
    moorage_group_destroy(group);
    MPI_Finalized(&has_ended);
    EXPECT(has_ended);
}

static void the_program_keeps_its_own_mpi(void) {
    moorage_group *group;
    moorage_heap *heap;
    MPI_Comm half, both;
    int rank;
    FAILS(moorage_group_from_mpi(0, LONG_MS, &group), MOORAGE_UNAVAILABLE, "initialized");
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &both);
    FAILS(moorage_group_from_mpi(MPI_Comm_c2f(both), 0, &group), MOORAGE_INVALID, "intercommunicator");
    FAILS(moorage_group_from_mpi(MPI_Comm_c2f(MPI_COMM_NULL), 0, &group), MOORAGE_INVALID, "live");
    OK(moorage_group_from_mpi(MPI_Comm_c2f(half), -1, &group));
    MPI_Comm_free(&both);
    MPI_Comm_free(&half);
    EXPECT(moorage_group_rank(group) == (size_t)rank / 2 && moorage_group_size(group) == 2);
    count_ranks(group, MOORAGE_TRANSPORT_SHM);
    count_ranks(group, MOORAGE_TRANSPORT_UCX);
    OK(moorage_group_close(group, LONG_MS));
    FAILS(moorage_heap_create(group, NULL, &heap), MOORAGE_INVALID, "closed");
    moorage_group_destroy(group);
    MPI_Finalize();
}

int main(int count, char **arguments) {
    (void)arguments;
    (count > 1 ? the_group_starts_and_ends_mpi : the_program_keeps_its_own_mpi)();
    return 0;
}
