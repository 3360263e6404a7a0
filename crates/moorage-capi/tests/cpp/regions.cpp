// Regions, the cache, loans by address and transfers, on the simulated card and on UCX.
// Runs on: sim ucx

#include <poll.h>

#include <array>
#include <atomic>
#include <moorage.hpp>
#include <thread>
#include <type_traits>

#include "expect.h"

using namespace std::chrono_literals;
using namespace moorage;

template <class... Handles>
constexpr bool only_move = ((std::is_nothrow_move_constructible_v<Handles> &&
                             !std::is_copy_constructible_v<Handles>) && ...);
static_assert(only_move<domain, domains, region, descriptor, list_descriptor, registration_cache, cached,
                        range_loan, extent, key_watch, rma, window, transfer, transport, ucx_worker,
                        ucx_link, ucx_wakeups, nixl_agent, nixl_keys>);

// What a handle owns is not given out by a temporary, with which it would end.
template <class Handle, class Ask> constexpr bool only_if_named(Ask) {
    return std::is_invocable_v<Ask, Handle &> && !std::is_invocable_v<Ask, Handle>;
}
#define ASKING(call) [](auto &&it) -> decltype(void(std::forward<decltype(it)>(it).call)) {}
static_assert(only_if_named<descriptor>(ASKING(key(""))));
static_assert(only_if_named<cached>(ASKING(whole())));
static_assert(only_if_named<cached>(ASKING(registration(nullptr))));
static_assert(only_if_named<cached>(ASKING(registration_or_null(nullptr))));
static_assert(only_if_named<ucx_worker>(ASKING(address())));
static_assert(only_if_named<ucx_link>(ASKING(address())));
static_assert(only_if_named<nixl_agent>(ASKING(address())));

constexpr uint32_t read_write = MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE;
constexpr uint32_t all_rights = read_write | MOORAGE_ACCESS_ATOMIC;

static uint64_t number_of(const void *address) { return reinterpret_cast<uintptr_t>(address); }

// A domain whose handle is the registration's start, and whose key is one byte.
struct card {
    int live = 0, refusal = 0;

    domain open() {
        domain_callbacks callbacks;
        callbacks.name = "card";
        callbacks.context = this;
        callbacks.register_memory = [](void *self, void *address, size_t, uint32_t, void **start,
                                       uint8_t *key, size_t *key_size) {
            card &it = *static_cast<card *>(self);
            *start = address, *key = 9, *key_size = 1;
            it.live += !it.refusal;
            return it.refusal;
        };
        callbacks.deregister_memory = [](void *self, void *) { return --static_cast<card *>(self)->live, 0; };
        return domain(callbacks);
    }
};

static void regions_and_descriptors(const source &host) {
    card willing, refusing{0, 77};
    const domain first = willing.open(), second = refusing.open();
    const domains both = domains().prefer(second, read_write).require(first, read_write).rename(first, "a");
    region owned(host, 100, both);
    EXPECT(owned.registration(first) == owned.address() && !owned.registration_or_null(second));
    EXPECT(throws<error>([&] { owned.registration(second); }, "not registered"));
    EXPECT(owned.domain_map(both) == 2 && strstr(owned.refusals().at(0).cause, "77"));

    auto [described, promise] = owned.lend(MOORAGE_ACCESS_READ);
    const auto wire = described.part(10, 20).to_bytes();
    const descriptor theirs = descriptor::from_bytes(wire.data(), wire.size()).clone();
    EXPECT(theirs.address() == number_of(owned.address()) + 10 && theirs.size() == 20);
    EXPECT(theirs.access() == MOORAGE_ACCESS_READ && theirs.generation() == described.generation());
    EXPECT(theirs.domains() == std::vector<std::string>{"a"} && theirs.domain_map(both) == 2);
    const descriptor renamed = theirs.rename("a", "b");
    EXPECT(moorage_memory_is_host(theirs.memory_type()) && renamed.key("b").size == 1);
    const domains none;
    EXPECT(throws<error>([&] { owned.set_domains(none); }, "loan"));
    promise.complete();
    owned.set_domains(none);
    EXPECT(willing.live == 0 && owned.size() >= 100);

    char mine[10];
    region borrowed = region::borrow(host_span(mine, sizeof mine), both), moved = std::move(borrowed);
    EXPECT(!borrowed && borrowed.size() == 0 && moved.span().address == mine && willing.live == 1);
    moved.close();
    EXPECT(!moved && willing.live == 0);
    EXPECT(throws<error>([] { domain::on_ucx(nullptr); }, "null"));
    EXPECT(throws<error>([] { domain::on_uring(-1, 8); }, "descriptor"));
    EXPECT(throws<error>([] { domain::on_verbs(nullptr); }));
}

