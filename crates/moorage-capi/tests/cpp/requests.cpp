// The C++ types of loans, frozen buffers, parts, batches and shared memory. The simulator runs no work
// until someone waits.
// Runs on: sim

#include <unistd.h>

#include <moorage.hpp>

#include "expect.h"

using namespace std::chrono_literals;

template <class... Types>
constexpr bool only_move = ((std::is_nothrow_move_constructible_v<Types> &&
                             !std::is_copy_constructible_v<Types>)&&...);
static_assert(only_move<moorage::loan, moorage::peer, moorage::frozen, moorage::batch_guard,
                        moorage::batch_loan, moorage::imported_loan, moorage::shared_memory>);

constexpr uint32_t read_write = MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE;
constexpr std::size_t size = 64, quota = 8;

struct store {
    moorage::device gpu{"sim"};
    moorage::stream stream{gpu};
    moorage::transport network{"sim", gpu};
    moorage::domain card = network.domain();
    moorage::block_pool blocks;

    store() {
        const moorage::domains exposed = moorage::domains().require(card, read_write);
        moorage::block_pool_options options;
        options.quota = quota;
        options.domains = exposed;
        blocks = moorage::block_pool(moorage::source(gpu, MOORAGE_KIND_PINNED), size, options);
    }

    // Each test ends with every block back.
    ~store() {
        stream.synchronize();
        EXPECT(moorage::try_acquire_batch_for(blocks, quota, 0s).size() == quota);
    }

    moorage::buffer filled(uint8_t byte) {
        moorage::buffer block = blocks.acquire();
        block.fill(byte, stream);
        return block;
    }
};

static void loans_and_peers() {
    store ours;
    const moorage::peer reader;
    moorage::buffer block = ours.filled(1);
    const void *address = block.address();
    EXPECT(!moorage::try_lend(block, MOORAGE_ACCESS_READ) && block);
    EXPECT(throws<moorage::error>([&] { static_cast<void>(moorage::lend(std::move(block), 99)); }, "99"));

    auto [first, answered] = moorage::lend(std::move(block), MOORAGE_ACCESS_READ);
    EXPECT(!block && first.address() == address && first.descriptor().size() == first.size());
    const uint64_t number = reader.owes(answered);
    answered.reset();
    EXPECT(!first.poll() && !first.wait_for(1ms) && !first.take_back() && reader.debts().left_to_peer == 1);
    EXPECT(reader.complete(number) && !reader.complete(number));
    block = first.wait();
    EXPECT(!first && block.address() == address);

    auto second = moorage::try_lend(block, MOORAGE_ACCESS_READ);
    reader.owes(second->second);
    EXPECT(throws<moorage::error>([&] { second->first.registration(ours.card); }, "no handles"));
    EXPECT(reader.recall() == 1 && throws<moorage::error>([&] { second->first.wait(); }, "recalled"));
    EXPECT(second->first.take_back().const_data<uint8_t>()[0] == 1);
}

static void frozen_buffers() {
    store ours;
    moorage::frozen prefix = moorage::freeze(ours.filled(7)), shared = prefix.clone();
    EXPECT(!shared.try_lend() && !prefix.thaw() && prefix.holders() == 2);
    auto [described, promise] = shared.lend();
    uint8_t byte = 0;
    shared.download(size - 1, &byte, 1, ours.stream);
    EXPECT(byte == 7 && shared.const_data<uint8_t>()[0] == 7 && described.size() == shared.size());
    EXPECT(shared.read_on(ours.stream).get() == prefix.address());
    shared.try_lend()->second.complete();
    shared.reset();

    moorage::buffer thawed = prefix.thaw();
    ours.stream.synchronize();
    EXPECT(!prefix && !thawed.try_data());
    promise.complete();
    EXPECT(thawed.try_data());
}

static void parts() {
    store ours;
    moorage::buffer whole = ours.filled(1);
    EXPECT(throws<moorage::error>([&] { static_cast<void>(moorage::split(std::move(whole), 0)); }));
    EXPECT(moorage::split(ours.filled(0), SIZE_MAX).size() == 1);
    std::vector<moorage::buffer> layers = moorage::split(std::move(whole), 24);
    EXPECT(!whole && layers.size() == 3 && layers[2].size() == 16);
    layers[2].fill(2, ours.stream);

    std::swap(layers[0], layers[1]);
    EXPECT(throws<moorage::error>([&] { static_cast<void>(moorage::join(std::move(layers))); }, "follows"));
    std::swap(layers[0], layers[1]);
    auto [low, high] = moorage::split_at(moorage::join(std::move(layers)), 47);
    EXPECT(low.size() == 47 && high.const_data<uint8_t>()[0] == 1 && high.const_data<uint8_t>()[1] == 2);
}

