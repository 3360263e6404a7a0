/* UCX's workers: their drivers, their memory, a context of the program's own, and links.
 * Runs on: ucx */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "rma_checks.h"

enum { ALL_RIGHTS = READ_WRITE | MOORAGE_ACCESS_ATOMIC, MESSAGE = 1 << 16 };

static moorage_source *host_memory;

static moorage_ucx *open_with(uint64_t flags) {
    moorage_ucx_options options = {.struct_size = sizeof options, .flags = flags};
    moorage_ucx *ucx;
    OK(moorage_ucx_open(&options, &ucx));
    return ucx;
}

static moorage_rma *connect_to(const moorage_ucx *from, const moorage_ucx *to) {
    const void *address;
    size_t size;
    moorage_rma *rma;
    OK(moorage_ucx_address(to, &address, &size));
    OK(moorage_ucx_connect(from, address, size, &rma));
    return rma;
}

static void bad_options_are_refused(void) {
    moorage_ucx_options options = {.struct_size = sizeof options, .flags = 16};
    moorage_ucx *ucx;
    moorage_link *link;
    moorage_wakeups *wakeups;
    moorage_rma *rma;
    FAILS(moorage_ucx_open(&options, &ucx), MOORAGE_INVALID, "flags");
    options.flags = 0, options.progress_pause_us = 5;
    FAILS(moorage_ucx_open(&options, &ucx), MOORAGE_INVALID, "PROGRESS_THREAD");
    FAILS(moorage_ucx_wrap(NULL, &ucx), MOORAGE_INVALID, "null");
    OK(moorage_ucx_open(NULL, &ucx));
    EXPECT(moorage_link_create(ucx, &link) == MOORAGE_UNSUPPORTED);
    EXPECT(moorage_wakeups_create(ucx, &wakeups) == MOORAGE_UNSUPPORTED && moorage_wakeups_fd(NULL) == -1);
    FAILS(moorage_ucx_connect(ucx, NULL, 0, &rma), MOORAGE_INVALID, "empty");
    moorage_ucx_destroy(ucx);
}

static void a_thread_serves_the_workers_own_memory(void) {
    moorage_ucx *server = open_with(MOORAGE_UCX_PROGRESS_THREAD), *client = open_with(0);
    moorage_rma *rma = connect_to(client, server);
    moorage_domain *domain;
    moorage_source *exposed, *local;
    OK(moorage_ucx_domain(server, &domain));
    OK(moorage_ucx_source(server, ALL_RIGHTS, &exposed));
    OK(moorage_ucx_source(server, MOORAGE_ACCESS_LOCAL, &local));
    moorage_ucx_destroy(server);
    moorage_ucx_destroy(client);
    EXPECT(strcmp(moorage_rma_domain_name(rma), "ucx") == 0);
    check_rma(rma, exposed, domain, ALL_RIGHTS);
    check_rma(rma, local, domain, READ_WRITE);
    check_rma(rma, host_memory, domain, ALL_RIGHTS);
    for (size_t word = 4; word <= 8; word += 4) check_atomics(rma, host_memory, domain, word);
    moorage_source_destroy(exposed);
    moorage_source_destroy(local);
    moorage_domain_destroy(domain);
    moorage_rma_destroy(rma);
}

/* The server is driven by an event loop, or else by bare calls. */
static void a_server_without_a_thread_is_driven(bool by_wakeups) {
    moorage_ucx *server = open_with(by_wakeups ? MOORAGE_UCX_WAKEUPS : 0), *client = open_with(0);
    moorage_rma *rma = connect_to(client, server);
    moorage_wakeups *wakeups = NULL;
    moorage_domain *domain;
    moorage_transfer *transfer;
    unsigned char local[BLOCKS][BLOCK] = {{0}};
    moorage_span spans[BLOCKS];
    bool is_complete = false;
    if (by_wakeups) OK(moorage_wakeups_create(server, &wakeups));
    OK(moorage_ucx_domain(server, &domain));
    struct target target = target_lend(host_memory, domain, READ_WRITE);
    moorage_list_descriptor *list = list_of(&target, MOORAGE_ACCESS_READ);
    for (int at = 0; at < BLOCKS; at++) spans[at] = (moorage_span){.address = local[at], .size = BLOCK};
    OK(moorage_rma_get(rma, list, spans, BLOCKS, NULL, &transfer));
    while (!is_complete) {
        struct pollfd file = {.fd = moorage_wakeups_fd(wakeups), .events = POLLIN};
        if (!by_wakeups) OK(moorage_ucx_progress(server));
        else if (poll(&file, 1, 1) == 1) OK(moorage_wakeups_serve(wakeups));
        OK(moorage_transfer_poll(transfer, &is_complete));
    }
    EXPECT(local[0][0] == 3 && local[2][BLOCK - 1] == 1);
    moorage_transfer_destroy(transfer);
    moorage_list_descriptor_destroy(list);
    target_end(&target);
    moorage_wakeups_destroy(wakeups);
    moorage_domain_destroy(domain);
    moorage_rma_destroy(rma);
    moorage_ucx_destroy(server);
    moorage_ucx_destroy(client);
}

#define UCX_CALL(function) (*(__typeof__(function) **)ucx_symbol(#function))

