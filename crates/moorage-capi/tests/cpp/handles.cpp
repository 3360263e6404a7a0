// The C++ classes of devices, streams, fences, buffers and pools.
// Runs on: sim cuda

#include <future>
#include <moorage/allocator.hpp>
#include <moorage/pool.hpp>

#include "expect.h"

using namespace std::chrono_literals;
using moorage::error;

constexpr std::size_t MiB = 1 << 20;

template <class... Types>
constexpr bool only_move = ((!std::is_copy_constructible_v<Types> && !std::is_copy_assignable_v<Types> &&
                             std::is_nothrow_move_constructible_v<Types> &&
                             std::is_nothrow_move_assignable_v<Types>) && ...);
static_assert(only_move<moorage::device, moorage::source, moorage::chunk, moorage::current_gpu,
                        moorage::stream, moorage::fence, moorage::ticket, moorage::buffer,
                        moorage::use_guard, moorage::read_guard, moorage::budget, moorage::pool,
                        moorage::block_pool, moorage::graph_pool, moorage::capture_scope,
                        moorage::launch_guard>);
static_assert(std::is_same_v<decltype(std::declval<moorage::read_guard>().get<int>()), const int *>);

struct rig {
    moorage::device gpu = moorage::device::best();
    moorage::stream stream{gpu};
    moorage::pool on_device{moorage::source(gpu, MOORAGE_KIND_DEVICE)};
    moorage::pool pinned{moorage::source(gpu, MOORAGE_KIND_PINNED)};
};

static void survey(const rig &rig) {
    const auto probes = moorage::device::survey();
    const auto is_ours = [&](const moorage::probe &it) { return it.name == rig.gpu.name(); };
    const auto ours = std::find_if(probes.begin(), probes.end(), is_ours);
    EXPECT(ours != probes.end() && ours->status == MOORAGE_OK && ours->reason.empty());
}

static void devices(const rig &rig) {
    EXPECT(rig.gpu.native_kind() == MOORAGE_KIND_DEVICE);
    EXPECT(moorage::device(std::string("host")).total_memory() == moorage::host_limits().physical_memory);
    EXPECT(throws<error>([] { moorage::device("host").free_memory(); }, "what is free"));
    const auto nodes = moorage::numa_nodes();
    EXPECT(std::is_sorted(nodes.begin(), nodes.end()));

    const auto current = rig.gpu.make_current();
    moorage::source_options options;
    options.flags = MOORAGE_SOURCE_PREFAULT;
    const moorage::chunk chunk(moorage::source(rig.gpu, MOORAGE_KIND_HOST, options), 1);
    const moorage::source host(moorage::device("host"), MOORAGE_KIND_HOST);
    EXPECT(host.info().granularity == chunk.size());
    EXPECT(chunk.size() == moorage::host_limits().page_size && chunk.address());
    EXPECT(throws<error>([&] { moorage::source(rig.gpu, 0, moorage::source_callbacks()); }, "allocate"));
}

static void fences(const rig &rig) {
    auto [ticket, fence] = moorage::ticket::create();
    auto buffer = rig.pinned.alloc(64);
    buffer.hold_until(fence);
    std::promise<moorage_status> promise;
    auto told = promise.get_future();
    fence.notify([kept = std::move(promise)](moorage_status status) mutable { kept.set_value(status); });
    EXPECT(!fence.poll() && !fence.clone().wait_for(1ms));
    EXPECT(!buffer.try_data() && !buffer.try_const_data() && told.wait_for(0s) != std::future_status::ready);
    ticket.complete();
    EXPECT(!ticket && fence.wait_for(0s) && buffer.try_data() && told.get() == MOORAGE_OK);
    EXPECT(throws<error>([] { moorage::ticket().complete(); }, "null"));
    EXPECT(throws<error>([] { const auto end = moorage::ticket::create().second; end.wait(); }, "dropped"));

    const moorage::stream other(rig.gpu);
    buffer.fill(7, rig.stream);
    other.wait(rig.stream.fence());
    other.wait_for_stream(rig.stream);
    other.clone().synchronize();
    EXPECT(buffer.try_const_data<char>()[63] == 7 && other.clone().raw() == other.raw());
}