static void pointers_of_any_origin(const device &gpu) {
    card counted;
    const domain in = counted.open();
    const domains exposed = domains().require(in, read_write);
    const source on_gpu(gpu, MOORAGE_KIND_DEVICE);
    pool_options with_keys;
    with_keys.domains = exposed;
    const pool memory(on_gpu, with_keys);
    cache_options options;
    options.device = gpu;
    const registration_cache cache(exposed, options);
    key_watch watch(memory);

    device_allocator<char> allocator(memory);
    char *bytes = allocator.allocate(1000);
    const auto added = watch.next();
    EXPECT(added && !added->removed && !watch.next());
    EXPECT(registration_at(memory, bytes + 999, in) == added->extent.span().address);
    EXPECT(moorage_memory_is_gpu(inspect(gpu, bytes).value().span.memory) && !inspect(gpu, &counted));
    range_loan inner = lend_at(memory, bytes + 5, 10, MOORAGE_ACCESS_READ);
    EXPECT(inner.descriptor.generation() == added->extent.generation() && is_current(memory, inner.descriptor));
    EXPECT(added->extent.describe(read_write).size() == added->extent.span().size);
    inner.ticket.complete();

    static char foreign[100];
    const lenders any({memory}, cache, {in});
    for (const char *pointer : {bytes + 7, foreign + 7, foreign + 7}) {
        auto lent = any.lend(pointer, 3, MOORAGE_ACCESS_WRITE);
        EXPECT(lent.descriptor.address() == number_of(pointer) && lent.registrations.at(0));
        lent.ticket.complete();
    }
    allocator.deallocate(bytes, 1000);
    EXPECT(cache.stats().misses == 1 && counted.live == 2);

    cached held = cache.get(foreign + 7, 3);
    cached again = cache.get(held.span());
    EXPECT(again.registration_or_null(in) == held.registration(in));
    again.reset();
    held.lend(read_write).ticket.complete();
    EXPECT(!cache.invalidate(foreign, sizeof foreign));
    EXPECT(counted.live == 2 && refusals_of(held.whole()).empty());
    held.reset();
    EXPECT(cache.clear());
    EXPECT(counted.live == 1);

    EXPECT(in.supports(memory_type_of(memory)) && in.max_registration() == SIZE_MAX);
    const buffer block = memory.alloc(64);
    EXPECT(descriptor(block, read_write).address() == number_of(span_of(block).address));
    EXPECT(memory_type_of(block).device == memory_type_of(on_gpu).device && refusals_of(block).empty());
}