static void *ucx_symbol(const char *name) {
    static void *symbol;
    const char *file = getenv("MOORAGE_UCX_LIBRARY");
    EXPECT((symbol = dlsym(dlopen(file ? file : "libucp.so.0", RTLD_NOW), name)));
    return &symbol;
}

static void a_worker_runs_on_the_programs_context(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO64, .mt_workers_shared = 1};
    ucp_context_h context;
    moorage_ucx *ucx;
    moorage_domain *domain;
    const char *version;
    OK(moorage_ucx_version(&version));
    EXPECT(strcmp(version, UCX_CALL(ucp_get_version_string)()) == 0);
    EXPECT(UCX_CALL(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &context) == UCS_OK);
    OK(moorage_ucx_wrap(context, &ucx));
    OK(moorage_ucx_domain(ucx, &domain));
    moorage_rma *rma = connect_to(ucx, ucx);
    check_rma(rma, host_memory, domain, ALL_RIGHTS);
    moorage_rma_destroy(rma);
    moorage_domain_destroy(domain);
    OK(moorage_domain_ucx(context, &domain));
    rma = connect_to(ucx, ucx);
    check_rma(rma, host_memory, domain, READ_WRITE);
    moorage_rma_destroy(rma);
    moorage_domain_destroy(domain);
    moorage_ucx_destroy(ucx);
    UCX_CALL(ucp_cleanup)(context);
}

static moorage_rma *swap_addresses(const moorage_link *link, int socket) {
    static char theirs[MESSAGE];
    const void *ours;
    size_t size;
    moorage_rma *rma;
    OK(moorage_link_address(link, &ours, &size));
    EXPECT(write(socket, ours, size) == (ssize_t)size);
    ssize_t got = read(socket, theirs, sizeof theirs);
    EXPECT(got > 0 && moorage_link_connect(link, theirs, (size_t)got - 1, &rma) == MOORAGE_INVALID);
    OK(moorage_link_connect(link, theirs, (size_t)got, &rma));
    return rma;
}

/* Writes to the loan that it is sent, says so, and waits to be killed. */
static void be_the_peer(int socket) {
    char wire[4096], text[] = "peer";
    moorage_span from = {.address = text, .size = sizeof text};
    moorage_link *link;
    moorage_descriptor *descriptor;
    moorage_window *window;
    OK(moorage_link_create(open_with(MOORAGE_UCX_SURVIVE_TCP_RESETS | MOORAGE_UCX_PROGRESS_THREAD), &link));
    moorage_rma *rma = swap_addresses(link, socket);
    OK(moorage_descriptor_parse(wire, (size_t)read(socket, wire, sizeof wire), &descriptor));
    OK(moorage_window_open(rma, descriptor, &window));
    OK(moorage_window_put(window, &from, 0));
    OK(moorage_window_flush(window, LONG_MS));
    EXPECT(write(socket, "", 1) == 1 && read(socket, wire, 1) < 0);
}

static void a_link_is_cut_once_its_peer_has_stopped(pid_t peer, int socket) {
    moorage_ucx *ucx = open_with(MOORAGE_UCX_SURVIVE_TCP_RESETS | MOORAGE_UCX_PROGRESS_THREAD);
    moorage_link *link;
    moorage_domain *domain;
    char wire[4096];
    size_t size;
    OK(moorage_link_create(ucx, &link));
    OK(moorage_ucx_domain(ucx, &domain));
    moorage_rma *rma = swap_addresses(link, socket);
    struct target target = target_lend(host_memory, domain, MOORAGE_ACCESS_WRITE);
    OK(moorage_descriptor_write(target.descriptor, wire, sizeof wire, &size));
    EXPECT(write(socket, wire, size) == (ssize_t)size && read(socket, wire, 1) == 1);
    EXPECT(strcmp((char *)target.bytes, "peer") == 0);

    if (strcmp(getenv("UCX_TLS"), "tcp") != 0) FAILS(moorage_link_disconnect(link, 1), MOORAGE_TIMEOUT, "process");
    EXPECT(!kill(peer, SIGKILL) && waitpid(peer, NULL, 0) == peer);
    OK(moorage_link_disconnect(link, LONG_MS));
    target_end(&target);
    moorage_rma_destroy(rma);
    moorage_link_destroy(link);
    moorage_domain_destroy(domain);
    moorage_ucx_destroy(ucx);
}

int main(void) {
    moorage_device *host;
    int sockets[2];
    /* Before Moorage is used, since a child may only destroy what it inherits. */
    EXPECT(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t peer = fork();
    EXPECT(peer >= 0 && !close(sockets[peer != 0]));
    if (peer == 0) be_the_peer(sockets[1]);

    OK(moorage_device_open("host", &host));
    OK(moorage_source_create(host, MOORAGE_KIND_HOST, &host_memory));
    a_link_is_cut_once_its_peer_has_stopped(peer, sockets[0]);
    bad_options_are_refused();
    a_thread_serves_the_workers_own_memory();
    a_server_without_a_thread_is_driven(true);
    a_server_without_a_thread_is_driven(false);
    a_worker_runs_on_the_programs_context();
    moorage_source_destroy(host_memory);
    moorage_device_destroy(host);
    return 0;
}
