/* Two ranks on a symmetric heap, once in the built-in group and once over an all-gather of ours.
 * Runs on: sim */

#define _POSIX_C_SOURCE 200809L
#include "expect.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static size_t rank;

static int over_socket(void *socket, const void *mine, void *all, size_t size, const moorage_wait *wait) {
    int fd = *(int *)socket;
    if (moorage_wait_timeout_ms(wait) != 30000 || moorage_wait_progress(wait) != MOORAGE_OK) return 1;
    memcpy((char *)all + rank * size, mine, size);
    return send(fd, mine, size, 0) != (ssize_t)size ||
           recv(fd, (char *)all + (1 - rank) * size, size, MSG_WAITALL) != (ssize_t)size;
}

static void exchange(moorage_group *group) {
    moorage_heap_options options = {.struct_size = sizeof options, .size = 1 << 20, .timeout_ms = 30000};
    size_t peer = 1 - rank, size;
    moorage_heap *heap;
    void *memory, *large, *remote;
    uint64_t sent = 100 + rank, seen;
    EXPECT(moorage_group_rank(group) == rank && moorage_group_size(group) == 2);
    OK(moorage_heap_create(group, &options, &heap));
    moorage_group_destroy(group);

    OK(moorage_heap_calloc(heap, 2, sizeof(uint64_t), &memory));
    uint64_t *words = memory;
    OK(moorage_heap_put(heap, words, &sent, sizeof sent, peer));
    OK(moorage_heap_flush(heap));
    OK(moorage_heap_fetch_add(heap, words + 1, 5, peer, NULL));
    OK(moorage_heap_wait_until(heap, words + 1, 1, 5, 30000, NULL));
    OK(moorage_heap_wait_until(heap, words + 1, 5, UINT64_MAX, 30000, &seen));
    EXPECT(seen == 5 && words[0] == 100 + peer);
    OK(moorage_heap_compare_swap(heap, words + 1, 5, 6, rank, &seen));
    OK(moorage_heap_barrier(heap));
    OK(moorage_heap_ptr(heap, words + 1, peer, &remote));
    EXPECT(*(uint64_t *)remote == 6);

    OK(moorage_heap_align(heap, 0, 0, &large));
    OK(moorage_heap_put(heap, large, NULL, 0, peer));
    OK(moorage_heap_get(heap, NULL, words + 2, 0, peer));
    FAILS(moorage_heap_put(heap, words + 1, words, 16, peer), MOORAGE_INVALID, "bounds");
    FAILS(moorage_heap_get(heap, &seen, words, 8, 2), MOORAGE_INVALID, "rank");
    FAILS(moorage_heap_malloc(heap, 64 + rank, &large), MOORAGE_PEER, "rank 1");
    FAILS(moorage_heap_release(heap, rank ? (void *)&seen : memory), MOORAGE_PEER, "rank 1");
    FAILS(moorage_heap_malloc(heap, 3 << 20, &large), MOORAGE_OUT_OF_MEMORY, "every rank");
    OK(moorage_heap_grow(heap, 8 << 20));
    OK(moorage_heap_align(heap, 4096, 100, &large));
    EXPECT((uintptr_t)large % 4096 == 0);
    OK(moorage_heap_realloc(heap, memory, 3 << 20, &memory));
    OK(moorage_heap_size(heap, memory, &size));
    OK(moorage_heap_get(heap, &seen, memory, sizeof seen, peer));
    EXPECT(size == 3 << 20 && seen == sent);
    OK(moorage_heap_release(heap, memory));
    OK(moorage_heap_destroy(heap));
}

int main(void) {
    int sockets[2], status;
    char job[32];
    snprintf(job, sizeof job, "c-heap-%d", (int)getpid());
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    rank = fork() == 0;
    close(sockets[1 - rank]);
    setenv("MOORAGE_JOB", job, 1);
    setenv("MOORAGE_SIZE", "2", 1);
    setenv("MOORAGE_RANK", rank ? "1" : "0", 1);

    moorage_group *group;
    OK(moorage_group_from_env(&group));
    exchange(group);
    moorage_group_callbacks callbacks = {sizeof callbacks, rank, 2, &sockets[rank], over_socket};
    OK(moorage_group_create(&callbacks, &group));
    exchange(group);
    EXPECT(rank == 1 || (wait(&status) > 0 && status == 0));
    return 0;
}