static void guards(const rig &rig) {
    auto buffer = rig.on_device.alloc_aligned(8, 4096, rig.stream, MOORAGE_ALLOC_ZEROED);
    auto copy = rig.pinned.alloc(8);
    {
        auto guard = buffer.use_on(rig.stream);
        EXPECT(guard.get() == buffer.address() && guard.get() == buffer.device_address(rig.gpu));
        auto moved = std::move(guard);
        EXPECT(!guard.get() && throws<error>([&] { guard.end(); }, "has ended"));
        moved.note_capture();
        moved.finish().wait();
        EXPECT(!moved.get<char>());
    }
    buffer.fill_range(1, 2, 'x', rig.stream);
    buffer.upload(3, "yz", 2, rig.stream);
    const auto reading = buffer.read_on(rig.stream);
    copy.copy_from(buffer, rig.stream);
    EXPECT(memcmp(copy.const_data(), "\0xxyz\0\0", 8) == 0);
    copy.copy_range_from(0, buffer, 4, 1, rig.stream);
    char seen = 0;
    copy.download(0, &seen, 1, rig.stream);
    EXPECT(seen == 'z' && *copy.data<char>() == 'z');
    EXPECT(throws<error>([&] { rig.pinned.alloc(9).copy_from(buffer, rig.stream); }, "differ"));
}

static void limits(const rig &rig) {
    const moorage::budget budget(4 * MiB);
    moorage::pool_options options;
    options.budget = budget;
    options.step = 2 * MiB;
    options.set_thread_cache(0);
    options.set_patience(0s);
    const moorage::pool pool(moorage::source(rig.gpu, MOORAGE_KIND_DEVICE), options);
    pool.warm_up(4 * MiB);
    EXPECT(budget.used() == 4 * MiB && pool.limit() == SIZE_MAX);
    pool.deallocate(pool.allocate(64), nullptr);
    EXPECT(pool.stats().cached == 0 && pool.stats().allocations == 1);
    EXPECT(pool.stats().peak_live == 256 && pool.census()->free_bytes == 4 * MiB);
    pool.reset_peaks();
    EXPECT(pool.stats().peak_live == 0 && rig.stream.id() != 0);
    EXPECT(throws<std::bad_alloc>([&] { static_cast<void>(pool.alloc(5 * MiB)); }, "budget"));
    EXPECT(moorage::last_out_of_memory()->met == MOORAGE_LIMIT_BUDGET);
    EXPECT(budget.set_limit(2 * MiB) == 2 * MiB && budget.limit() == 2 * MiB);
    EXPECT(pool.set_limit(0) == 2 * MiB && pool.reserved() == 0 && pool.trim() == 0);
    EXPECT(moorage::budget(0).limit() == 0 && moorage::budget(0));
}

static void ticket_patience(const rig &rig) {
    moorage::pool_options options;
    options.limit = 2 * MiB;
    options.set_ticket_patience(0s);
    EXPECT(options.flags == MOORAGE_POOL_NO_TICKET_PATIENCE);
    options.set_ticket_patience(3ms);
    EXPECT(options.flags == 0 && options.ticket_patience_ms == 3);
    const moorage::pool pool(moorage::source(rig.gpu, MOORAGE_KIND_DEVICE), options);
    auto [ticket, fence] = moorage::ticket::create();
    pool.alloc(2 * MiB).hold_until(fence);
    EXPECT(throws<std::bad_alloc>([&] { static_cast<void>(pool.alloc(2 * MiB)); }, "ticket_patience"));
    ticket.complete();
    EXPECT(pool.alloc(2 * MiB));
}

static void sleeping(const rig &rig) {
    moorage::pool_options options;
    options.flags = MOORAGE_POOL_SUSPENDABLE;
    const moorage::pool pool(moorage::source(rig.gpu, MOORAGE_KIND_DEVICE), options);
    auto weights = pool.alloc(64);
    weights.fill(3, rig.stream);
    EXPECT(throws<error>([&] { const auto guard = weights.use_on(rig.stream); pool.suspend(); }, "guards"));
    EXPECT(pool.suspend(rig.pinned, rig.stream) > 0 && pool.is_suspended());
    pool.resume();
    char seen = 0;
    weights.download(63, &seen, 1, rig.stream);
    EXPECT(seen == 3);
}

