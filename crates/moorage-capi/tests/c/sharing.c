/* Two processes: one imports the other's loans, and each maps the other's part.
 * Runs on: sim cuda hip7 */

#define _GNU_SOURCE

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

enum { size = 4096, for_ever = -1 };

static int line;
static moorage_device *gpu;
static moorage_stream *stream;

/* One message, with a file if that is not -1. */
static void tell(const void *data, size_t bytes, int file) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof file)] = {0};
    struct iovec piece = {(void *)data, bytes};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    if (file != -1) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &file, sizeof file);
    }
    EXPECT(sendmsg(line, &message, 0) == (ssize_t)bytes);
}

static size_t hear(void *data, size_t capacity, int *file) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *file)];
    struct iovec piece = {data, capacity};
    struct msghdr message = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    const ssize_t bytes = recvmsg(line, &message, 0);
    EXPECT(bytes > 0);
    if (CMSG_FIRSTHDR(&message)) memcpy(file, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof *file);
    return (size_t)bytes;
}

static void meet(void) {
    char byte = 0;
    int none;
    tell(&byte, 1, -1);
    hear(&byte, 1, &none);
}

static moorage_pool *pool_of(uint32_t kind, uint64_t flags) {
    moorage_pool_options options = {.struct_size = sizeof options, .flags = flags};
    moorage_source *source;
    moorage_pool *pool;
    OK(moorage_source_create(gpu, kind, &source));
    OK(moorage_pool_create(source, &options, &pool));
    moorage_source_destroy(source);
    return pool;
}

static void owner(uint32_t kind) {
    moorage_pool *pool = pool_of(kind, MOORAGE_POOL_SHAREABLE);
    moorage_buffer *buffer;
    moorage_loan *loan;
    moorage_ticket *ticket;
    moorage_descriptor *descriptor;
    char wire[512], text[12];
    size_t length;
    OK(moorage_pool_alloc(pool, size, 0, NULL, 0, &buffer));
    OK(moorage_buffer_upload(buffer, 0, "ask ", 4, stream));
    OK(moorage_buffer_lend(&buffer, MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE, &loan, &ticket));
    OK(moorage_loan_descriptor(loan, &descriptor));
    OK(moorage_descriptor_write(descriptor, wire, sizeof wire, &length));
    tell(wire, length, -1);

    meet(); /* It is imported. */
    OK(moorage_ticket_complete(ticket));
    EXPECT(moorage_loan_mappings(loan) == 1);
    FAILS(moorage_loan_wait(&loan, 0, &buffer), MOORAGE_TIMEOUT, "");
    meet();
    OK(moorage_loan_wait(&loan, for_ever, &buffer));
    OK(moorage_buffer_download(buffer, 0, text, sizeof text, stream));
    EXPECT(memcmp(text, "ask and ask ", sizeof text) == 0);
    meet();
    moorage_descriptor_destroy(descriptor);
    moorage_buffer_free(buffer);
    moorage_pool_destroy(pool);
}

static void importer(uint32_t kind) {
    moorage_pool *pool = pool_of(kind, 0);
    const moorage_stream *unless_on_host = kind == MOORAGE_KIND_HOST ? NULL : stream;
    moorage_source *source;
    moorage_descriptor *descriptor;
    moorage_import *import;
    moorage_buffer *local;
    moorage_fence *fence;
    char wire[512], text[4];
    int none;
    bool is_gone;
    OK(moorage_source_create(gpu, kind, &source));
    OK(moorage_descriptor_parse(wire, hear(wire, sizeof wire, &none), &descriptor));
    OK(moorage_import_open(descriptor, source, for_ever, &import));
    OK(moorage_import_is_owner_gone(import, &is_gone));
    EXPECT(!is_gone && moorage_import_size(import) == size);
    EXPECT(moorage_import_access(import) == (MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE));
    meet();

    OK(moorage_import_download(import, 0, text, 4, unless_on_host));
    OK(moorage_import_upload(import, 4, "and ", 4, unless_on_host));
    EXPECT(memcmp(text, "ask ", 4) == 0);
    FAILS(moorage_import_upload(import, size - 1, text, 2, stream), MOORAGE_INVALID, "bounds");
    if (kind == MOORAGE_KIND_HOST) {
        EXPECT(memcmp(moorage_import_address(import), "ask and ", 8) == 0);
    } else {
        FAILS(moorage_import_download(import, 0, text, 4, NULL), MOORAGE_UNSUPPORTED, "cannot reach");
    }
    OK(moorage_pool_alloc(pool, 8, 0, NULL, 0, &local));
    FAILS(moorage_buffer_copy_from_import(local, 0, import, SIZE_MAX, 2, stream), MOORAGE_INVALID, "bounds");
    OK(moorage_buffer_copy_from_import(local, 2, import, 0, 4, stream));
    OK(moorage_buffer_copy_to_import(import, 8, local, 2, 4, stream));
    OK(moorage_import_wait(import));

    OK(moorage_buffer_fill(local, 0, stream));
    OK(moorage_stream_fence(stream, &fence));
    OK(moorage_import_hold_until(import, fence));
    meet();
    moorage_import_destroy(import);
    OK(moorage_fence_wait(fence, 0));
    FAILS(moorage_import_open(descriptor, source, for_ever, &import), MOORAGE_INVALID, "ended");
    meet();
    moorage_fence_destroy(fence);
    moorage_buffer_free(local);
    moorage_descriptor_destroy(descriptor);
    moorage_source_destroy(source);
    moorage_pool_destroy(pool);
}