static void windows_and_lists(const rma &peer, const domain &in, const source &memory) {
    const domains exposed = domains().require(in, all_rights);
    const region target(memory, 64, exposed);
    range_loan lent = target.lend(all_rights);
    std::array<uint64_t, 2> words{5, 6}, back{};
    peer.establish(60s);
    {
        const window reach = peer.open(lent.descriptor);
        reach.put(host_span(words.data(), sizeof words), 0);
        reach.flush();
        EXPECT(reach.fetch_add(0, 2) == 5 && reach.compare_swap(8, 6, 9, 60s) == 6);
        reach.atomic<int32_t>(32, MOORAGE_ATOMIC_SET, -1);
        EXPECT(reach.atomic<int32_t>(32, MOORAGE_ATOMIC_ADD, 3) == -1 && reach.compare_swap_u32(32, 2, 0) == 2);
        reach.get(host_span(back.data(), sizeof back), 0);
        EXPECT(reach.flush_for(60s) && back[0] == 7 && back[1] == 9);
    }

    const descriptor low = lent.descriptor.part(0, 16), high = lent.descriptor.part(8, 16);
    const auto wire = list_descriptor({low, high}, read_write).rename(peer.domain_name(), "x").to_bytes();
    const list_descriptor list = list_descriptor::from_bytes(wire.data(), wire.size())
                                     .rename("x", peer.domain_name()).select({1, 0}).part_of_each(0, 8);
    EXPECT(list.size() == 2 && list.group_count() == 1 && list.access() == read_write);
    EXPECT(list.entry(0).address == high.address() && list.describe_entry(1).address() == low.address());
    EXPECT(list.describe_group(0).size() == 16);

    auto [done, end] = ticket::create();
    ticket &kept = done;
    EXPECT(throws<error>([&] { static_cast<void>(peer.get(list, {}, std::move(kept))); }, "list") && done);
    const std::vector local{host_span(&back[0], 8), host_span(&back[1], 8)};
    peer.get(list, local, std::move(done)).wait();
    EXPECT(back[0] == 9 && back[1] == 7 && !done && end.poll());

    back[1] = 11;
    transfer put = peer.put(list, local);
    for (auto woken = std::make_shared<std::atomic<bool>>(); !put.poll_or_wake([woken] { *woken = true; });) {
        while (!woken->exchange(false)) std::this_thread::yield();
    }
    peer.progress();
    EXPECT(put.poll() && put.wait_for(0s) && *static_cast<uint64_t *>(target.address()) == 11);
    lent.ticket.complete();
}

static void on_the_simulated_card(const device &gpu, const source &host) {
    const transport simulated("sim", gpu);
    const rma itself = simulated.loopback();
    const domain in = simulated.domain();
    windows_and_lists(itself, in, host);
    char from = 3, to = 0;
    const window own = itself.loopback(in, host_span(&to, 1), MOORAGE_ACCESS_WRITE);
    own.put(host_span(&from, 1), 0);
    own.flush();
    EXPECT(to == 3 && !own.mapped());
    EXPECT(throws<error>([&] { simulated.source(); }, "no memory"));
    EXPECT(throws<error>([] { rma{rma_callbacks()}; }, "domain_name"));
}

static void on_ucx(const source &host) {
    ucx_options options;
    options.flags = MOORAGE_UCX_PROGRESS_THREAD;
    const ucx_worker server(options), client;
    windows_and_lists(client.connect(server.address()), server.domain(), host);
    windows_and_lists(client.connect(server.address()), server.domain(), server.source(all_rights));
    client.progress();
    EXPECT(strncmp(ucx_worker::version(), "1.", 2) == 0);
    EXPECT(throws<error>([] { ucx_worker::wrap(nullptr); }, "null"));

    options.flags = MOORAGE_UCX_WAKEUPS | MOORAGE_UCX_DETECT_DEAD_PEERS;
    const ucx_worker driven(options);
    const ucx_wakeups wakeups(driven);
    const ucx_link near(driven), far(driven);
    const rma there = near.connect(far.address()), here = far.connect(near.address());
    pollfd file{wakeups.fd(), POLLIN, 0};
    EXPECT(poll(&file, 1, 60000) == 1);
    wakeups.serve();
    there.establish(60s);
    here.establish(60s);
    // The peer is this process, which lives on, so only a network lets it be cut off.
    const bool by_network = strcmp(getenv("UCX_TLS"), "tcp") == 0;
    EXPECT(near.disconnect(by_network ? 60s : 0s) == by_network);
}

int main() {
    const device gpu("sim");
    const source host(gpu, MOORAGE_KIND_HOST);
    if (strcmp(getenv("MOORAGE_TEST_PLACE"), "ucx") == 0) return on_ucx(host), 0;
    regions_and_descriptors(host);
    pointers_of_any_origin(gpu);
    on_the_simulated_card(gpu, host);
}