static void blocks(const rig &rig) {
    const auto prepared = std::make_shared<int>(0);
    const auto prepare = [prepared, &rig](moorage_buffer *block) {
        if (++*prepared == 1) throw std::runtime_error("not yet");
        moorage::check(moorage_buffer_fill(block, 5, rig.stream));
    };
    moorage::block_pool_options options;
    options.quota = 1;
    moorage::block_pool pool(moorage::source(rig.gpu, MOORAGE_KIND_PINNED), 16, options, prepare);
    pool.warm_up(1);
    EXPECT(throws<error>([&] { static_cast<void>(pool.acquire()); }, "initialise failed: not yet"));
    auto block = pool.acquire(rig.stream);
    EXPECT(block.data<char>()[15] == 5 && !pool.try_acquire() && !pool.try_acquire_for(1ms));
    EXPECT(pool.quota() == 1 && pool.shortfall(1) == 1);
    block.reset();
    EXPECT(pool.shortfall(1) == 0 && pool.trim_to(SIZE_MAX) == 0);

    auto target = rig.on_device.alloc(40);
    const std::string sent(40, 's');
    std::string received(40, 'r');
    pool.stage_upload(target, 0, sent.data(), 40, rig.stream);
    pool.stage_download(target, 0, received.data(), 40, rig.stream);
    EXPECT(received == sent && *prepared == 2 && pool.block_size() == 16);
    EXPECT(pool.stats().live == 0 && pool.trim() > 0 && prepared.use_count() == 3);
    pool.reset();
    EXPECT(prepared.use_count() == 2);
}

static void adoption(const rig &rig) {
    auto tensor = std::make_shared<std::vector<char>>(400);
    const std::weak_ptr<void> watched = tensor;
    const moorage::adoption memory(rig.gpu, MOORAGE_KIND_HOST, tensor->data(), 400);
    EXPECT(throws<error>([&] { moorage::block_pool::adopt_owned(memory, std::move(tensor), 401); }));
    EXPECT(tensor);
    auto pool = moorage::block_pool::adopt_owned(memory, std::move(tensor), 100);
    auto block = pool.acquire();
    EXPECT(pool.block_count() == 4 && pool.address_of(pool.number_of(block)) == block.address());
    pool.reset();
    EXPECT(!tensor && !watched.expired());
    block.reset();
    moorage::collect();
    EXPECT(watched.expired());

    std::vector<char> bytes(8, 'b');
    const moorage::adoption whole(rig.gpu, MOORAGE_KIND_HOST, bytes.data(), 8);
    EXPECT(moorage::buffer::adopt_owned(whole, std::move(bytes)).data<char>()[7] == 'b');
    moorage::collect();
}

static void frees_after_the_device(const rig &rig) {
    auto filled = rig.pinned.alloc(64), unseen = rig.pinned.alloc(64);
    const auto *bytes = static_cast<const volatile char *>(filled.address());
    filled.fill(1, rig.stream);
    unseen.hold_for_device();
    unseen.wait();
    EXPECT(bytes[63] == 1);

    filled.fill(2, rig.stream);
    unseen.hold_for_stream(rig.stream);
    unseen.wait();
    EXPECT(bytes[63] == 2);

    void *address = rig.pinned.allocate(64);
    rig.pinned.deallocate_after_device(address);
    EXPECT(throws<error>([&] { rig.pinned.deallocate_after_device(address); }, "no live object"));

    moorage::pinned_allocator<char> by_default;
    by_default.deallocate(by_default.allocate(1), 1);
    unseen.hold_for_device();
    unseen.wait();
    EXPECT(moorage::default_trim() > 0 && moorage_pool_reserved(by_default.pool()) == 0);
}

int main() {
    const rig rig;
    // It loads every driver that is installed, and those are not clean under valgrind.
    if (getenv("MOORAGE_DOUBLE")) survey(rig);
    devices(rig);
    fences(rig);
    guards(rig);
    frees_after_the_device(rig);
    limits(rig);
    ticket_patience(rig);
    sleeping(rig);
    blocks(rig);
    adoption(rig);
}