/* Copies a byte to or from any address of a device, through a buffer that adopts it for the moment. */
static void copy_byte(const moorage_device *device, void *address, char *byte, bool writes) {
    moorage_adoption memory = {.struct_size = sizeof memory, .device = device, .address = address, .size = 1,
        .kind = device == gpu ? MOORAGE_KIND_DEVICE : MOORAGE_KIND_HOST};
    moorage_buffer *buffer;
    OK(moorage_buffer_adopt(&memory, NULL, &buffer));
    OK(writes ? moorage_buffer_upload(buffer, 0, byte, 1, stream)
              : moorage_buffer_download(buffer, 0, byte, 1, stream));
    moorage_buffer_free(buffer);
    OK(moorage_collect(NULL));
}

static void ranks(const moorage_device *device, uint32_t how, size_t rank) {
    moorage_shared_memory *memory;
    moorage_export ours, theirs;
    void *peer;
    size_t part;
    char byte = (char)('a' + rank);
    int file = -1;
    OK(moorage_shared_memory_granularity(device, how, &part));
    FAILS(moorage_shared_memory_create(device, 7, part, rank, 2, &memory), MOORAGE_INVALID, "MOORAGE_SHARE");
    FAILS(moorage_shared_memory_create(device, how, part, 2, 2, &memory), MOORAGE_INVALID, "rank");
    OK(moorage_shared_memory_create(device, how, part, rank, 2, &memory));
    copy_byte(device, moorage_shared_memory_address(memory), &byte, true);
    OK(moorage_shared_memory_export(memory, &ours));
    EXPECT((ours.file != -1) == (how == MOORAGE_SHARE_FILE) && IS_SPARE_ZERO(ours));
    tell(&ours, sizeof ours, ours.file);
    hear(&theirs, sizeof theirs, &file);
    theirs.file = file;

    FAILS(moorage_shared_memory_attach(memory, &ours, &peer), MOORAGE_INVALID, "rank");
    theirs.size *= 2;
    FAILS(moorage_shared_memory_attach(memory, &theirs, &peer), MOORAGE_INVALID, "bytes");
    theirs.size /= 2;
    theirs.spare[3] = 1;
    FAILS(moorage_shared_memory_attach(memory, &theirs, &peer), MOORAGE_INVALID, "does not know");
    theirs.spare[3] = 0;
    OK(moorage_shared_memory_attach(memory, &theirs, &peer));
    FAILS(moorage_shared_memory_attach(memory, &theirs, &peer), MOORAGE_INVALID, "before");
    if (file != -1) EXPECT(!close(file) && !close(ours.file));
    copy_byte(device, peer, &byte, false);
    EXPECT(byte == (char)('b' - rank));
    OK(moorage_shared_memory_detach(memory));
    meet();
    moorage_shared_memory_destroy(memory);
}

int main(void) {
    moorage_device *host;
    int ends[2], status;
    EXPECT(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    const pid_t child = fork();
    const size_t rank = child == 0;
    EXPECT(child != -1 && !close(ends[!rank]));
    line = ends[rank];
    OK(moorage_device_open(NULL, &gpu));
    OK(moorage_device_open("host", &host));
    OK(moorage_stream_create(gpu, &stream));

    (rank ? importer : owner)(MOORAGE_KIND_HOST);
    (rank ? importer : owner)(MOORAGE_KIND_DEVICE);
    ranks(host, MOORAGE_SHARE_FILE, rank);
    ranks(host, MOORAGE_SHARE_HANDLE, rank);
    ranks(gpu, MOORAGE_SHARE_FILE, rank);
    if (strcmp(moorage_device_name(gpu), "sim") != 0) ranks(gpu, MOORAGE_SHARE_HANDLE, rank);

    moorage_stream_destroy(stream);
    moorage_device_destroy(host);
    moorage_device_destroy(gpu);
    EXPECT(rank || (waitpid(child, &status, 0) == child && status == 0));
    return 0;
}