static void batches() {
    store ours;
    std::vector<moorage::frozen> prefix;
    for (uint8_t byte : {uint8_t{1}, uint8_t{2}}) prefix.push_back(moorage::freeze(ours.filled(byte)));
    std::vector<moorage::buffer> copies = moorage::acquire_batch(ours.blocks, 2, ours.stream);
    std::vector<moorage::buffer> fetched = moorage::acquire_batch(ours.blocks, 2);
    EXPECT(moorage::try_acquire_batch_for(ours.blocks, 3, 1ms).empty());
    EXPECT(throws<moorage::error>([&] { moorage::copy_batch(copies, prefix[0], ours.stream); }, "number"));
    moorage::copy_batch(copies, prefix, ours.stream);

    moorage::batch step;
    step.write(copies).read(prefix[1]);
    EXPECT(step.size() == 3 && !step.try_lend(MOORAGE_ACCESS_READ));
    step.use_on(ours.stream).finish().wait();
    {
        moorage::batch_guard launching = step.use_on(ours.stream);
        fetched[0].fill(0, ours.stream); // It stands for a kernel.
        launching.note_capture();
    }
    EXPECT(!copies[0].try_data() && !copies[1].try_data());
    moorage::batch_guard ended = step.use_on(ours.stream);
    ended.end();
    EXPECT(!ended && throws<moorage::error>([&] { ended.end(); }, "null"));

    const moorage::rma loopback = ours.network.loopback();
    auto [lent, promise] = moorage::batch().write(copies).lend(read_write);
    const moorage::list_descriptor list = lent.descriptor();
    moorage::batch().write(fetched).get(list, loopback).wait();
    moorage::batch().read(fetched[1]).read(fetched[0]).put(list, loopback).wait();
    EXPECT(!lent.poll() && !lent.wait_for(1ms) && !copies[0].try_const_data());
    promise.complete();
    lent.wait();
    EXPECT(copies[0].const_data<uint8_t>()[0] == 2 && copies[1].const_data<uint8_t>()[0] == 1);
}

static void imports() {
    const moorage::device host("host");
    const moorage::stream stream(host);
    const moorage::source memory(host, MOORAGE_KIND_HOST);
    moorage::pool_options options;
    options.flags = MOORAGE_POOL_SHAREABLE;
    const moorage::pool owner(memory, options);
    auto [lent, promise] = moorage::lend(owner.alloc(size), read_write);
    {
        const moorage::descriptor described = lent.descriptor();
        moorage::imported_loan mapped(described, memory, 60s);
        moorage::buffer local = owner.alloc(2);
        char text[4];
        promise.complete();
        EXPECT(lent.mappings() == 1 && !lent.poll() && !mapped.is_owner_gone());
        EXPECT(mapped.size() == size && mapped.access() == read_write && mapped.address() != lent.address());
        mapped.upload(0, "ab", 2);
        mapped.copy_to(0, local, 0, 2, stream);
        mapped.copy_from(2, local, 0, 2, stream);
        mapped.download(0, text, 4);
        EXPECT(memcmp(text, "abab", 4) == 0);

        auto [work, its_end] = moorage::ticket::create();
        mapped.hold_until(its_end);
        work.complete();
        mapped.wait();
    }
    EXPECT(memcmp(lent.wait().const_data(), "abab", 4) == 0);
}

static void ranks() {
    const moorage::device host("host");
    const std::size_t part = moorage::shared_memory::granularity(host, MOORAGE_SHARE_FILE);
    moorage::shared_memory first(host, MOORAGE_SHARE_FILE, part, 0, 2);
    const moorage::shared_memory second(host, MOORAGE_SHARE_FILE, part, 1, 2);
    const moorage_export theirs = second.export_part();
    *static_cast<char *>(first.attach(theirs)) = 'x';
    EXPECT(close(theirs.file) == 0 && *static_cast<char *>(second.address()) == 'x');
    first.detach();
}

int main() {
    loans_and_peers();
    frozen_buffers();
    parts();
    batches();
    imports();
    ranks();
}
